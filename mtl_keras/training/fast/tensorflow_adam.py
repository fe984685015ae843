"""Keras's Adam step on TensorFlow, in fewer operations and passes over memory."""

import keras
import tensorflow as tf

from mtl_keras import adam, keras_internals
from mtl_keras.types import Tensor


class FusedAdam(keras.optimizers.Adam):
    scalars: dict[tf.DType, dict[str, Tensor]]

    def update_step(self, gradient: Tensor, variable: tf.Variable, learning_rate: Tensor) -> None:
        mean, square = (moment.value for moment in keras_internals.adam_moments(self, variable))
        gradient = tf.cast(gradient, variable.dtype)
        if not isinstance(gradient, tf.IndexedSlices):
            handles = {"var": variable.handle, "m": mean.handle, "v": square.handle}
            scalars = self._scalars(learning_rate, variable.dtype)
            tf.raw_ops.ResourceApplyAdam(**handles, grad=gradient, **scalars)
            return
        # A table's gradient is never made dense: decay every row, then add to those in use.
        betas = self.beta_1, self.beta_2
        additions = adam.next_moments(0.0, 0.0, gradient.values, *betas)
        for moment, beta, addition in zip((mean, square), betas, additions, strict=True):
            moment.assign(moment * beta)
            moment.scatter_add(tf.IndexedSlices(addition, gradient.indices))
        step, rate = (tf.cast(v, variable.dtype) for v in (self.iterations + 1, learning_rate))
        variable.assign_sub(adam.decrement(mean, square, step, rate, *betas, self.epsilon))

    def _scalars(self, rate: Tensor, dtype: tf.DType) -> dict[str, Tensor]:
        """They are the same for every weight of the step."""
        if dtype not in self.scalars:
            given = {
                "lr": rate,
                "beta1": self.beta_1,
                "beta2": self.beta_2,
                "epsilon": self.epsilon,
            }
            cast = {name: tf.cast(value, dtype) for name, value in given.items()}
            step = tf.cast(self.iterations + 1, dtype)
            self.scalars[dtype] = cast | {f"{b}_power": cast[b] ** step for b in ("beta1", "beta2")}
        return self.scalars[dtype]

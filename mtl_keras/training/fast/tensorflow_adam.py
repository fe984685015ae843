"""Keras's Adam step on TensorFlow, in fewer operations and passes over memory."""

import functools
from collections.abc import Sequence

import keras
import tensorflow as tf

from mtl_keras import adam, keras_internals
from mtl_keras.sparse import is_sparse
from mtl_keras.training.backend import backend
from mtl_keras.training.fast.tensorflow_gradients import zeros_unless
from mtl_keras.types import Tensor

# With these, a step on a gradient of 0 changes nothing.
_STANDING_STILL = {"lr": 0.0, "beta1": 1.0, "beta2": 1.0, "epsilon": 1.0}


def apply(
    optimizer: keras.Optimizer,
    gradients: Sequence[Tensor | None],
    weights: Sequence[keras.Variable],
    when: Tensor,
) -> None:
    fuse = functools.partial(keras_internals.alias, optimizer, _FusedAdam, scalars={})
    is_only_adam = not (
        optimizer.use_ema
        or optimizer.gradient_accumulation_steps
        or any(weight.constraint or weight.overwrite_with_gradient for weight in weights)
    )
    is_graph = not (tf.executing_eagerly() or keras_internals.is_inside_xla())
    if not (is_only_adam and is_graph):
        backend.apply(fuse(when=None), gradients, weights, when)
        return
    # Here a condition around the step would be much of a small model's tracing and running.
    decay = optimizer.weight_decay and tf.where(when, float(optimizer.weight_decay), 0.0)
    fused = fuse(when=when, weight_decay=decay)
    fused.apply(zeros_unless(when, gradients), weights)
    optimizer.iterations.assign_sub(tf.cast(~when, optimizer.iterations.dtype))


class _FusedAdam(keras.optimizers.Adam):
    when: Tensor | None
    scalars: dict[tf.DType, dict[str, Tensor]]

    def update_step(self, gradient: Tensor, variable: tf.Variable, learning_rate: Tensor) -> None:
        mean, square = (moment.value for moment in keras_internals.adam_moments(self, variable))
        gradient = tf.cast(gradient, variable.dtype)
        scalars = self._scalars(learning_rate, variable.dtype)
        if not is_sparse(gradient):
            handles = {"var": variable.handle, "m": mean.handle, "v": square.handle}
            tf.raw_ops.ResourceApplyAdam(**handles, grad=gradient, **scalars)
            return
        # A table's gradient is never made dense: decay every row, then add to those in use.
        betas = self.beta_1, self.beta_2
        additions = adam.next_moments(0.0, 0.0, gradient.values, *betas)
        for moment, beta, addition in zip(
            (mean, square), ("beta1", "beta2"), additions, strict=True
        ):
            moment.assign(moment * scalars[beta])
            moment.scatter_add(tf.IndexedSlices(addition, gradient.indices))
        step, rate = tf.cast(self.iterations + 1, variable.dtype), scalars["lr"]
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
            powers = {f"{beta}_power": cast[beta] ** step for beta in ("beta1", "beta2")}
            if self.when is not None:
                cast = {k: tf.where(self.when, v, _STANDING_STILL[k]) for k, v in cast.items()}
            self.scalars[dtype] = cast | powers
        return self.scalars[dtype]

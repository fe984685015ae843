"""An optimizer for very large embedding tables."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from mtl_keras import adam, keras_internals
from mtl_keras.saving import register
from mtl_keras.types import Tensor


@register
class LazyAdam(keras.optimizers.Adam):
    """Adam that leaves alone the embedding rows with no gradient in the batch.

    Adam moves every row at every step, as momentum runs out, so results differ. On TensorFlow and
    JAX, without a gradient balancer, a step then costs only the rows in use. Arguments are Adam's.
    """

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if self.amsgrad:
            raise ValueError(
                "LazyAdam has no `amsgrad`. Leave it out, or use keras.optimizers.Adam."
            )
        super().build(variables)
        self._is_table = tuple(variable.name == "embeddings" for variable in variables)

    def update_step(self, gradient: Any, variable: Any, learning_rate: Tensor) -> None:
        if not self._is_table[keras_internals.variable_index(self, variable)]:
            super().update_step(gradient, variable, learning_rate)
            return
        slices = type(gradient)
        ids = gradient.indices if hasattr(gradient, "dense_shape") else None  # It is sparse.
        if ids is not None:
            gradient = _summed_by_id(gradient.values, ids, variable.shape[0])
        held = (variable, *keras_internals.adam_moments(self, variable))
        rows, mean, square = old = [
            ops.convert_to_tensor(v) if ids is None else ops.take(v, ids, axis=0) for v in held
        ]
        betas, step = (self.beta_1, self.beta_2), ops.cast(self.iterations + 1, gradient.dtype)
        mean, square = adam.next_moments(mean, square, gradient, *betas)
        rows = rows - adam.decrement(mean, square, step, learning_rate, *betas, self.epsilon)
        in_use = ops.any(ops.not_equal(gradient, 0), axis=1, keepdims=True)
        for target, before, after in zip(held, old, (rows, mean, square), strict=True):
            values = ops.where(in_use, after, before)
            if ids is not None and keras.backend.backend() == "jax":
                self.assign(target, ops.scatter_update(target.value, ids[:, None], values))
            else:
                self.assign(target, values if ids is None else slices(values, ids))


def _summed_by_id(values: Tensor, ids: Tensor, rows: int) -> Tensor:
    """Gives every occurrence of an id the total of all its occurrences."""
    count = ops.shape(ids)[0]
    last = ops.take(ops.segment_max(ops.arange(count, dtype="int32"), ids, rows), ids)
    return ops.take(ops.segment_sum(values, last, count), last, axis=0)

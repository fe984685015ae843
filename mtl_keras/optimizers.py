"""An optimizer for very large embedding tables."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from mtl_keras import adam, keras_internals, sparse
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
        held = (variable, *keras_internals.adam_moments(self, variable))
        if sparse.is_sparse(gradient):
            old = [ops.take(v, gradient.indices, axis=0) for v in held]
            summed = _summed_by_id(gradient.values, gradient.indices, variable.shape[0])
            for target, rows in zip(held, self._next(old, summed, learning_rate), strict=True):
                self.assign(target, sparse.with_rows(target, gradient, rows))
        else:
            old = list(map(ops.convert_to_tensor, held))
            for target, rows in zip(held, self._next(old, gradient, learning_rate), strict=True):
                self.assign(target, rows)

    def _next(self, old: Sequence[Tensor], gradient: Tensor, learning_rate: Tensor) -> list[Tensor]:
        """The rows and their two moments after a step."""
        rows, mean, square = old
        betas, step = (self.beta_1, self.beta_2), ops.cast(self.iterations + 1, gradient.dtype)
        mean, square = adam.next_moments(mean, square, gradient, *betas)
        rows = rows - adam.decrement(mean, square, step, learning_rate, *betas, self.epsilon)
        in_use = ops.any(ops.not_equal(gradient, 0), axis=1, keepdims=True)
        return [ops.where(in_use, *pair) for pair in zip((rows, mean, square), old, strict=True)]


def _summed_by_id(values: Tensor, ids: Tensor, rows: int) -> Tensor:
    """Gives every occurrence of an id the total of all its occurrences."""
    count = ops.shape(ids)[0]
    last = ops.take(ops.segment_max(ops.arange(count, dtype="int32"), ids, rows), ids)
    return ops.take(ops.segment_sum(values, last, count), last, axis=0)

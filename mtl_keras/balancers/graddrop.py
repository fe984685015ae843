"""Gradient sign dropout."""

from collections.abc import Mapping, Sequence

import keras
from keras import ops

from mtl_keras import checks
from mtl_keras.balancers.batch import Batch
from mtl_keras.balancers.gradient import GradientBalancer
from mtl_keras.saving import register
from mtl_keras.types import Tensor


@register
class GradDrop(GradientBalancer):
    """For each shared parameter, draws a sign and keeps only the gradients that have it.

    The positive sign wins with probability (1 + sum g_i / sum |g_i|) / 2. Chen et al. 2020,
    "Just Pick a Sign". It acts on the parameters' gradients; the paper acts on an activation's.

    Args:
        leak: The share of a dropped gradient that passes anyway; a number, or a dict by task.
        seed: Makes the draws repeatable, as `keras.utils.set_random_seed` also does.
    """

    def __init__(self, *, leak: float | Mapping[str, float] = 0.0, seed: int | None = None) -> None:
        for value in leak.values() if isinstance(leak, Mapping) else [leak]:
            checks.number("leak", value, 0, 1)
        self.leak, self.seed = leak, seed

    def build(self) -> None:
        self.leaks = self.per_task("leak", self.leak, default=0.0)[:, None]
        self.generator = self.add_seed(self.seed)

    def direction(self, jacobian: Sequence[Tensor], batch: Batch) -> list[Tensor]:
        return [ops.matmul(batch.loss_weights, self._drop(block)) for block in jacobian]

    def _drop(self, block: Tensor) -> Tensor:
        purity = ops.divide_no_nan(ops.sum(ops.relu(block), 0), ops.sum(ops.abs(block), 0))
        draws = keras.random.uniform(ops.shape(purity), dtype="float32", seed=self.generator)
        kept = ops.equal(block > 0, draws < purity)
        return ops.where(kept, block, ops.multiply(self.leaks, block))

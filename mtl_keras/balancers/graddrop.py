"""Gradient sign dropout."""

from collections.abc import Mapping

from keras import ops

from mtl_keras import checks
from mtl_keras.balancers.batch import Batch
from mtl_keras.balancers.gradient import EntrywiseBalancer
from mtl_keras.saving import register
from mtl_keras.types import Tensor


@register
class GradDrop(EntrywiseBalancer):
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
        self.leaks = self.per_task("leak", self.leak, default=0.0)
        self.generator = self.add_seed(self.seed)

    def entries(self, columns: Tensor, uniform: Tensor, batch: Batch) -> Tensor:
        rows, weights, leaks = map(
            ops.unstack, (columns, batch.loss_weights, ops.array(self.leaks))
        )
        # Row by row, since each operation on the whole block would make another copy of it.
        purity = ops.divide_no_nan(sum(map(ops.relu, rows)), sum(map(ops.abs, rows)))
        keeps_positive = uniform < purity
        return sum(
            row * ops.where(ops.equal(row > 0, keeps_positive), weight, weight * leak)
            for row, weight, leak in zip(rows, weights, leaks, strict=True)
        )

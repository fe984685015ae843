"""Dual-balancing multi-task learning."""

from collections.abc import Sequence

from keras import ops

from mtl_keras import checks
from mtl_keras.balancers import float64
from mtl_keras.balancers.base import LOSS_FLOOR
from mtl_keras.balancers.batch import Batch
from mtl_keras.balancers.gradient import GradientBalancer
from mtl_keras.saving import register
from mtl_keras.types import Tensor


@register
class DBMTL(GradientBalancer):
    """Trains on log losses, and stretches each task's smoothed gradient to the longest one's norm.

    m_i is a running mean of g_i / L_i, and d = max |m| sum(m_i / |m_i|). The state is as large as
    T copies of the shared weights. Lin et al. 2023, "Dual-Balancing for Multi-Task Learning".

    Args:
        beta: The share of m that each step keeps.
    """

    needs_losses = True
    needs_positive_losses = True
    needs_whole_tables = True

    def __init__(self, *, beta: float = 0.9) -> None:
        self.beta = checks.number("beta", beta, 0, 0.9999)

    def build(self) -> None:
        self.means = [self.add_variable("mean", 0.0, (size,)) for size in self.sizes]

    def own_weights(self, batch: Batch) -> Tensor:
        return 1 / (batch.losses + LOSS_FLOOR)

    def direction(self, jacobian: Sequence[Tensor], batch: Batch) -> list[Tensor]:
        fresh = (1 - self.beta) * self.own_weights(batch)[:, None]
        for mean, block in zip(self.means, jacobian, strict=True):
            mean.assign(self.beta * mean + fresh * block)
        norms = ops.sqrt(sum(ops.sum(ops.square(mean), axis=1) for mean in self.means))
        longest = ops.max(ops.where(batch.active, norms, 0.0))
        weights = ops.where(batch.active, batch.loss_weights * longest / (norms + 1e-8), 0.0)
        with float64.exact_products():
            return [ops.matmul(weights, mean) for mean in self.means]

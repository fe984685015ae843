"""Smooth Tchebycheff scalarisation."""

from collections.abc import Mapping

from keras import ops

from mtl_keras import checks
from mtl_keras.balancers.base import LossBalancer
from mtl_keras.balancers.batch import Batch
from mtl_keras.saving import register
from mtl_keras.types import Tensor


@register
class STCH(LossBalancer):
    """Minimises a smooth maximum of the losses, so the worst task gets most attention.

    With y = preference (L - ideal), the objective is mu logsumexp(y / mu), and so
    w = preference softmax(y / mu). Lin et al. 2024, "Smooth Tchebycheff Scalarization for
    Multi-Objective Optimization".

    Args:
        mu: Smaller values come closer to the hard maximum.
        preference: A dict by task; 1 / T for each by default.
        ideal: The best loss that could be hoped for; one number, or a dict by task.
    """

    def __init__(
        self,
        *,
        mu: float = 1.0,
        preference: Mapping[str, float] | None = None,
        ideal: float | Mapping[str, float] = 0.0,
    ) -> None:
        self.mu = checks.positive("mu", mu)
        self.preference, self.ideal = preference, ideal

    def build(self) -> None:
        self.preferences = self.per_task("preference", self.preference, 1 / self.num_tasks, 0)
        self.ideals = self.per_task("ideal", self.ideal, default=0.0)

    def weights(self, batch: Batch) -> Tensor:
        regrets = ops.multiply(self.preferences, ops.subtract(batch.losses, self.ideals))
        return ops.multiply(self.preferences, batch.softmax(regrets / self.mu))

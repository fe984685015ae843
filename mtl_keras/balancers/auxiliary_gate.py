"""Gating auxiliary tasks by gradient similarity."""

from typing import Any

from mtl_keras import checks
from mtl_keras.balancers import float64
from mtl_keras.balancers.float64 import xp
from mtl_keras.balancers.gradient import GramBalancer
from mtl_keras.balancers.gram import Gram
from mtl_keras.saving import register
from mtl_keras.types import Tensor


@register
class AuxiliaryGate(GramBalancer):
    """Lets an auxiliary task move the shared weights only while it agrees with the main task.

    The main task has weight 1 and each other max(0, cosine with the main task's gradient). In a
    batch with no label for the main task nothing can be compared, and all weights are 1. Du et
    al. 2018, "Adapting Auxiliary Losses Using Gradient Similarity".

    Args:
        main: The main task's name; the first task by default.
        weighted: If false, a positive cosine gives weight 1.
        smoothing: The share of the running cosine that each step replaces; 1 keeps no history.
        **options: `gradients` and `update_every`; see `GramBalancer`.
    """

    def __init__(
        self,
        *,
        main: str | None = None,
        weighted: bool = True,
        smoothing: float = 1.0,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.main, self.weighted = main, weighted
        self.smoothing = checks.number("smoothing", checks.positive("smoothing", smoothing), 0, 1)

    def build(self) -> None:
        main = self.task_names[0] if self.main is None else self.main
        self.index = self.task_names.index(checks.one_of("main", main, self.task_names))
        self.agreement = self.add_variable("agreement")

    def weights(self, gram: Gram) -> Tensor:
        old, comparable = float64.cast(self.agreement.value), gram.active[self.index]
        cosines = old + self.smoothing * (gram.cosines[self.index] - old)
        self.agreement.assign(float64.cast(xp.where(comparable, cosines, old), "float32"))
        gates = xp.maximum(cosines, 0.0) if self.weighted else float64.cast(cosines > 0)
        return xp.where(comparable & (gram.identity[self.index] < 1), gates, 1.0)

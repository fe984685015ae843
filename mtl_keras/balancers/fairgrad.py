"""FairGrad."""

from typing import Any

from keras import ops

from mtl_keras import checks
from mtl_keras.balancers import float64
from mtl_keras.balancers.float64 import xp
from mtl_keras.balancers.gradient import GramBalancer
from mtl_keras.balancers.gram import Gram
from mtl_keras.balancers.solvers import NEWTON_STEPS, step_inside
from mtl_keras.saving import register
from mtl_keras.types import Tensor


@register
class FairGrad(GramBalancer):
    """Shares out progress between tasks by alpha-fairness.

    Finds w > 0 with Gw = w^(-1/alpha). Ban and Ji 2024, "Fair Resource Allocation in Multi-Task
    Learning".

    Args:
        alpha: 0 gives the mean and 1 Nash-MTL; larger values favour the worst-off task.
        **options: `gradients` and `update_every`; see `GramBalancer`.
    """

    def __init__(self, *, alpha: float = 1.0, **options: Any) -> None:
        super().__init__(**options)
        self.alpha = checks.number("alpha", alpha, minimum=0)

    def weights(self, gram: Gram) -> Tensor:
        return fair_weights(gram, self.alpha) if self.alpha else gram.uniform


def fair_weights(gram: Gram, alpha: float) -> Tensor:
    """Solves Gw = w^(-1/alpha), as Cy = k y^(-1/alpha) in y = w n."""
    k = xp.where(gram.nonzero, gram.norms, 1.0) ** (1 / alpha - 1)
    return _newton(gram.ridged_cosines, k, float64.cast(1 / alpha)) * gram.inverse_norms


@float64.compiled
def _newton(cosines: Tensor, k: Tensor, exponent: Tensor) -> Tensor:
    identity = float64.identity(cosines.shape[0])

    def improve(_: Tensor, y: Tensor) -> Tensor:
        wanted = k * y**-exponent
        slope = cosines + identity * (exponent * wanted / y)
        dy = float64.solve(slope, wanted - xp.sum(cosines * y, axis=1))
        return y + step_inside(-dy / y, 0.5) * dy

    return ops.fori_loop(0, NEWTON_STEPS, improve, k ** (1 / (1 + exponent)))

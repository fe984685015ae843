"""IMTL-G."""

from mtl_keras.balancers import float64
from mtl_keras.balancers.float64 import xp
from mtl_keras.balancers.gradient import GramBalancer
from mtl_keras.balancers.gram import Gram
from mtl_keras.saving import register
from mtl_keras.types import Tensor


@register
class IMTLG(GramBalancer):
    """Finds the weights, summing to 1, whose direction has equal cosines with all gradients.

    Liu et al. 2021, "Towards Impartial Multi-task Learning". Weights can be negative, and with
    three or more tasks the published formula, kept here, can ascend every loss.

    Args:
        **options: `gradients` and `update_every`; see `GramBalancer`.
    """

    def weights(self, gram: Gram) -> Tensor:
        v = float64.solve(gram.ridged_cosines, float64.cast(gram.nonzero)) * gram.inverse_norms
        total = xp.sum(v)
        vanishes = xp.abs(total) <= 1e-12 * xp.sum(xp.abs(v))
        return xp.where(vanishes, 0.0, v / xp.where(vanishes, 1.0, total))

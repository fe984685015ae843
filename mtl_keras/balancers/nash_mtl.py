"""Nash-MTL."""

from mtl_keras.balancers.fairgrad import fair_weights
from mtl_keras.balancers.gradient import GramBalancer
from mtl_keras.balancers.gram import Gram
from mtl_keras.saving import register
from mtl_keras.types import Tensor


@register
class NashMTL(GramBalancer):
    """Takes the Nash bargaining solution, which no task's scale can change.

    Finds w > 0 with Gw = 1 / w, so |d|^2 = T. Navon et al. 2022, "Multi-Task Learning as a
    Bargaining Game". To clip d as the authors' code does, give the optimizer `global_clipnorm`.

    Args:
        **options: `gradients` and `update_every`; see `GramBalancer`.
    """

    def weights(self, gram: Gram) -> Tensor:
        return fair_weights(gram, alpha=1.0)

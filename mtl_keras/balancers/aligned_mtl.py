"""Aligned-MTL."""

from mtl_keras.balancers import float64
from mtl_keras.balancers.float64 import xp
from mtl_keras.balancers.gradient import GramBalancer
from mtl_keras.balancers.gram import Gram
from mtl_keras.saving import register
from mtl_keras.types import Tensor


@register
class AlignedMTL(GramBalancer):
    """Averages the nearest set of gradients that are orthogonal and equally long.

    With G = V diag(l) V', w = sqrt(min l) V diag(l^-1/2) V'u over the eigenvalues above 0.
    Senushkin et al. 2023, "Independent Component Alignment for Multi-Task Learning".

    Args:
        **options: `gradients` and `update_every`; see `GramBalancer`.
    """

    def weights(self, gram: Gram) -> Tensor:
        values, vectors = xp.linalg.eigh(gram.matrix)
        # The rank comes from the cosines: in G, a short gradient looks like rounding error.
        # Both lists of eigenvalues ascend, so one mask serves.
        kept = gram.significant(xp.linalg.eigh(gram.cosines)[0]) & (values > 0)
        smallest = xp.min(xp.where(kept, values, xp.max(values)))
        shrink = xp.sqrt(xp.where(kept, float64.ratio(smallest, values), 0.0))
        return xp.sum(vectors * shrink * xp.sum(vectors * gram.uniform[:, None], axis=0), axis=1)

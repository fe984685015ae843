"""The conflict-free inverse gradients method."""

from mtl_keras.balancers import float64
from mtl_keras.balancers.float64 import xp
from mtl_keras.balancers.gradient import GramBalancer
from mtl_keras.balancers.gram import Gram
from mtl_keras.saving import register
from mtl_keras.types import Tensor


@register
class ConFIG(GramBalancer):
    """Points at equal, positive cosines with all gradients; its length is their summed projection.

    Liu, Chu and Thuerey 2025, "ConFIG: Towards Conflict-free Training of Physics Informed Neural
    Networks". Opposite gradients give 0.

    Args:
        **options: `gradients` and `update_every`; see `GramBalancer`.
    """

    def weights(self, gram: Gram) -> Tensor:
        values, vectors = xp.linalg.eigh(gram.cosines)
        loadings = xp.sum(vectors * float64.cast(gram.nonzero)[:, None], axis=0)
        solved = xp.where(gram.significant(values), float64.ratio(loadings, values), 0.0)
        v = xp.sum(vectors * solved, axis=1) * gram.inverse_norms
        squared_length = xp.sum(solved * loadings)
        stretch = float64.ratio(xp.sum(gram.times(v)), squared_length)
        return xp.where(squared_length > self.num_tasks * gram.epsilon, v * stretch, 0.0)

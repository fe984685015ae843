"""Random loss weighting."""

from mtl_keras import draws
from mtl_keras.balancers.base import LossBalancer
from mtl_keras.balancers.batch import Batch
from mtl_keras.saving import register
from mtl_keras.types import Tensor


@register
class RLW(LossBalancer):
    """Draws new weights each step: the softmax of standard normals.

    A baseline that clever methods should beat. Lin et al. 2022, "Reasonable Effectiveness of
    Random Weighting".

    Args:
        seed: Makes the draws repeatable, as `keras.utils.set_random_seed` also does.
    """

    def __init__(self, *, seed: int | None = None) -> None:
        self.seed = seed

    def build(self) -> None:
        self.generator = self.add_seed(self.seed)

    def weights(self, batch: Batch) -> Tensor:
        return batch.softmax(draws.normal(self.num_tasks, self.generator))

"""Projecting conflicting gradients."""

from typing import Any

from keras import ops

from mtl_keras.balancers.float64 import xp
from mtl_keras.balancers.gradient import GramBalancer
from mtl_keras.balancers.gram import Gram
from mtl_keras.balancers.solvers import kth_partners, random_partners
from mtl_keras.saving import register
from mtl_keras.types import Tensor


@register
class PCGrad(GramBalancer):
    """Removes from each gradient its conflicting part along every other, then sums them.

    The other tasks are visited in a fresh random order. With no conflict the step is the
    ordinary one. Yu et al. 2020, "Gradient Surgery for Multi-Task Learning", algorithm 1.

    Args:
        seed: Makes the order repeatable, as `keras.utils.set_random_seed` also does.
        **options: `gradients` and `update_every`; see `GramBalancer`.
    """

    def __init__(self, *, seed: int | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.seed = seed

    def build(self) -> None:
        self.generator = self.add_seed(self.seed)

    def weights(self, gram: Gram) -> Tensor:
        partners = random_partners(self.num_tasks, self.generator)

        def project(k: Tensor, mixes: Tensor) -> Tensor:
            # Row i of `mixes` writes task i's altered gradient in terms of the original ones.
            conflicts = xp.minimum(gram.times(mixes), 0.0)
            return mixes - kth_partners(partners, k) * conflicts * gram.inverse_norms**2

        return xp.sum(ops.fori_loop(0, self.num_tasks - 1, project, gram.identity), axis=0)

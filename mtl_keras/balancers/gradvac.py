"""Gradient vaccine."""

from typing import Any

from keras import ops

from mtl_keras import checks
from mtl_keras.balancers import float64
from mtl_keras.balancers.float64 import xp
from mtl_keras.balancers.gradient import GramBalancer
from mtl_keras.balancers.gram import Gram
from mtl_keras.balancers.solvers import kth_partners, random_partners
from mtl_keras.saving import register
from mtl_keras.types import Tensor


@register
class GradVac(GramBalancer):
    """Like PCGrad, but lifts each pair's cosine to its own running average instead of to 0.

    Wang et al. 2021, "Gradient Vaccine". The targets start at 0 and stay within +-0.99.

    Args:
        beta: The share of a target that each step's cosine replaces.
        seed: Makes the order repeatable, as `keras.utils.set_random_seed` also does.
        **options: `gradients` and `update_every`; see `GramBalancer`.
    """

    def __init__(self, *, beta: float = 0.01, seed: int | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.beta = checks.number("beta", beta, 0, 1)
        self.seed = seed

    def build(self) -> None:
        self.generator = self.add_seed(self.seed)
        self.targets = self.add_variable("targets", 0.0, (self.num_tasks,))

    def weights(self, gram: Gram) -> Tensor:
        partners = random_partners(self.num_tasks, self.generator)

        def align(k: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            mixes, targets = state
            dots = gram.times(mixes)
            lengths = xp.sqrt(xp.maximum(xp.sum(dots * mixes, axis=1, keepdims=True), 0.0))
            cosines = xp.clip(float64.ratio(dots * gram.inverse_norms, lengths), -1.0, 1.0)
            visited = kth_partners(partners, k) * float64.cast(gram.nonzero & (lengths > 0))
            # Positive exactly when the cosine is below its target.
            lift = targets * xp.sqrt((1 - cosines**2) / (1 - targets**2)) - cosines
            mixes = mixes + visited * xp.maximum(lift, 0.0) * lengths * gram.inverse_norms
            return mixes, xp.clip(targets + visited * self.beta * (cosines - targets), -0.99, 0.99)

        start = (gram.identity, float64.cast(self.targets.value))
        mixes, targets = ops.fori_loop(0, self.num_tasks - 1, align, start)
        self.targets.assign(float64.cast(targets, "float32"))
        return xp.sum(mixes, axis=0)

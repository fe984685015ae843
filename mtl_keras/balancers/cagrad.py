"""Conflict-averse gradient descent."""

from typing import Any

from keras import ops

from mtl_keras import checks
from mtl_keras.balancers import float64
from mtl_keras.balancers.float64 import xp
from mtl_keras.balancers.gradient import GramBalancer
from mtl_keras.balancers.gram import Gram
from mtl_keras.balancers.solvers import nonnegative_minimum
from mtl_keras.saving import register
from mtl_keras.types import Tensor


@register
class CAGrad(GramBalancer):
    """Stays near the mean gradient g0, and does the best it can there for the worst task.

    d maximises min_i g_i.d subject to |d - g0| <= c |g0|, and is not rescaled. Liu et al. 2021,
    "Conflict-Averse Gradient Descent for Multi-task Learning".

    Args:
        c: The radius. 0 gives the mean; below 1, the mean loss still falls.
        **options: `gradients` and `update_every`; see `GramBalancer`.
    """

    def __init__(self, *, c: float = 0.5, **options: Any) -> None:
        super().__init__(**options)
        self.c = checks.number("c", c, minimum=0)

    def weights(self, gram: Gram) -> Tensor:
        if self.c == 0:
            return gram.uniform
        gains = gram.times(gram.uniform)
        radius = self.c * xp.sqrt(xp.maximum(xp.sum(gains * gram.uniform), 0.0))
        best_alone = gains + radius * gram.norms
        ceiling = xp.min(xp.where(gram.nonzero, best_alone, xp.max(best_alone)))
        cosines, inverse_norms = gram.ridged_cosines, gram.inverse_norms

        def lower(_: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            # Newton's method on the level that the shortest shift from g0 gives every task.
            level = state[0]
            y = nonnegative_minimum(cosines, (level - gains) * inverse_norms)
            length = xp.sqrt(xp.maximum(xp.sum(cosines * y[:, None] * y), 0.0))
            shift = y * inverse_norms
            excess = xp.maximum(length - radius, 0.0)
            return level - float64.ratio(excess * length, xp.sum(shift)), shift

        return gram.uniform + ops.fori_loop(0, 8, lower, (ceiling, 0 * gains))[1]

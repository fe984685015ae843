"""Two methods that project onto the directions that conflict with no task."""

import dataclasses
from typing import Any

from mtl_keras import checks
from mtl_keras.balancers import float64
from mtl_keras.balancers.float64 import xp
from mtl_keras.balancers.gradient import GramBalancer
from mtl_keras.balancers.gram import Gram
from mtl_keras.balancers.solvers import nonnegative_minimum
from mtl_keras.saving import register
from mtl_keras.types import Tensor


class _DualCone(GramBalancer):
    def __init__(self, *, reg: float = 0.0, **options: Any) -> None:
        super().__init__(**options)
        self.reg = checks.number("reg", reg, minimum=0)

    def project(self, gram: Gram, weights: Tensor) -> Tensor:
        """The weights of the conflict-free direction nearest to the one that `weights` give."""
        ridge = self.reg * gram.identity * float64.cast(gram.active)
        matrix = float64.ratio(gram.matrix, xp.sum(gram.norms**2)) + ridge
        gram = dataclasses.replace(gram, matrix=matrix)
        conflicts = -gram.times(weights) * gram.inverse_norms
        return weights + nonnegative_minimum(gram.ridged_cosines, conflicts) * gram.inverse_norms


@register
class DualProj(_DualCone):
    """Projects the mean gradient, as in Lopez-Paz and Ranzato 2017, "Gradient Episodic Memory".

    Args:
        reg: Added to the diagonal of G / trace(G). Above 0, short gradients may conflict.
        **options: `gradients` and `update_every`; see `GramBalancer`.
    """

    def weights(self, gram: Gram) -> Tensor:
        return self.project(gram, gram.uniform)


@register
class UPGrad(_DualCone):
    """Projects each gradient, then averages them, so each task counts by its gradient's length.

    Quinton and Rey 2024, "Jacobian Descent for Multi-Objective Optimization".

    Args:
        reg: Added to the diagonal of G / trace(G). Above 0, short gradients may conflict.
        **options: `gradients` and `update_every`; see `GramBalancer`.
    """

    def weights(self, gram: Gram) -> Tensor:
        return xp.sum(self.project(gram, gram.identity) * gram.uniform[:, None], axis=0)

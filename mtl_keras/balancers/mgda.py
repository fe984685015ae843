"""The multiple-gradient descent algorithm."""

from typing import Any

from mtl_keras import checks
from mtl_keras.balancers import float64
from mtl_keras.balancers.base import LOSS_FLOOR
from mtl_keras.balancers.float64 import xp
from mtl_keras.balancers.gradient import GramBalancer
from mtl_keras.balancers.gram import Gram
from mtl_keras.balancers.solvers import nonnegative_minimum
from mtl_keras.saving import register
from mtl_keras.types import Tensor


@register
class MGDA(GramBalancer):
    """Takes the shortest convex combination of the gradients, along which no loss rises.

    w minimises w'Gw over w >= 0 with sum(w) = 1. Desideri 2012; Sener and Koltun 2018,
    "Multi-Task Learning as Multi-Objective Optimization". With `gradients="representation"`
    it is their MGDA-UB.

    Args:
        normalization: What each gradient is divided by while solving: "none", "l2" (its norm),
            "loss", or "loss+" (both). As in the authors' code, w then weighs the raw gradients.
        **options: `gradients` and `update_every`; see `GramBalancer`.
    """

    def __init__(self, *, normalization: str = "none", **options: Any) -> None:
        super().__init__(**options)
        self.normalization = checks.one_of(
            "normalization", normalization, ["none", "l2", "loss", "loss+"]
        )
        self.needs_losses = self.needs_positive_losses = "loss" in normalization

    def weights(self, gram: Gram) -> Tensor:
        if self.normalization in ("l2", "loss+"):
            gram = gram.scaled(gram.inverse_norms)
        if self.needs_losses:
            gram = gram.scaled(1 / xp.maximum(gram.losses, LOSS_FLOOR))
        q = float64.ratio(gram.inverse_norms, xp.max(gram.inverse_norms))
        x = nonnegative_minimum(gram.ridged_cosines + q[:, None] * q, q) * gram.inverse_norms
        # A zero gradient is itself the shortest combination.
        stationary = gram.active & ~gram.nonzero
        x = xp.where(xp.any(stationary), float64.cast(stationary), x)
        return float64.ratio(x, xp.sum(x))

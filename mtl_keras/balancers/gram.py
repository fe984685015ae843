"""The tasks-by-tasks matrix of dot products between gradients."""

import dataclasses
from functools import cached_property
from typing import Self

from mtl_keras.balancers import float64
from mtl_keras.balancers.float64 import xp
from mtl_keras.types import Tensor


@dataclasses.dataclass(frozen=True)
class Gram:
    """G = J J' in float64, where J has one task's gradient in each row.

    Attributes:
        matrix: G. The rows and columns of tasks that are not active are 0.
        active: True for the tasks that train in this step.
        losses: The tasks' losses.
        epsilon: The relative rounding error of G's entries.
    """

    matrix: Tensor
    active: Tensor
    losses: Tensor
    epsilon: float

    @classmethod
    def of(cls, matrix: Tensor, active: Tensor, losses: Tensor, epsilon: float) -> Self:
        active = float64.cast(active, "bool")
        matrix = xp.where(active[:, None] & active[None, :], matrix, 0.0)
        return cls(matrix, active, float64.cast(losses), epsilon)

    def scaled(self, factors: Tensor) -> Self:
        """The Gram matrix after each gradient is multiplied by its factor."""
        return dataclasses.replace(self, matrix=self.matrix * factors[:, None] * factors[None, :])

    @cached_property
    def identity(self) -> Tensor:
        return float64.identity(self.matrix.shape[0])

    @cached_property
    def uniform(self) -> Tensor:
        """The weights that give the mean of the active tasks' gradients."""
        ones = float64.cast(self.active)
        return float64.ratio(ones, xp.sum(ones))

    @cached_property
    def norms(self) -> Tensor:
        return xp.sqrt(xp.sum(self.matrix * self.identity, axis=1))

    @cached_property
    def nonzero(self) -> Tensor:
        return self.norms > 0

    @cached_property
    def inverse_norms(self) -> Tensor:
        """1 / norm, and 0 for a zero gradient."""
        return float64.ratio(1.0, self.norms)

    @cached_property
    def cosines(self) -> Tensor:
        """Cosines between gradients; 0 wherever one of the two is zero."""
        return self.scaled(self.inverse_norms).matrix

    @cached_property
    def ridged_cosines(self) -> Tensor:
        """The cosines made positive definite, for solvers."""
        return xp.where(self.identity > 0, 1 + max(1e-12, 8 * self.epsilon), self.cosines)

    def times(self, weights: Tensor) -> Tensor:
        """G w: each gradient's dot product with the direction that `weights` give."""
        return xp.sum(self.matrix * weights[..., None, :], axis=-1)

    def significant(self, eigenvalues: Tensor) -> Tensor:
        """Which eigenvalues of the cosines stand clear of rounding."""
        return eigenvalues > self.matrix.shape[0] * self.epsilon * xp.max(eigenvalues)

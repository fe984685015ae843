"""Solvers that compile into the step. All work in float64."""

import keras
from keras import ops

from mtl_keras import draws
from mtl_keras.balancers import float64
from mtl_keras.balancers.float64 import xp
from mtl_keras.types import Tensor

NEWTON_STEPS = 30
_LEAST_BARRIER = 1e-20


@float64.compiled
def nonnegative_minimum(matrix: Tensor, vector: Tensor) -> Tensor:
    """Minimises x'Ax / 2 - b.x over x >= 0, by a primal-dual interior-point method.

    `vector` may be a stack of b's, which gives a stack of solutions.
    """
    size = xp.maximum(xp.max(xp.abs(vector), axis=-1, keepdims=True), 1e-30)
    b = vector / size
    identity = float64.identity(matrix.shape[0])

    def is_unsolved(x: Tensor, slack: Tensor, _: Tensor) -> Tensor:
        return xp.max(xp.mean(x * slack, axis=-1)) > 2 * _LEAST_BARRIER

    def improve(x: Tensor, slack: Tensor, centring: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        barrier = xp.maximum(centring * xp.mean(x * slack, axis=-1, keepdims=True), _LEAST_BARRIER)
        curvature = slack / x
        residual = b - xp.sum(matrix * x[..., None, :], axis=-1) + barrier / x
        dx = float64.solve(matrix + identity * curvature[..., None, :], residual)
        dslack = barrier / x - slack - curvature * dx
        step = step_inside(xp.maximum(-dx / x, -dslack / slack), 0.99)
        # After a long step the point is well centred, and the barrier can fall faster.
        return x + step * dx, slack + step * dslack, xp.clip(1 - step, 0.01, 0.2)

    ones = xp.ones_like(b)
    start = (ones, ones, 0.2 * ones[..., :1])
    return size * ops.while_loop(is_unsolved, improve, start, NEWTON_STEPS)[0]


def step_inside(shrinkage: Tensor, share: float) -> Tensor:
    """The longest step, up to 1, that takes no more than `share` of any positive value."""
    return share / xp.maximum(xp.max(shrinkage, axis=-1, keepdims=True), share)


def random_partners(num_tasks: int, seed: keras.random.SeedGenerator) -> Tensor:
    """Row i lists the other tasks in a fresh random order, then i itself."""
    keys = draws.uniform((num_tasks, num_tasks), seed)
    return ops.argsort(keys + 2 * ops.eye(num_tasks, dtype="float32"), axis=1)


def kth_partners(partners: Tensor, k: Tensor) -> Tensor:
    """A 0/1 matrix whose row i marks task i's k-th partner."""
    return float64.cast(ops.one_hot(ops.take(partners, k, axis=1), partners.shape[0]))

"""The tasks' gradients, one weight's block at a time, and the dot products between them."""

from collections.abc import Iterable
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from mtl_keras.balancers import float64
from mtl_keras.balancers.float64 import xp
from mtl_keras.types import Tensor

# Up to this many columns, products are taken in float64. Beyond, it would slow the step.
EXACT_COLUMNS = 8192
# A matrix product makes its own copy of a factor, so a large block goes piece by piece.
_MOST_ENTRIES_A_PRODUCT = 2**19
SINGLE_EPSILON, DOUBLE_EPSILON = (float(np.finfo(dtype).eps) for dtype in ("float32", "float64"))


class Products(NamedTuple):
    """J J' in float64, or what some of J's columns add to it, and its relative rounding error."""

    matrix: Tensor
    epsilon: float


def total_products(parts: Iterable[Products]) -> Products:
    matrices, epsilons = zip(*parts, strict=True)
    with float64.enabled():
        return Products(sum(matrices), max(epsilons))


class Block:
    """The columns of the Jacobian J that belong to one weight.

    Args:
        matrix: Shaped (tasks, columns).
        size: The full number of columns, if `matrix` leaves out some that are 0. It sets the
            precision, so that leaving them out does not change which gradients count as dependent.
    """

    def __init__(self, matrix: Tensor, size: int | None = None) -> None:
        self._matrix, self.width = matrix, ops.shape(matrix)[1]
        self._size = size or matrix.shape[1]

    def products(self) -> Products:
        is_double = keras.backend.standardize_dtype(self._matrix.dtype) == "float64"
        is_small = self._size is not None and self._size <= EXACT_COLUMNS
        epsilon = DOUBLE_EPSILON if is_double else SINGLE_EPSILON ** (2 if is_small else 1)
        with float64.enabled():
            matrix = float64.cast(self._matrix, "float64" if is_double or is_small else "float32")
            return Products(_products(matrix), epsilon)

    def columns(self, factors: Tensor = None, start: int = 0, stop: int | None = None) -> Tensor:
        """A range of them, with each task's row times its factor."""
        matrix = self._matrix if (start, stop) == (0, None) else self._matrix[:, start:stop]
        return matrix if factors is None else matrix * factors[:, None]

    def weighted_sum(self, weights: Tensor) -> Tensor:
        """The sum of the tasks' gradients, each times its weight."""
        with float64.exact_products():  # The terms may nearly cancel.
            return ops.matmul(weights[None, :], self._matrix)

    def __add__(self, other: Block) -> Block:
        return Block(self.columns() + other.columns())


def _products(block: Tensor) -> Tensor:
    tasks, columns = block.shape
    if None in (tasks, columns) or tasks * columns < 2 * _MOST_ENTRIES_A_PRODUCT:
        return float64.cast(xp.matmul(block, xp.transpose(block)))
    width = _MOST_ENTRIES_A_PRODUCT // tasks

    def add(index: Tensor, total: Tensor) -> Tensor:
        return total + _products(ops.slice(block, (0 * index, index * width), (tasks, width)))

    count = columns // width
    return ops.fori_loop(0, count, add, _products(block[:, count * width :]))

"""Unit vectors, such as surface normals."""

import dataclasses

import numpy as np
from keras import ops

from mtl_keras import checks
from mtl_keras.saving import register
from mtl_keras.tasks.base import Task
from mtl_keras.tasks.scores import ANGULAR_ERROR, Score, degrees_between, mean_of, terms
from mtl_keras.types import Shape, Tensor

_SHORTEST = 1e-6


def _within(degrees: float) -> Score:
    return Score.mean(lambda y, p: ops.cast(degrees_between(y, p) < degrees, "float32"), "max")


@register
@dataclasses.dataclass(frozen=True, repr=False)
class Direction(Task):
    """Predicts a unit vector. The loss is 1 minus the cosine. Also takes `Task`'s arguments.

    Labels may have any length but 0. Where zero vectors mean "no label", pass `ignore_label=0`.

    Args:
        units: The number of dimensions.

    Example:
        >>> mtl.Task.direction("normal", 3).head(keras.Input((32, 32, 8))).shape
        (None, 32, 32, 3)
    """

    units: int = 3

    kind, label_rule = "direction", "A vector of zeros has no direction."
    scores = {
        "angular_error": ANGULAR_ERROR,
        "median_angular_error": Score(lambda y, p: np.median(terms(degrees_between, y, p)), "min"),
    }
    more_scores = {f"within_{degrees}": _within(degrees) for degrees in (11.25, 22.5, 30)}

    def settle(self) -> None:
        self._set(label_units=checks.whole_number("units", self.units, 2, checks.MOST_UNITS))

    def is_valid(self, labels: np.ndarray) -> np.ndarray:
        return np.any(labels != 0, axis=-1)

    def read(self, values: np.ndarray, shape: Shape) -> np.ndarray:
        vectors = super().read(values, shape).astype("float64")
        return (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)).astype("float32")

    def link(self, parameters: Tensor) -> Tensor:
        # The shift gives even a vector of zeros a direction, and a finite gradient.
        shifted = parameters + _SHORTEST
        squares = ops.sum(ops.square(shifted), axis=-1, keepdims=True)
        return shifted * ops.rsqrt(ops.maximum(squares, _SHORTEST**2))

    def loss(self, labels: Tensor, parameters: Tensor) -> Tensor:
        # This is 1 minus the cosine, but rounding cannot make it negative.
        return ops.sum(ops.square(labels - self.link(parameters)), axis=-1) / 2

    def starting_bias(self, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        # It is short if the labels disagree, so that the features can turn it quickly.
        return mean_of(labels, weights[:, None])

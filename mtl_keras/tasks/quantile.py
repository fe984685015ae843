"""A number's quantiles, such as the two ends of an interval."""

import dataclasses
import functools
import itertools
import numbers
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from mtl_keras.saving import register
from mtl_keras.tasks.base import Task
from mtl_keras.tasks.scores import Score
from mtl_keras.types import Tensor


def _covers(column: int, labels: Tensor, predictions: Tensor) -> Tensor:
    return ops.cast(labels[..., 0] <= predictions[..., column], "float32")


@register
@dataclasses.dataclass(frozen=True, repr=False)
class Quantile(Task):
    """Predicts quantiles of one number, in its own units. Also takes `Task`'s arguments.

    Each is trained on its pinball loss, in standard units. The predictions are then sorted, so
    they never cross. Koenker and Bassett 1978, "Regression Quantiles"; Chernozhukov et al. 2010,
    "Quantile and Probability Curves Without Crossing".

    Args:
        quantiles: Rising levels between 0 and 1, one for each column of the prediction.

    Example:
        >>> mtl.Task.quantile("wait", [0.1, 0.5, 0.9]).head(keras.Input((8,))).shape
        (None, 3)
    """

    quantiles: float | Sequence[float]

    kind, label_units, is_standardized = "quantile", 1, True

    def settle(self) -> None:
        levels: Any = self.quantiles if isinstance(self.quantiles, tuple) else (self.quantiles,)
        are_numbers = levels and all(isinstance(level, numbers.Real) for level in levels)
        if not (are_numbers and all(a < b for a, b in itertools.pairwise([0, *levels, 1]))):
            raise ValueError(
                "`quantiles` must be rising numbers above 0 and below 1, such as [0.1, 0.5, 0.9]. "
                f"Received: {list(levels)}."
            )
        self._set(quantiles=levels, units=len(levels))

    @property
    def scores(self) -> dict[str, Score]:  # type: ignore[override]
        coverages = {
            f"coverage_{level:g}": Score.mean(functools.partial(_covers, column), None)
            for column, level in enumerate(np.ravel(self.quantiles))
        }
        return {"pinball": Score.mean(self.loss, "min"), **coverages}

    def link(self, parameters: Tensor) -> Tensor:
        return ops.sort(parameters, axis=-1)

    def loss(self, labels: Tensor, parameters: Tensor) -> Tensor:
        errors = labels - parameters
        slopes = ops.subtract(np.array(self.quantiles, "float32"), ops.cast(errors < 0, "float32"))
        return ops.mean(slopes * errors, axis=-1)

    def starting_bias(self, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        columns = np.broadcast_to(labels, (len(labels), self.units)).T
        find = functools.partial(np.quantile, weights=weights, method="inverted_cdf")
        return np.array(list(map(find, columns, np.ravel(self.quantiles), strict=True)))

    def spreads(self, labels: np.ndarray) -> np.ndarray:
        """How widely the labels lie around each quantile, beside a normal distribution's.

        A skewed target's low quantiles lie so close together that steps at the scale of its
        deviation would jump past them.
        """
        levels = np.ravel(self.quantiles)
        ends = levels + np.outer([-0.5, 0.5], np.minimum(levels, 1 - levels))
        normal = np.vectorize(statistics.NormalDist().inv_cdf)(ends)
        return (np.ptp(np.quantile(labels, ends), axis=0) / np.ptp(normal, axis=0)).clip(0.1, 4)

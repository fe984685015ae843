"""What a score is, and the scores that several kinds of task share."""

import dataclasses
import importlib
import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import pandas as pd
from keras import ops

from mtl_keras import checks
from mtl_keras.types import Tensor


@dataclasses.dataclass(frozen=True)
class Score:
    """A figure by which a kind of task is judged, in `report`, in `compare` and in the logs.

    Args:
        function: Takes NumPy arrays of all the labels that are present and of their predictions,
            and returns a number, or NaN where that is undefined.
        direction: "max" if higher is better, "min" if lower is, and None if neither is.
        over: For a task with a label for each unit, what `function` is given: "units" one by one,
            to be averaged; all "labels" pooled; or whole "vectors".
        each: If the score is a mean, a function in `keras.ops` for each label's term. The logs
            then hold a running mean, and not a sample of the labels.

    Example:
        >>> worst = mtl.Score(lambda labels, predictions: abs(labels - predictions).max(), "min")
        >>> float(worst.function(np.array([1.0, 5.0]), np.array([2.0, 2.0])))
        3.0
    """

    function: Callable[[np.ndarray, np.ndarray], Any]
    direction: str | None
    _: dataclasses.KW_ONLY
    over: str = "units"
    each: Callable[[Tensor, Tensor], Tensor] | None = None

    def __post_init__(self) -> None:
        checks.one_of("direction", self.direction, ["max", "min", None])
        checks.one_of("over", self.over, ["units", "labels", "vectors"])

    @classmethod
    def mean(
        cls, each: Callable[[Tensor, Tensor], Tensor], direction: str | None, over: str = "labels"
    ) -> Self:
        """The mean of `each(labels, predictions)`, which is in `keras.ops`."""
        return cls(lambda y, p: terms(each, y, p).mean(), direction, over=over, each=each)


def terms(each: Callable[..., Tensor], *arrays: np.ndarray) -> np.ndarray:
    """Runs a function in `keras.ops` on NumPy arrays."""
    tensors = (
        ops.convert_to_tensor(a, "int32" if a.dtype.kind == "i" else "float32") for a in arrays
    )
    return ops.convert_to_numpy(each(*tensors)).astype("float64")


def sklearn(name: str, **options: Any) -> Callable[..., float]:
    """One of scikit-learn's scores. That takes a second to import, so it waits until it is used."""

    def score(*arrays: np.ndarray, **more: Any) -> float:
        return getattr(importlib.import_module("sklearn.metrics"), name)(*arrays, **options, **more)

    return score


def mean_of(labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each unit's weighted mean, or 0 if it has no label."""
    totals = weights.sum(axis=0)
    return (labels * weights).sum(axis=0) / np.where(totals > 0, totals, 1)


def degrees_between(a: Tensor, b: Tensor) -> Tensor:
    """Not from the cosine, which rounds small angles away."""
    a, b = (ops.normalize(v, epsilon=1e-30) for v in (a, b))
    chords = (ops.sqrt(ops.sum(ops.square(v), axis=-1)) for v in (a - b, a + b))
    return ops.arctan2(*chords) * (360 / math.pi)


def _pearson(labels: np.ndarray, predictions: np.ndarray) -> float:
    varies = np.ptp(labels) > 0 and np.ptp(predictions) > 0
    return np.corrcoef(labels, predictions)[0, 1] if varies else math.nan


def _spearman(labels: np.ndarray, predictions: np.ndarray) -> float:
    return _pearson(*(pd.Series(values).rank().to_numpy() for values in (labels, predictions)))


def _calibration(labels: np.ndarray, predictions: np.ndarray) -> float:
    return predictions.sum() / labels.sum() if labels.sum() else math.nan


ANGULAR_ERROR = Score.mean(degrees_between, "min", over="vectors")
OF_NUMBERS = {
    "rmse": Score(sklearn("root_mean_squared_error"), "min", over="labels"),
    "mae": Score(sklearn("mean_absolute_error"), "min", over="labels"),
    "r2": Score(sklearn("r2_score"), "max"),
    "pearson": Score(_pearson, "max"),
    "spearman": Score(_spearman, "max"),
    "calibration": Score(_calibration, None, over="labels"),
}


def of_numbers(*names: str) -> dict[str, Score]:
    return {name: OF_NUMBERS[name] for name in names}

"""Any numbers."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import losses

from mtl_keras import checks
from mtl_keras.saving import register
from mtl_keras.tasks.base import Task
from mtl_keras.tasks.scores import ANGULAR_ERROR, OF_NUMBERS, mean_of, of_numbers

NEED_POSITIVE = (losses.Poisson, losses.MeanSquaredLogarithmicError)
FOR_POSITIVE = (
    "Use Task.count, whose predictions are positive, or Task.zero_inflated for amounts that are "
    "mostly 0."
)


@register
@dataclasses.dataclass(frozen=True, repr=False)
class Regression(Task):
    """One or more numbers. Also takes `Task`'s arguments.

    Predictions and metrics are in the labels' own units.

    Args:
        units: How many numbers a row has. Each may be missing.
        standardize: Compute the loss on `(label - mean) / std`, so that a target's unit does not
            decide how much the task counts. That is the default, but a task with a loss of your
            own must say True or False.
        mean: With `std`, the statistics to use; by default those of the first `fit`.
    """

    units: int = 1
    _: dataclasses.KW_ONLY
    standardize: bool | None = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None

    kind, loss = "regression", "mean_squared_error"
    scores = of_numbers("rmse", "mae", "r2")
    more_scores = {**OF_NUMBERS, "angular_error": ANGULAR_ERROR}

    def settle(self) -> None:
        checks.whole_number("units", self.units, maximum=checks.MOST_CLASSES)
        standardize = checks.one_of("standardize", self.standardize, [None, True, False])
        self._set(is_standardized=standardize is None or bool(standardize))
        if self.mean is None and self.std is None:
            return
        if self.mean is None or self.std is None or not self.is_standardized:
            raise ValueError(
                "It needs both `mean` and `std` with `standardize=True`, or neither. "
                f"Received: mean={self.mean!r}, std={self.std!r}, standardize={standardize!r}."
            )
        mean = tuple(checks.number("mean", v) for v in self._per_unit("mean", self.mean))
        std = tuple(checks.positive("std", v) for v in self._per_unit("std", self.std))
        self._set(standardize=True, mean=mean, std=std, statistics=(mean, std))

    def starting_bias(self, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return mean_of(labels, weights)

    def check_loss(self, loss: Any, name: str) -> None:
        raw = f"Task.regression({self.name!r}, standardize=False)"
        if self.is_standardized and isinstance(loss, NEED_POSITIVE):
            raise ValueError(
                f"The loss {name} needs raw targets and positive predictions, but task "
                f"{self.name!r} is standardised. {FOR_POSITIVE} Or declare it as {raw}, and end "
                "its output in a softplus."
            )
        if self.is_standardized and isinstance(loss, losses.MeanAbsolutePercentageError):
            raise ValueError(
                f"The loss {name} needs raw targets, but task {self.name!r} is standardised. "
                f"Declare it as {raw}."
            )
        if self.standardize is None and not getattr(loss, "__module__", "").startswith("keras."):
            raise ValueError(
                f"Task {self.name!r} has a loss of your own, {name}, so it must say which units "
                f"that loss gets. Declare it as {raw} for the labels' own, or with "
                "standardize=True for (label - mean) / std."
            )

    def _per_unit(self, argument: str, value: Any) -> list[Any]:
        values = np.ravel(value).tolist()
        if len(values) not in (1, self.units):
            raise ValueError(
                f"`{argument}` must be one number or {self.units}. Received: {value!r}."
            )
        return values * (self.units // len(values))

"""Yes or no, once or several times."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

from mtl_keras import checks
from mtl_keras.saving import register
from mtl_keras.tasks import reading
from mtl_keras.tasks.base import Label, Task
from mtl_keras.tasks.scores import Score, of_numbers, sklearn
from mtl_keras.types import Shape, Tensor


def _of_chances(score: Callable[..., float]) -> Callable[..., float]:
    return lambda labels, chances: score((labels > 0.5).astype("int8"), chances)


def _of_guesses(name: str, **options: Any) -> Score:
    return Score(_of_chances(lambda y, p: sklearn(name, **options)(y, p > 0.5)), "max")


def _average_precision(labels: np.ndarray, chances: np.ndarray) -> float:
    return sklearn("average_precision_score")(labels, chances) if labels.any() else math.nan


def _log_losses(labels: Tensor, chances: Tensor) -> Tensor:
    return ops.binary_crossentropy(ops.cast(labels > 0.5, "float32"), chances)


@dataclasses.dataclass(frozen=True, repr=False)
class YesOrNo(Task):
    loss, activation = "binary_crossentropy", "sigmoid"
    num_classes, class_names = 2, (0, 1)
    label_rule = "Labels must be from 0 to 1."
    scores = {
        "auc": Score(_of_chances(sklearn("roc_auc_score")), "max"),
        "average_precision": Score(_of_chances(_average_precision), "max"),
        "log_loss": Score(_of_chances(sklearn("log_loss", labels=[0, 1])), "min", each=_log_losses),
        "accuracy": _of_guesses("accuracy_score"),
        "balanced_accuracy": _of_guesses("balanced_accuracy_score"),
        "f1": _of_guesses("f1_score"),
    }
    more_scores = {
        "mean_iou": _of_guesses("jaccard_score", average="macro"),
        **of_numbers("pearson", "spearman", "calibration"),
    }

    def is_valid(self, labels: np.ndarray) -> np.ndarray:
        return (labels >= 0) & (labels <= 1)

    def count_classes(self, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.array([(share * weights).sum(axis=0) for share in (1 - labels, labels)])

    def starting_bias(self, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        no, yes = with_unseen(self.count_classes(labels, weights), weights)
        return np.log(yes / no)


def with_unseen(counts: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A class that was never seen counts as half a label, so that its logarithm is finite."""
    return np.where(counts > 0, counts, weights[weights > 0].mean() / 2)


@register
@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Binary(YesOrNo):
    """Yes or no. Labels are 0 and 1, booleans, or probabilities. Also takes `Task`'s arguments.

    Args:
        positive: The label that means yes. Every other label then means no; but once training has
            seen only one other, a third is refused.
        entire_space: Train on P(given) P(this task) over all rows, not only on those where `given`
            is 1, as ESMM does. Predictions and metrics stay conditional.
    """

    positive: Label | None = None
    entire_space: bool = False

    kind = "binary"
    label_rule = f"{YesOrNo.label_rule} For other values, say which one means yes with `positive=`."

    def settle(self) -> None:
        if self.entire_space and self.given is None:
            raise ValueError("With `entire_space=True`, it needs `given=`.")

    def read(self, values: np.ndarray, shape: Shape) -> np.ndarray:
        if self.positive is None:
            return super().read(values, shape)
        return 1 - reading.positions(self, reading.shaped(self, values, shape), [self.positive], 1)


@register
@dataclasses.dataclass(frozen=True, repr=False)
class Multilabel(YesOrNo):
    """Several yes-or-no answers, each of which may be missing. Also takes `Task`'s arguments.

    Args:
        num_labels: Labels are 0 and 1, shaped (rows, num_labels).
    """

    num_labels: int

    kind = "multilabel"

    def settle(self) -> None:
        self._set(units=checks.whole_number("num_labels", self.num_labels, 1, checks.MOST_CLASSES))

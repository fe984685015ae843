"""One class out of several."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
from keras import ops

from mtl_keras import checks
from mtl_keras.saving import register
from mtl_keras.tasks import reading
from mtl_keras.tasks.base import Label, Task
from mtl_keras.tasks.binary import YesOrNo, with_unseen
from mtl_keras.tasks.scores import Score, sklearn
from mtl_keras.types import Shape

_SHARES: reading.Rule = (lambda v: (v >= 0) & (v <= 1), "Labels must be from 0 to 1.")


def _of_guesses(name: str, **options: Any) -> Score:
    return Score(lambda ids, p: sklearn(name, **options)(ids, p.argmax(axis=1)), "max")


def _each_against_the_rest(score: Callable[..., float]) -> Score:
    return Score(lambda ids, p: np.mean([score(ids == k, p[:, k]) for k in np.unique(ids)]), "max")


def _log_loss(ids: np.ndarray, chances: np.ndarray) -> float:
    return sklearn("log_loss")(ids, chances, labels=range(chances.shape[1]))


@register
@dataclasses.dataclass(frozen=True, repr=False)
class Multiclass(Task):
    """One class out of several. Also takes `Task`'s arguments.

    Labels are class ids, the values in `classes`, or one-hot.

    Args:
        classes: A count, or the class values in the order of the prediction's columns.
    """

    classes: int | Sequence[Label]

    kind = "multiclass"
    loss: ClassVar[Any] = "sparse_categorical_crossentropy"
    activation: ClassVar[str | None] = "softmax"
    has_class_ids = True
    default_metric = "accuracy"
    scores = {
        "log_loss": Score(_log_loss, "min", each=ops.sparse_categorical_crossentropy),
        "accuracy": _of_guesses("accuracy_score"),
        "balanced_accuracy": _of_guesses("balanced_accuracy_score"),
        "f1": _of_guesses("f1_score", average="macro"),
    }
    more_scores = {
        "mean_iou": _of_guesses("jaccard_score", average="macro"),
        "auc": _each_against_the_rest(YesOrNo.scores["auc"].function),
        "average_precision": _each_against_the_rest(YesOrNo.scores["average_precision"].function),
    }

    def settle(self) -> None:
        names: Any = self.classes
        if not isinstance(names, tuple):
            names = range(checks.whole_number("classes", names, 2, checks.MOST_CLASSES))
        elif len(set(names)) != len(names) or len(names) < 2 or any(v != v for v in names):
            raise ValueError(
                "`classes` must list two or more values, each once and none of them NaN. "
                f"Received: {list(names[:20])}."
            )
        rule = f"Class ids run from 0 to {len(names) - 1}; list other values in `classes`."
        self._set(units=len(names), num_classes=len(names), class_names=names, label_rule=rule)

    def is_valid(self, labels: np.ndarray) -> np.ndarray:
        return (labels >= 0) & (labels < self.units) & (labels == np.floor(labels))

    def read(self, values: np.ndarray, shape: Shape) -> np.ndarray:
        """Class ids have no last axis. One-hot labels stay as they are."""
        if reading.fits(values.shape, shape):
            shares = reading.numbers(self, values, None, _SHARES)
            # A row of zeros is what one-hot encoding makes of a missing label.
            shares[~(shares.sum(axis=-1) > 0)] = np.nan
            return shares
        values = reading.shaped(self, values, shape[:-1])
        if isinstance(self.classes, tuple):
            return reading.positions(self, values, self.classes)
        return reading.numbers(self, values, self.ignore_label)

    def count_classes(self, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        if labels.ndim > 1:
            return weights @ labels
        return np.bincount(labels.astype(int), weights, self.units)

    def starting_bias(self, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        logs = np.log(with_unseen(self.count_classes(labels, weights), weights))
        return logs - logs.mean()

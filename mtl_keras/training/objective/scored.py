"""One task's labels beside its predictions, on the host, for exact scores."""

import dataclasses
import functools
import math
import warnings
from typing import Self

import numpy as np

from mtl_keras.tasks import Task

Pair = tuple[np.ndarray, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Scored:
    """The rows or positions that have some label.

    Attributes:
        labels: Class ids, or shaped (entries, numbers) with NaN for a unit without a label.
        predictions: Shaped (entries, units).
        rows: The row that each entry comes from.
    """

    task: Task
    labels: np.ndarray
    predictions: np.ndarray
    rows: np.ndarray

    @classmethod
    def of(cls, task: Task, labels: np.ndarray, predictions: np.ndarray) -> Self:
        """Takes class ids or numbers, with NaN for "no label"."""
        flat = np.reshape(predictions, (-1, task.units))
        labels = labels.reshape(len(flat), -1)
        known = np.flatnonzero(np.isfinite(labels).any(axis=1))
        labels = labels[known, 0].astype(int) if task.has_class_ids else labels[known].astype(float)
        return cls(
            task, labels, flat[known].astype(float), known // (len(flat) // len(predictions))
        )

    @property
    def count(self) -> int:
        """How many labels there are."""
        return len(self.labels) if self._is_whole else int(np.isfinite(self.labels).sum())

    @functools.cached_property
    def columns(self) -> list[Pair]:
        """A pair for each unit that has labels of its own, or else one pair."""
        if self._is_whole:
            return [(self.labels, self.predictions)]
        columns = []
        for labels, predictions in zip(self.labels.T, self.predictions.T, strict=True):
            known = np.flatnonzero(np.isfinite(labels))
            if self.task.is_classification:
                # Each score of a ranking sorts them again, which is quick if they are in order.
                known = known[np.argsort(predictions[known])]
            columns.append((labels[known], predictions[known]))
        return columns

    def where(self, keep: np.ndarray) -> Self:
        """Only the entries from the rows that `keep` marks."""
        kept = keep[self.rows]
        return type(self)(self.task, self.labels[kept], self.predictions[kept], self.rows[kept])

    def score(self, metric: str) -> float:
        """NaN where it is undefined, as AUC is with only one class."""
        score = self.task.all_scores[metric]
        pairs = (pair for pair in self._pairs(score.over) if len(pair[0]))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # scikit-learn warns as it returns NaN.
            return float(np.nanmean([math.nan, *(score.function(*pair) for pair in pairs)]))

    @property
    def _is_whole(self) -> bool:
        return self.task.has_class_ids or self.task.label_units > 0

    def _pairs(self, over: str) -> list[Pair]:
        if over == "units" or self._is_whole:
            return self.columns
        known = np.isfinite(self.labels)
        known = known if over == "labels" else known.all(axis=1)
        return [(self.labels[known], self.predictions[known])]

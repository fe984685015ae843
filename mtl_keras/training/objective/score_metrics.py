"""Keras metrics that put a kind's scores into the logs, for one task or several like ones."""

import math
from typing import Self

import keras
import numpy as np
from keras import ops

from mtl_keras import devices
from mtl_keras.tasks import Task
from mtl_keras.training.objective.means import Means
from mtl_keras.training.objective.measuring import align
from mtl_keras.training.objective.scored import Scored
from mtl_keras.types import Tensor

# A sample is copied at every step, so like tasks share a budget of numbers.
_MOST_ENTRIES, _LEAST_ENTRIES, _MOST_NUMBERS = 2**16, 2**12, 2**24


class ScoreMetric(keras.metrics.Metric):
    """Takes class ids or numbers, predictions, and what each label counts for.

    Args:
        num_tasks: Above 1, those have a first axis of tasks, and so has the result.
    """

    def __init__(self, task: Task, name: str, num_tasks: int = 1) -> None:
        super().__init__(name="score", dtype="float32")
        self.task, self.score_name, self.num_tasks = task, name, num_tasks
        self.score = task.all_scores[name]
        self._width = 1 if task.has_class_ids else task.label_units or task.units

    def for_tasks(self, count: int) -> Self:
        return type(self)(self.task, self.score_name, count)

    def _flat(self, labels: Tensor, predictions: Tensor, weights: Tensor) -> list[Tensor]:
        """Each is shaped (tasks, entries, numbers)."""
        widths = (self._width, self.task.units, 1 if self.task.label_units else self._width)
        return [
            ops.reshape(ops.cast(values, "float32"), (self.num_tasks, -1, width))
            for values, width in zip((labels, predictions, weights), widths, strict=True)
        ]


class MeanScore(ScoreMetric):
    """For a score that is a mean over the labels."""

    def __init__(self, task: Task, name: str, num_tasks: int = 1) -> None:
        super().__init__(task, name, num_tasks)
        self._means = Means(num_tasks, "means")

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor) -> None:
        assert self.score.each
        labels, predictions, weights = self._flat(y_true, y_pred, sample_weight)
        labels = ops.cast(labels[..., 0], "int32") if self.task.has_class_ids else labels
        terms = self.score.each(labels, predictions)
        weights = align(weights, terms, ops.min)
        parts = ops.where(weights > 0, terms, 0.0) * weights, ops.ones_like(terms) * weights
        self._means.update_state(*(ops.sum(p, list(range(1, len(p.shape)))) for p in parts))

    def result(self) -> Tensor:
        return self._means.result() if self.num_tasks > 1 else self._means.result()[0]


class SampledScore(ScoreMetric):
    """For a score that needs all the labels at once. The step keeps them, and the host scores them.

    Beyond its room it keeps a uniform sample (Vitter 1985), the same one at each evaluation.
    """

    def __init__(self, task: Task, name: str, num_tasks: int = 1) -> None:
        super().__init__(task, name, num_tasks)
        # An entry is its labels, its predictions, and a 1 that counts the devices that add it up.
        columns = self._width + task.units + 1
        self._room = min(max(_MOST_NUMBERS // (num_tasks * columns), _LEAST_ENTRIES), _MOST_ENTRIES)
        shape = (num_tasks * self._room + 1, columns)  # The last takes what is not kept.
        self.entries = self.add_variable(shape, "zeros", name="entries")
        self.seen = self.add_variable((num_tasks, 1), "zeros", name="seen")

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor) -> None:
        flat = self._flat(y_true, y_pred, sample_weight)
        labels, predictions, weights = (devices.all_concatenate(part, 1) for part in flat)
        counts = ops.cast(ops.max(weights, axis=-1) > 0, "float32")
        slots = self._slots(counts)
        parts = [ops.where(weights > 0, labels, math.nan), predictions, counts[..., None]]
        entries = ops.reshape(ops.concatenate(parts, axis=-1), (-1, self.entries.shape[1]))
        kept = ops.copy(self.entries.value)  # PyTorch would write into the variable itself.
        self.entries.assign(ops.scatter_update(kept, slots[:, None], entries))

    def result(self) -> np.ndarray:
        """Only on the host."""
        entries = self.entries.numpy()[:-1].reshape(self.num_tasks, self._room, -1)
        return np.squeeze([self._score(own[own[:, -1] > 0]) for own in entries])

    def _slots(self, counts: Tensor) -> Tensor:
        """Where each new entry goes. No two share a slot, in which a GPU might mix them up."""
        ranks = ops.cumsum(ops.cast(counts, "int32"), axis=1)
        places = ops.cast(ranks, "float32") + self.seen
        drawn = _uniform(ranks + ops.cast(ops.mod(self.seen, 2.0**30), "int32")) * places
        self.seen.assign_add(ops.sum(counts, axis=1, keepdims=True))
        slots = ops.where(places <= self._room, places - 1, drawn)
        starts = np.arange(self.num_tasks, dtype="int32")[:, None] * self._room
        is_kept, spare = (counts > 0) & (slots < self._room), self.num_tasks * self._room
        slots = ops.ravel(ops.where(is_kept, ops.add(ops.cast(slots, "int32"), starts), spare))
        order = ops.cumsum(ops.ones_like(slots, "float32"))
        is_last = ops.take(ops.segment_max(order, slots, spare + 1), slots) == order
        return ops.where(is_last, slots, spare)

    def _score(self, entries: np.ndarray) -> float:
        labels, predictions = np.split(entries[:, :-1] / entries[:, -1:], [self._width], axis=1)
        if not (len(entries) and np.isfinite(predictions).all()):
            return math.nan
        return Scored.of(self.task, labels, predictions).score(self.score_name)


def _uniform(numbers: Tensor) -> Tensor:
    """From 0 to 1. A hash of int32 numbers, so that it is the same however the batches are cut."""
    for multiplier in (0x2C1B3C6D, 0x297A2D39, 0x45D9F3B):
        numbers = ops.bitwise_and(numbers * multiplier, 2**31 - 1)
        numbers = ops.bitwise_xor(numbers, ops.right_shift(numbers, 15))
    return ops.cast(numbers, "float32") / 2.0**31

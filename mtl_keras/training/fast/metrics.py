"""A metric given by name, for several like tasks in one update."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import keras
from keras import metrics, ops

from mtl_keras.training.objective.auc import AUC
from mtl_keras.training.objective.means import Means
from mtl_keras.training.objective.measurements import Measurements
from mtl_keras.training.objective.measuring import align, probabilities
from mtl_keras.training.objective.metrics import Scorer, TaskMetric
from mtl_keras.types import Logs

# For the metrics that are a mean, Keras's function for one entry's score.
SCORES = {
    metrics.BinaryAccuracy: metrics.binary_accuracy,
    metrics.SparseCategoricalAccuracy: metrics.sparse_categorical_accuracy,
    metrics.MeanAbsoluteError: metrics.mean_absolute_error,
    metrics.MeanSquaredError: metrics.mean_squared_error,
    metrics.RootMeanSquaredError: metrics.mean_squared_error,
}


def fuse(task_metrics: Sequence[TaskMetric]) -> list[Scorer]:
    groups: dict[object, list[TaskMetric]] = defaultdict(list)
    for metric in task_metrics:
        groups[fusion_key(metric) or metric].append(metric)
    return [FusedMetric(group) if len(group) > 1 else group[0] for group in groups.values()]


def fusion_key(metric: TaskMetric) -> object:
    """Equal for metrics that one `FusedMetric` can stand in for; None if none can."""
    cls, term = type(metric.metric), metric.term
    takes_class_ids = cls is metrics.SparseCategoricalAccuracy
    is_known = (cls is AUC or cls in SCORES) and takes_class_ids == (term.task.kind == "multiclass")
    if metric.is_by_name and is_known and term.task.kind != "custom" and all(term.shape[1:]):
        return cls, metric.weighted, term.task.kind, term.shape, term.missing_activation
    return None


class FusedMetric:
    """Gives the same figures as each of these metrics would."""

    def __init__(self, alike: Sequence[TaskMetric]) -> None:
        self._alike, self._first, self._cls = alike, alike[0], type(alike[0].metric)
        self._metric: keras.Metric = (
            AUC(self._first.term.task.units, len(alike))
            if self._cls is AUC
            else Means(len(alike), self._first.name)
        )
        self.trackers = [self._metric]

    def update(self, measurements: Measurements) -> None:
        stacked = partial(measurements.stacked, tuple(metric.term.index for metric in self._alike))
        predictions = stacked(lambda measured: measured.predictions)
        weights = stacked(lambda measured: measured.counted(self._first.weighted))
        if self._cls is metrics.SparseCategoricalAccuracy:
            labels = stacked(lambda measured: measured.class_ids)
            scores = SCORES[self._cls](labels[..., None], predictions)
        elif self._cls is AUC:
            labels = stacked(lambda measured: measured.labels)
            chances = probabilities(self._first.term, predictions)
            self._metric.update_state(labels, chances, align(weights, predictions, ops.min))
            return
        else:
            labels = stacked(lambda measured: measured.labels)
            scores = SCORES[self._cls](labels[..., None], predictions[..., None])
        scores = ops.reshape(scores, ops.shape(weights))
        entries = list(range(1, len(weights.shape)))
        self._metric.update_state(ops.sum(scores * weights, entries), ops.sum(weights, entries))

    def results(self) -> dict[str, Logs]:
        result = self._metric.result()
        result = ops.sqrt(result) if self._cls is metrics.RootMeanSquaredError else result
        pairs = zip(self._alike, ops.unstack(result, len(self._alike)), strict=True)
        return {metric.key: {metric.key: value} for metric, value in pairs}

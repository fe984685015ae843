"""A metric given by name, for several like tasks in one update."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import keras
from keras import metrics, ops

from mtl_keras.saving import is_known
from mtl_keras.training.fast.stacks import task_key
from mtl_keras.training.objective.auc import AUC
from mtl_keras.training.objective.means import Means
from mtl_keras.training.objective.measurements import Measurements
from mtl_keras.training.objective.measuring import probabilities
from mtl_keras.training.objective.metrics import Scorer, TaskMetric
from mtl_keras.training.objective.score_metrics import ScoreMetric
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
    if not (metric.is_by_name and term.has_kind and is_known(term.task) and all(term.shape[1:])):
        return None
    takes_class_ids = cls is metrics.SparseCategoricalAccuracy
    is_listed = (cls is AUC or cls in SCORES) and takes_class_ids == term.task.has_class_ids
    is_score = isinstance(metric.metric, ScoreMetric)
    if not (is_score or (is_listed and not term.task.label_units)):
        return None
    shared = task_key(term.task), term.shape, term.missing_activation
    return cls, is_score and metric.name, metric.weighted, shared


class FusedMetric:
    """Gives the same figures as each of these metrics would."""

    def __init__(self, alike: Sequence[TaskMetric]) -> None:
        self._alike, self._first, self._cls = alike, alike[0], type(alike[0].metric)
        self._metric: keras.Metric
        if isinstance(self._first.metric, ScoreMetric):
            self._metric = self._first.metric.for_tasks(len(alike))
        elif self._cls is AUC:
            self._metric = AUC(self._first.term.task.units, len(alike))
        else:
            self._metric = Means(len(alike), self._first.name)
        self.trackers, self.is_on_host = [self._metric], self._first.is_on_host

    def update(self, measurements: Measurements) -> None:
        stacked = partial(measurements.stacked, tuple(metric.term.index for metric in self._alike))
        predictions = stacked(lambda measured: measured.predictions)
        weights = stacked(lambda measured: measured.counted(self._first.weighted))
        has_class_ids = self._first.term.task.has_class_ids
        labels = stacked(lambda measured: measured.class_ids if has_class_ids else measured.labels)
        if isinstance(self._metric, AUC | ScoreMetric):
            self._metric.update_state(labels, probabilities(self._first.term, predictions), weights)
            return
        scores = SCORES[self._cls](
            labels[..., None], predictions if has_class_ids else predictions[..., None]
        )
        scores = ops.reshape(scores, ops.shape(weights))
        entries = list(range(1, len(weights.shape)))
        self._metric.update_state(ops.sum(scores * weights, entries), ops.sum(weights, entries))

    def results(self) -> dict[str, Logs]:
        result = self._metric.result()
        result = ops.sqrt(result) if self._cls is metrics.RootMeanSquaredError else result
        pairs = zip(
            self._alike, ops.unstack(ops.cast(result, "float32"), len(self._alike)), strict=True
        )
        return {metric.key: {metric.key: value} for metric, value in pairs}

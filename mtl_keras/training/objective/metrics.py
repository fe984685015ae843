"""One task's metric: finds it by name, and shows it only labelled entries."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import keras
import numpy as np
from keras import metrics, ops

from mtl_keras import keras_internals
from mtl_keras.saving import is_known
from mtl_keras.training.objective.auc import AUC
from mtl_keras.training.objective.measurements import Measurements
from mtl_keras.training.objective.measuring import Measurement, align, probabilities
from mtl_keras.training.objective.objective import Term
from mtl_keras.training.objective.score_metrics import MeanScore, SampledScore, ScoreMetric
from mtl_keras.training.objective.trials import trial_batches
from mtl_keras.types import Logs, Tensor

# These treat every unit of an output alike, so a label can be missing from part of a row.
_ELEMENTWISE = (
    metrics.MeanSquaredError,
    metrics.RootMeanSquaredError,
    metrics.MeanAbsoluteError,
    metrics.MeanAbsolutePercentageError,
    metrics.MeanSquaredLogarithmicError,
    metrics.LogCoshError,
    metrics.Poisson,
    metrics.BinaryAccuracy,
    metrics.BinaryCrossentropy,
    metrics.Precision,
    metrics.Recall,
)
_SHORT_NAMES = {
    "rmse": metrics.RootMeanSquaredError,
    "mse": metrics.MeanSquaredError,
    "mean_squared_error": metrics.MeanSquaredError,
    "mae": metrics.MeanAbsoluteError,
    "mean_absolute_error": metrics.MeanAbsoluteError,
}


class Scorer(Protocol):
    """Keeps some of the logs' metrics up to date."""

    @property
    def trackers(self) -> Sequence[keras.Metric]: ...

    def update(self, measurements: Measurements) -> None:
        """Takes every task's measurement of one batch."""

    def results(self) -> Mapping[str, Logs]:
        """For each metric's key, what it adds to the logs."""

    @property
    def is_on_host(self) -> bool:
        """Whether `results` cannot run in a step."""


class TaskMetric:
    """A Keras metric for one task. Its result is NaN until it has seen a label.

    Args:
        copy: Whether to copy a metric object, which another task has already.

    Attributes:
        name: What follows the task's name in `key`, its name in the logs.
        weighted: Whether sample and class weights count.
        is_by_name: True if the user holds no object whose state they might read.
        leaves_out: Whether it heeds weights, without which it can leave no entry out.
    """

    def __init__(self, term: Term, identifier: Any, weighted: bool, copy: bool) -> None:
        task = term.task
        try:
            self.metric = _resolve(term, identifier, copy)
        except ValueError as error:
            raise ValueError(
                f"`metrics` for task {task.name!r} must be Keras metrics, their names, or "
                f"functions that suit a {task.kind} task, or among {list(task.all_scores)}. "
                f"Received: {identifier!r}."
            ) from error
        self.is_on_host = isinstance(self.metric, SampledScore)
        if weighted and self.is_on_host:
            task.refuse(
                f"has {identifier!r} in `weighted_metrics`, which takes no weights",
                "Move it to `metrics`.",
            )
        self.term, self.weighted, self.is_by_name = term, weighted, isinstance(identifier, str)
        self.name = identifier if self.is_by_name else _stable_name(self.metric)
        self.key = f"{task.name}_{self.name}"
        self._seen = metrics.Sum(name="labels_seen", dtype="float32")
        source = keras_internals.wrapped_function(self.metric)
        self._is_stock = is_known(source)
        spelling = getattr(source, "__name__", type(source).__name__).lower()
        self._is_sparse = "sparse" in spelling or getattr(source, "sparse_y_true", False)
        if not keras_internals.is_built(self.metric):
            # Making its state on first use would be too late inside a JAX step.
            self.metric.update_state(*[ops.zeros((1, term.shape[-1] or 1))] * 2)
            self.metric.reset_state()
        self.leaves_out, self._weighs_each_unit = True, _is_confusion_metric(self.metric)
        is_stock_class = self._is_stock and source is self.metric
        if isinstance(self.metric, ScoreMetric):
            return
        if self._is_stock and task.label_units not in (0, task.units):
            task.refuse(
                f"has the metric {self.name!r}, which needs labels shaped like the predictions",
                f"Use one of {list(task.all_scores)}, with `metrics` as a dict by task.",
            )
        if not is_stock_class or self.metric.get_config().get("axis", -1) != -1:
            self._find_how_to_leave_out()

    @property
    def mode(self) -> str | None:
        """For a callback that monitors this metric: "min", "max", or None if it is unknown."""
        if self.is_by_name and (score := self.term.task.all_scores.get(self.name)):
            return score.direction
        return "max" if type(self.metric) is AUC else keras_internals.monitor_mode(self.metric)

    @property
    def is_one_number(self) -> bool:
        """False for a metric that gives a dict, or a figure for each class."""
        if self.is_by_name and self.name in self.term.task.all_scores:
            return True
        result = self.metric.result()
        return not isinstance(result, Mapping) and not getattr(result, "shape", ())

    @property
    def trackers(self) -> list[keras.Metric]:
        return [self.metric, self._seen]

    def update(self, measurements: Measurements) -> None:
        self._seen.update_state(ops.sum(self._update(measurements[self.term.index])))

    def results(self) -> dict[str, Logs]:
        result, defined = self.metric.result(), self._is_defined()
        logs = {self.key: result}
        if isinstance(result, Mapping):
            logs = {f"{self.term.task.name}_{part}": value for part, value in result.items()}
        return {self.key: {k: ops.where(defined, value, math.nan) for k, value in logs.items()}}

    def _update(self, measured: Measurement) -> Tensor:
        """Returns what the entries counted for."""
        labels, predictions = self._labels_and_predictions(measured)
        weights = measured.counted(self.weighted)
        has_units = len(weights.shape) == len(predictions.shape) > 1
        if type(self.metric) is AUC:
            weights = align(weights, predictions, ops.min)
        elif has_units and not isinstance(self.metric, ScoreMetric):
            if _treats_units_alike(self.metric):
                labels, predictions = (ops.reshape(v, (-1, 1)) for v in (labels, predictions))
                weights = ops.ravel(weights)
            else:
                weights = ops.mean(weights, axis=-1) * ops.min(measured.mask, axis=-1)
        if self._weighs_each_unit:
            weights = ops.broadcast_to(align(weights, predictions, ops.min), ops.shape(predictions))
        given = weights if self.leaves_out else None
        self.metric.update_state(labels, predictions, sample_weight=given)
        return weights

    def _labels_and_predictions(self, measured: Measurement) -> tuple[Tensor, Tensor]:
        term, labels, predictions = self.term, measured.labels, measured.predictions
        if isinstance(self.metric, AUC | ScoreMetric):
            predictions = probabilities(term, predictions)
        if not term.task.has_class_ids:
            return labels, predictions
        if isinstance(self.metric, ScoreMetric):
            return measured.class_ids, predictions
        if getattr(self.metric, "sparse_y_pred", False):
            predictions = ops.argmax(predictions, axis=-1)
        if not self._is_stock:
            return (measured.class_ids if term.is_declared else labels), predictions
        if self._is_sparse:
            return measured.class_ids, predictions
        if not measured.is_one_hot:
            labels = ops.one_hot(measured.class_ids, term.task.units)
        return labels, predictions

    def _is_defined(self) -> Tensor:
        metric, defined = self.metric, self._seen.result() > 0
        if type(metric) is metrics.AUC and metric.get_config()["curve"] == "ROC":
            positives = ops.sum(metric.true_positives + metric.false_negatives)
            negatives = ops.sum(metric.true_negatives + metric.false_positives)
            return defined & (positives > 0) & (negatives > 0)
        return defined

    def _find_how_to_leave_out(self) -> None:
        """Tries the metric on made-up rows. Those with a weight of 0 must make no difference."""
        for labelled, padded in trial_batches(self.term):
            self.leaves_out = self._weighs_each_unit = False
            if (expected := self._result_on(labelled)) is None:
                continue
            for each_unit in (False, True):
                self.leaves_out, self._weighs_each_unit = True, each_unit
                found = self._result_on(padded)
                if found is not None and np.allclose(found, expected, 1e-4, equal_nan=True):
                    return
            self.leaves_out = self._weighs_each_unit = False
            return
        self.leaves_out = True  # Its labels have a form that cannot be guessed.

    def _result_on(self, batch: Measurement) -> np.ndarray | None:
        """The result on this batch alone, or None if the metric cannot take it."""
        try:
            self.metric.reset_state()
            self._update(batch)
            results = keras.tree.flatten(self.metric.result())
            return np.concatenate([ops.convert_to_numpy(r) for r in results], axis=None)
        except Exception:  # Each backend has errors of its own for shapes that do not fit.
            return None
        finally:
            self.metric.reset_state()


def _resolve(term: Term, identifier: Any, copy: bool) -> keras.Metric:
    task, name = term.task, identifier.lower() if isinstance(identifier, str) else None
    score = task.all_scores.get(identifier) if name else None
    if score and score.each:
        return MeanScore(task, identifier)
    if score and name == "mean_iou" and task.has_class_ids:
        return metrics.MeanIoU(task.units)
    if score and not (name in ("accuracy", "auc", *_SHORT_NAMES) and is_known(score.function)):
        return SampledScore(task, identifier)
    if name in ("accuracy", "acc"):
        if task.has_class_ids:
            return metrics.SparseCategoricalAccuracy()
        is_one_number = len(term.shape) == 1 or term.shape[-1] == 1
        if is_one_number or (term.is_declared and task.is_classification):
            return metrics.BinaryAccuracy()
        return _Accuracy()
    if name == "auc":
        if term.is_declared and not task.is_classification:
            raise ValueError("AUC needs classes.")
        return AUC(term.shape[-1] or 1)
    if name in _SHORT_NAMES:
        return _SHORT_NAMES[name]()
    metric = metrics.get(identifier)
    if isinstance(metric, type):
        return metric()
    if not isinstance(metric, keras.Metric):
        name = getattr(metric, "__name__", getattr(metric, "name", "metric"))
        return metrics.MeanMetricWrapper(metric, name=name.strip("<>"))
    return type(metric).from_config(metric.get_config()) if copy else metric


class _Accuracy(metrics.CategoricalAccuracy):
    """As Keras's "accuracy" on several units, for labels that are one-hot or class ids."""

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:  # type: ignore[override]
        if len(y_true.shape) < len(y_pred.shape) or y_true.shape[-1] == 1:
            ids = ops.cast(ops.reshape(y_true, ops.shape(y_pred)[:-1]), "int32")
            y_true = ops.one_hot(ids, y_pred.shape[-1])
        super().update_state(y_true, y_pred, sample_weight)


def _stable_name(metric: keras.Metric) -> str:
    """Drops the number that Keras adds to the second `AUC()` in a process."""
    stem = re.sub(r"_\d+$", "", metric.name)
    return stem if stem.replace("_", "") == type(metric).__name__.lower() else metric.name


def _treats_units_alike(metric: keras.Metric) -> bool:
    picks_columns = any(getattr(metric, n, None) is not None for n in ("top_k", "class_id"))
    return type(metric) in _ELEMENTWISE and not picks_columns


def _is_confusion_metric(metric: keras.Metric) -> bool:
    """These broadcast their weights against the predictions."""
    has_counts = any(hasattr(metric, name) for name in ("true_positives", "accumulator"))
    return has_counts and not isinstance(metric, metrics.FBetaScore)

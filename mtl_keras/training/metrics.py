"""One task's metric: finds it by name, and shows it only labelled entries."""

import re
from typing import Any

from keras import metrics, ops

from mtl_keras.balancers.batch import Outcome
from mtl_keras.tasks import Task
from mtl_keras.training.auc import AUC
from mtl_keras.training.objective import align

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


class TaskMetric:
    """A Keras metric for one task.

    Attributes:
        name: What follows the task's name in the logs.
        weighted: Whether sample and class weights count.
        is_by_name: True if the user holds no object whose state they might read.
    """

    def __init__(self, task: Task, identifier: Any, weighted: bool, copy: bool) -> None:
        try:
            self.metric = _resolve(task, identifier, copy)
        except ValueError as error:
            raise ValueError(
                f"`metrics` for task {task.name!r} must be Keras metrics, their names, or "
                f"functions that suit a {task.kind} task. Received: {identifier!r}."
            ) from error
        if not getattr(self.metric, "_built", True):
            # Some metrics make their state on first use, which is too late inside a JAX step.
            self.metric.update_state(*[ops.zeros((1, task.units))] * 2)
            self.metric.reset_state()
        self.weighted, self.is_by_name = weighted, isinstance(identifier, str)
        self.name = identifier if isinstance(identifier, str) else _stable_name(self.metric)
        self._one_hot = task.kind == "multiclass" and _wants_one_hot(self.metric)

    @property
    def direction(self) -> str | None:
        """The `mode` for a callback that monitors this metric, or None if it is unknown."""
        return {"up": "max", "down": "min"}.get(getattr(self.metric, "_direction", None) or "")

    def update(self, outcome: Outcome) -> None:
        labels, predictions, mask = outcome.labels, outcome.predictions, outcome.mask
        weights = outcome.counted(self.weighted)
        if self._one_hot:
            labels = ops.one_hot(labels, outcome.task.units)
        elif getattr(self.metric, "sparse_y_pred", False) and outcome.task.kind == "multiclass":
            predictions = ops.argmax(predictions, axis=-1)
        if isinstance(self.metric, AUC):
            weights = align(weights, predictions, ops.min)
        elif outcome.task.kind != "multiclass" and len(mask.shape) > 1:
            if isinstance(self.metric, _ELEMENTWISE) and _ignores_columns(self.metric):
                labels, predictions = (
                    ops.reshape(labels, (-1, 1)),
                    ops.reshape(predictions, (-1, 1)),
                )
                weights = ops.ravel(weights)
            else:
                weights = ops.mean(weights, axis=-1) * ops.min(mask, axis=-1)
        if _weighs_each_unit(self.metric):
            weights = align(weights, predictions, ops.min)
        self.metric.update_state(labels, predictions, sample_weight=weights)


def _resolve(task: Task, identifier: Any, copy: bool) -> metrics.Metric:
    name = identifier.lower() if isinstance(identifier, str) else None
    if name in ("accuracy", "acc") and task.kind != "regression":
        if task.kind == "multiclass":
            return metrics.SparseCategoricalAccuracy()
        return (
            metrics.BinaryAccuracy()
            if task.units == 1 or task.activation
            else metrics.CategoricalAccuracy()
        )
    if name == "auc":
        if task.kind == "regression":
            raise ValueError("AUC needs classes.")
        return AUC(task.units)
    if name in _SHORT_NAMES:
        return _SHORT_NAMES[name]()
    metric = metrics.get(identifier)
    if isinstance(metric, type):
        return metric()
    if not isinstance(metric, metrics.Metric):
        return metrics.MeanMetricWrapper(
            metric, name=getattr(metric, "__name__", "metric").strip("<>")
        )
    return type(metric).from_config(metric.get_config()) if copy else metric


def _stable_name(metric: metrics.Metric) -> str:
    """Drops the number that Keras adds to the second `AUC()` in a process."""
    stem = re.sub(r"_\d+$", "", metric.name)
    return stem if stem.replace("_", "") == type(metric).__name__.lower() else metric.name


def _wants_one_hot(metric: metrics.Metric) -> bool:
    """Keras's sparse metrics and users' own get class ids; all others get one-hot labels."""
    source = metric._fn if type(metric) is metrics.MeanMetricWrapper else type(metric)
    if not getattr(source, "__module__", "").startswith(("keras.", "mtl_keras.")):
        return False
    return not ("sparse" in source.__name__.lower() or getattr(metric, "sparse_y_true", False))


def _ignores_columns(metric: metrics.Metric) -> bool:
    return getattr(metric, "top_k", None) is None and getattr(metric, "class_id", None) is None


def _weighs_each_unit(metric: metrics.Metric) -> bool:
    """Confusion-matrix metrics broadcast their weights against the predictions."""
    return any(hasattr(metric, n) for n in ("true_positives", "accumulator")) and not isinstance(
        metric, metrics.FBetaScore
    )

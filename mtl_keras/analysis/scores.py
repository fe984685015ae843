"""scikit-learn's exact scores for each task, on its labelled rows."""

import dataclasses
import warnings
from typing import Any

import numpy as np
import pandas as pd
from sklearn import metrics

from mtl_keras.tasks import Task
from mtl_keras.training import inspection
from mtl_keras.training.data.sources import refuse_stream
from mtl_keras.training.model import MultiTaskModel


@dataclasses.dataclass(frozen=True)
class Scored:
    """One task's labelled entries. A multi-unit task has a column of them for each unit.

    Attributes:
        rows: The row that each entry comes from.
    """

    task: Task
    columns: list[tuple[np.ndarray, np.ndarray]]
    rows: list[np.ndarray]

    def where(self, keep: np.ndarray) -> "Scored":
        """Only the entries from the rows that `keep` marks."""
        pairs = zip(self.columns, self.rows, strict=True)
        columns = [(labels[keep[rows]], p[keep[rows]]) for (labels, p), rows in pairs]
        return Scored(self.task, columns, [rows[keep[rows]] for rows in self.rows])

    def score(self, metric: str) -> float:
        """The mean over units; NaN where it is undefined, as AUC is with only one class."""
        columns = [column for column in self.columns if len(column[0])]
        if self.task.kind == "regression" and metric != "r2" and columns:
            columns = [tuple(map(np.concatenate, zip(*columns, strict=True)))]  # type: ignore[list-item]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # scikit-learn warns as it returns NaN.
            values = [_METRICS[_family(self.task)][metric](*column) for column in columns]
            return float(np.nanmean(values))


def _family(task: Task) -> str:
    return "binary" if task.kind == "multilabel" else task.kind


_METRICS: dict[str, dict[str, Any]] = {
    "binary": {
        "auc": metrics.roc_auc_score,
        "average_precision": lambda y, p: (
            metrics.average_precision_score(y, p) if y.any() else np.nan
        ),
        "log_loss": lambda y, p: metrics.log_loss(y, p, labels=[0, 1]),
        "accuracy": lambda y, p: metrics.accuracy_score(y, p > 0.5),
        "balanced_accuracy": lambda y, p: metrics.balanced_accuracy_score(y, p > 0.5),
        "f1": lambda y, p: metrics.f1_score(y, p > 0.5),
    },
    "multiclass": {
        "log_loss": lambda y, p: metrics.log_loss(y, p, labels=range(p.shape[1])),
        "accuracy": lambda y, p: metrics.accuracy_score(y, p.argmax(axis=1)),
        "balanced_accuracy": lambda y, p: metrics.balanced_accuracy_score(y, p.argmax(axis=1)),
        "f1": lambda y, p: metrics.f1_score(y, p.argmax(axis=1), average="macro"),
    },
    "regression": {
        "rmse": metrics.root_mean_squared_error,
        "mae": metrics.mean_absolute_error,
        "r2": metrics.r2_score,
    },
}


def report(
    model: MultiTaskModel,
    x: Any,
    y: Any = None,
    *,
    by_class: bool = False,
    batch_size: int | None = None,
) -> pd.DataFrame:
    """Exact scores with a row for each task. Scores that do not apply to a task are NaN.

    Args:
        y: The labels, as for `evaluate`; a table's own columns by default.
        by_class: Give scikit-learn's classification report instead, with a row for each class.

    Example:
        >>> data = mtl.datasets.logic_gates()
        >>> model = mtl.models.shared_bottom(keras.Input((2,)), data.tasks)
        >>> mtl.report(model, *data.test)["labels"].to_dict()
        {'and': 800, 'or': 800, 'xor': 800}
    """
    scored = score_tasks(model, x, y, batch_size)
    if by_class:
        reports = {s.task.name: _by_class(s) for s in scored if s.task.is_classification}
        if not reports:
            raise ValueError("`by_class=True` needs a classification task. Leave it out.")
        return pd.concat(reports, names=["task", "class"])
    rows = {
        s.task.name: {
            "labels": sum(map(len, s.rows)),
            **{metric: s.score(metric) for metric in _METRICS[_family(s.task)]},
        }
        for s in scored
    }
    return pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="task"))


def score_tasks(model: MultiTaskModel, x: Any, y: Any, batch_size: int | None) -> list[Scored]:
    if not isinstance(model, MultiTaskModel):
        raise ValueError(
            f"`model` must be an mtl.MultiTaskModel. Received: {type(model).__name__}."
        )
    refuse_stream(x)
    x, y = model.structure.read_inputs(x, y)  # A table is encoded only once.
    labels = model.read_labels(x, y)
    predictions = inspection.scores(model, x, batch_size)
    return [_entries(task, values, predictions[task.name]) for task, values in labels.items()]


def _entries(task: Task, labels: np.ndarray, predictions: np.ndarray) -> Scored:
    if task.kind == "custom":
        raise ValueError(
            f"Output {task.name!r} is of no known kind, so it cannot be scored. Pass `tasks=` to "
            "MultiTaskModel."
        )
    count = len(predictions)
    predictions = np.reshape(predictions, (-1, task.units)).astype("float64")
    rows = np.repeat(np.arange(count), len(predictions) // count)
    if task.kind == "multiclass":
        known = np.isfinite(labels := labels.ravel())
        return Scored(task, [(labels[known].astype(int), predictions[known])], [rows[known]])
    labels = labels.reshape(predictions.shape)
    known = list(map(np.flatnonzero, np.isfinite(labels).T))
    if task.is_classification:
        labels = (labels > 0.5).astype("int8")
        # Each score of a ranking sorts the entries again, which is quick if they are in order.
        known = [k[np.argsort(p[k])] for p, k in zip(predictions.T, known, strict=True)]
    else:
        labels = labels.astype("float64")
    columns = [(y[k], p[k]) for y, p, k in zip(labels.T, predictions.T, known, strict=True)]
    return Scored(task, columns, [rows[k] for k in known])


def _by_class(scored: Scored) -> pd.DataFrame:
    task, tables = scored.task, []
    for unit, (labels, p) in enumerate(scored.columns):
        if task.kind == "multiclass":
            guesses, classes = p.argmax(axis=1), dict(enumerate(task.classes or range(task.units)))
        else:
            guesses, classes = (
                (p > 0.5).astype(int),
                {0: 0, 1: 1} if task.kind == "binary" else {1: unit},
            )
        table = pd.DataFrame(
            np.nan, list(classes.values()), ["precision", "recall", "f1", "support"]
        )
        if len(labels):
            found = metrics.precision_recall_fscore_support(
                labels, guesses, labels=list(classes), zero_division=0
            )
            table[:] = np.transpose(found)
        tables.append(table)
    return pd.concat(tables)

"""Refuses, on the host, labels that a task's loss or metrics would use wrongly or not at all."""

from collections.abc import Mapping, Sequence

import numpy as np

from mtl_keras.training.data.labels import ByTask
from mtl_keras.training.graph.graph import Value
from mtl_keras.training.objective.measuring import loss_rank
from mtl_keras.training.objective.metrics import TaskMetric
from mtl_keras.training.objective.objective import Term

NO_LABEL = "Give it labels, or leave it out with a loss weight of 0 or `model.select`."


class LabelChecks:
    """The checks that hold for every batch."""

    def __init__(self, terms: Sequence[Term], metrics: Sequence[TaskMetric]) -> None:
        self._terms = terms
        self._unweighable = [metric for metric in metrics if not metric.leaves_out]
        self._loss_ranks: dict[Term, int] = {}
        self.padding_inputs = list({v: None for t in terms for v in t.output.padding_inputs})

    def __call__(
        self, labels: ByTask, weights: ByTask | None, padding: Mapping[Value, np.ndarray]
    ) -> None:
        for metric in self._unweighable:
            _check_metric(metric, labels, weights)
        for term in self._terms:
            own = labels[term.task.name]
            if not term.loss.is_known and (missing := np.isnan(own)).any():
                self._check_loss(term, missing)
            if term.output.padding_inputs and own.ndim > 1:
                marks = {value: padding[value] for value in term.output.padding_inputs}
                _check_padding(term, own, weights[term.task.name] if weights else None, marks)

    def _check_loss(self, term: Term, missing: np.ndarray) -> None:
        if term not in self._loss_ranks:
            self._loss_ranks[term] = loss_rank(term, missing.shape)
        rank = min(self._loss_ranks[term], missing.ndim)
        if rank == 0:
            term.task.refuse(
                "has missing labels, but its loss is computed on the whole batch",
                "Return one value for each row (average over axis=-1 only), or drop those rows.",
            )
        groups = missing.reshape(*missing.shape[:rank], -1)
        if (partly := np.argwhere(groups.any(axis=-1) & ~groups.all(axis=-1))).size:
            term.task.refuse(
                f"lacks some of the labels in row {partly[0, 0]}, but its loss returns one value "
                "for them and the others together",
                "Return a value for each label, shaped like the labels; or, to leave the row out, "
                "mark all its labels as missing.",
            )


def _check_metric(metric: TaskMetric, labels: ByTask, weights: ByTask | None) -> None:
    task = metric.term.task
    needs = {
        "missing labels": np.isnan(labels[task.name]).any(),
        "rows of other tasks": metric.term.output.row_filter is not None,
        "weights": metric.weighted and weights is not None and (weights[task.name] != 1).any(),
    }
    for need in filter(needs.get, needs):
        task.refuse(
            f"has {need}, but its metric {metric.name!r} counts every row alike",
            "Use a metric that gives a value for each row, or that applies `sample_weight`.",
        )


def _check_padding(
    term: Term, labels: np.ndarray, weights: np.ndarray | None, marks: Mapping[Value, np.ndarray]
) -> None:
    """With several inputs that mark padding, the labels need agree with one only."""
    counts = np.isfinite(labels).reshape(*labels.shape[:2], -1).any(axis=-1)
    if weights is not None and weights.ndim > 1:
        counts &= weights.reshape(*labels.shape[:2], -1).any(axis=-1)
    clashes = {
        v: np.argwhere(counts & (m == 0)) for v, m in marks.items() if m.shape == counts.shape
    }
    if clashes and all(found.size for found in clashes.values()):
        source, found = next(iter(clashes.items()))
        term.task.refuse(
            f"has a label at position {found[0, 1]} of row {found[0, 0]}, which the input "
            f"{source.symbol.name!r} marks as padding, but no mask reaches its output",
            "Give the padding a label of its own and name it in `ignore_label=`, or put NaN there.",
        )


def require_labels(terms: Sequence[Term], labels: ByTask) -> None:
    """Refuses training arrays in which one of these tasks has nothing to learn from."""
    for task in (term.task for term in terms):
        if np.isnan(labels[task.name]).all():
            where = f" where {task.given!r} is 1" if task.given else ""
            task.refuse(f"has no label in any training row{where}", NO_LABEL)

"""Exact scores for each task, on its labelled rows."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import pandas as pd
from sklearn.metrics import precision_recall_fscore_support

from mtl_keras import checks
from mtl_keras.tasks import Undeclared
from mtl_keras.training import inspection
from mtl_keras.training.data.sources import refuse_stream
from mtl_keras.training.model import MultiTaskModel
from mtl_keras.training.objective.scored import Scored


def report(
    model: MultiTaskModel,
    x: Any,
    y: Any = None,
    *,
    metrics: Sequence[str] | None = None,
    by_class: bool = False,
    batch_size: int | None = None,
) -> pd.DataFrame:
    """Exact scores with a row for each task. Scores that do not apply to a task are NaN.

    Args:
        y: The labels, as for `evaluate`; a table's own columns by default.
        metrics: The names of further scores, such as "mean_iou" or "spearman". A task gets those
            that its kind has, besides its default ones and its `main_metric`.
        by_class: Give scikit-learn's classification report instead, with a row for each class.

    Example:
        >>> data = mtl.datasets.logic_gates()
        >>> model = mtl.models.shared_bottom(keras.Input((2,)), data.tasks)
        >>> mtl.report(model, *data.test)["labels"].to_dict()
        {'and': 800, 'or': 800, 'xor': 800}
    """
    if by_class and metrics:
        raise ValueError(f"`by_class=True` takes no `metrics`. Received: {metrics!r}. Drop one.")
    scored = score_tasks(model, x, y, batch_size)
    if by_class:
        reports = {s.task.name: _by_class(s) for s in scored if s.task.is_classification}
        if not reports:
            raise ValueError("`by_class=True` needs a classification task. Leave it out.")
        return pd.concat(reports, names=["task", "class"])
    known = dict.fromkeys(name for s in scored for name in s.task.all_scores)
    further = [checks.one_of("metrics", name, known) for name in keras.tree.flatten(metrics or [])]
    rows = {s.task.name: _row(s, further) for s in scored}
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
    for task in (task for task in labels if isinstance(task, Undeclared)):
        raise ValueError(
            f"Output {task.name!r} is of no known kind, so it cannot be scored. Pass `tasks=` to "
            "MultiTaskModel."
        )
    return [Scored.of(task, values, predictions[task.name]) for task, values in labels.items()]


def _row(scored: Scored, further: Sequence[str]) -> dict[str, float]:
    task = scored.task
    names = dict.fromkeys([*task.scores, task.main_metric, *further])
    return {"labels": scored.count, **{n: scored.score(n) for n in names if n in task.all_scores}}


def _by_class(scored: Scored) -> pd.DataFrame:
    task, tables = scored.task, []
    for unit, (labels, p) in enumerate(scored.columns):
        classes = dict(enumerate(task.class_names))
        if task.has_class_ids:
            guesses = p.argmax(axis=1)
        else:
            labels, guesses = (labels > 0.5).astype(int), (p > 0.5).astype(int)
            classes = classes if task.units == 1 else {1: unit}
        table = pd.DataFrame(
            np.nan, list(classes.values()), ["precision", "recall", "f1", "support"]
        )
        if len(labels):
            found = precision_recall_fscore_support(
                labels, guesses, labels=list(classes), average=None, zero_division=0
            )
            table[:] = np.transpose(found)
        tables.append(table)
    return pd.concat(tables)

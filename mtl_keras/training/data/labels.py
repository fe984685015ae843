"""Checks users' labels and weights on the host, and brings them into one form for the step.

Both become dicts by task of float32 arrays. A label of NaN means "no label".
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from mtl_keras import checks, frames
from mtl_keras.tasks import Task, conditions
from mtl_keras.training.data.class_weights import ClassWeights
from mtl_keras.training.data.label_values import as_array
from mtl_keras.training.data.seen_labels import SeenLabels, Sightings
from mtl_keras.types import Shape

ByTask = dict[str, np.ndarray]


class LabelReader:
    """Turns the `y`, `sample_weight` and `class_weight` of `fit` into labels and weights.

    Args:
        tasks: The tasks that have a loss.
        shapes: Their outputs' shapes.
        listed: The model's tasks, in the order that lists follow.
        others: Tasks whose labels may be passed too, though the model does not predict them.
        seen: What the model's training has seen.
        in_training: Whether the labels are for a call that trains, and so may add to `seen`.

    Attributes:
        sightings: For each task with `positive=`, the values that have been read.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        shapes: Sequence[Shape],
        listed: Sequence[Task],
        others: Sequence[Task],
        seen: SeenLabels,
        in_training: bool = False,
        class_weight: Any = None,
    ) -> None:
        self.tasks = tasks
        self._shapes = {task.name: shape for task, shape in zip(tasks, shapes, strict=True)}
        self._listed = [task.name for task in listed]
        self._known = {task.name: task for task in (*listed, *others, *tasks)}
        needed = [t for task in tasks for t in (*reversed(conditions(task, self._known)), task)]
        self._needed = list({task.name: task for task in needed}.values())
        self._seen, self._in_training = seen, in_training
        self.sightings = {task: Sightings() for task in self._needed if task.positive is not None}
        self.class_weights = ClassWeights(class_weight, tasks, list(self._known))

    def read(
        self, y: Any, sample_weight: Any = None, rows: int | None = None
    ) -> tuple[ByTask, ByTask | None]:
        """Returns the labels, and the weights if any task has some."""
        given = self._by_task("y", y := frames.to_pandas(y))
        if missing := [task.name for task in self._needed if task.name not in given]:
            hint = f" {frames.how_to_find(y, missing)}" if isinstance(y, pd.DataFrame) else ""
            raise ValueError(
                f"There are no labels for {missing}. Pass `y` with an array for each task, or a "
                f"table with a column for each. Where a row has no label, put NaN.{hint}"
            )
        labels: dict[str, np.ndarray] = {}
        for task in self._needed:
            raw = as_array(given[task.name], f"Task {task.name!r}")
            if raw.ndim == 0:
                task.refuse(
                    f"has the labels {raw.item()!r}", "Pass an array with one label for each row."
                )
            values = task.read(raw, self._shapes.get(task.name, (None, 1)))
            rows = len(values) if rows is None else rows
            if len(values) != rows:
                task.refuse(f"has {len(values)} labels for {rows} rows", "Pass one for each row.")
            labels[task.name] = (
                _keep_given(task, values, labels[task.given]) if task.given else values
            )
            if task.positive is not None:
                self.sightings[task].add(raw, labels[task.name])
                if (seen := self._seen.of(task)).is_complete or not self._in_training:
                    seen.require_known(task, self.sightings[task].no)

        labels = {task.name: labels[task.name] for task in self.tasks}
        sample_weights = self._by_task("sample_weight", sample_weight, one_for_all=True)
        weights = {
            task.name: self._weights(task, labels[task.name], sample_weights.get(task.name))
            for task in self.tasks
        }
        if all(own is None for own in weights.values()):
            return labels, None
        ones = np.ones(rows or 0, "float32")
        return labels, {name: ones if own is None else own for name, own in weights.items()}

    def _by_task(self, argument: str, value: Any, one_for_all: bool = False) -> dict[str, Any]:
        is_table = isinstance(value, pd.DataFrame)
        width = self.tasks[0].label_units or self.tasks[0].units
        is_one_tasks = is_table and len(self.tasks) == 1 and value.shape[1] == width
        if is_table and (not is_one_tasks or any(name in value for name in self._known)):
            return {name: value[name] for name in self._known if name in value}
        if isinstance(value, Mapping):
            return checks.by_task(argument, value, list(self._known))
        trained = [task.name for task in self.tasks]
        names = self._listed if _is_list(value, len(self._listed)) else trained
        if _is_list(value, len(names)):
            return dict(zip(names, value, strict=True))
        if value is None:
            return {}
        if not is_table and (columns := self._columns(value)):
            return columns
        if len(trained) == 1 or (one_for_all and not _is_list(value)):
            return dict.fromkeys(trained, value)
        size = f"shaped {value.shape}" if hasattr(value, "shape") else f"of length {len(value)}"
        raise ValueError(
            f"`{argument}` must be a dict with the keys {trained}, or a list of {len(trained)} "
            "arrays in that order; or, if each task has one label a row, an array shaped "
            f"(rows, {len(trained)}). Received: {type(value).__name__} {size}."
        )

    def _columns(self, value: Any) -> dict[str, np.ndarray] | None:
        """By task, if `value` is a matrix with a column for each, and each has one label a row."""
        shape = tuple(getattr(value, "shape", ()))
        trained = [task.name for task in self.tasks]
        names = self._listed if shape[1:] == (len(self._listed),) else trained
        if len(names) < 2 or shape[1:] != (len(names),):
            return None
        has_one = (
            len(self._shapes[t.name]) <= 2 and (t.has_class_ids or (t.label_units or t.units) == 1)
            for t in self.tasks
        )
        return dict(zip(names, as_array(value).T, strict=True)) if all(has_one) else None

    def _weights(self, task: Task, labels: np.ndarray, sample_weight: Any) -> np.ndarray | None:
        are_vectors = task.has_vectors(labels.shape, self._shapes[task.name])
        weights = self.class_weights.of(task, labels, are_vectors)
        if sample_weight is not None:
            entries = labels.shape[:-1] if are_vectors else labels.shape
            given = _read_sample_weight(task, sample_weight, entries)
            weights = given if weights is None else (given.T * weights.T).T
        if weights is None:
            return None
        return weights.reshape(-1) if weights.size == len(labels) and weights.ndim == 2 else weights


def _is_list(value: Any, length: int | None = None) -> bool:
    """Whether `value` lists one array for each task, as opposed to one label for each row."""
    if not isinstance(value, list | tuple) or length not in (None, len(value)):
        return False
    return any(isinstance(item, list | tuple) or getattr(item, "shape", ()) != () for item in value)


def _keep_given(task: Task, labels: np.ndarray, condition: np.ndarray) -> np.ndarray:
    condition = condition[..., 0]
    if labels.shape[: condition.ndim] != condition.shape:
        task.refuse(
            f"has labels shaped {labels.shape}, but is given {task.given!r}, whose labels are "
            f"shaped {condition.shape}",
            "Drop `given`, and put NaN where there is no label.",
        )
    if task.entire_space and (rows := np.argwhere((labels[..., 0] > 0) & (condition == 0))).size:
        task.refuse(
            f"has the label 1 in row {rows[0, 0]}, where {task.given!r} is 0",
            f"It can only follow {task.given!r}: correct one of the two labels, or drop the row.",
        )
    return np.where(condition.T == 1, labels.T, np.float32("nan")).T


def _read_sample_weight(task: Task, sample_weight: Any, entries: tuple[int, ...]) -> np.ndarray:
    values = as_array(sample_weight)
    weights = pd.to_numeric(pd.Series(values.ravel()), errors="coerce").to_numpy("float32")
    weights = weights.reshape(values.shape)
    while weights.ndim > 1 and weights.shape[-1] == 1:
        weights = weights[..., 0]
    if weights.ndim == 0 or weights.shape != entries[: weights.ndim]:
        task.refuse(
            f"has a `sample_weight` shaped {values.shape}",
            f"Pass one weight for each row, shaped {entries[:1]}, or for each label.",
        )
    if (bad := ~(np.isfinite(weights) & (weights >= 0))).any():
        task.refuse(
            f"has the `sample_weight` {values.ravel()[bad.argmax()]}",
            "Weights must be finite numbers, 0 or more.",
        )
    return weights

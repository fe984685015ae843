"""Reads the `class_weight` of `fit`, and weighs labels with it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from mtl_keras import checks, spelling
from mtl_keras.tasks import Task


class ClassWeights:
    """A table of weights by class for some of the tasks.

    Args:
        known: The names that `class_weight` may have as keys.

    Attributes:
        balanced: The tasks whose weights `balance` sets. Until then they are 1.
        taken_for_no: For a task with `positive=`, the key that was taken for "no".
    """

    def __init__(self, class_weight: Any, tasks: Sequence[Task], known: Sequence[str]) -> None:
        self.balanced: list[Task] = []
        self.taken_for_no: dict[Task, list[Any]] = {}
        by_task = _by_task(class_weight, tasks)
        checks.task_names("class_weight", by_task, known)
        self._tables = {t.name: self._table(t, by_task[t.name]) for t in tasks if t.name in by_task}

    def of(self, task: Task, labels: np.ndarray, are_vectors: bool) -> np.ndarray | None:
        """Each label's weight, or None if the task has no class weights."""
        if (table := self._tables.get(task.name)) is None:
            return None
        known = np.nan_to_num(labels)
        if task.has_class_ids:
            return known @ table if are_vectors else table[known.astype(int)]
        return table[0] + known * (table[1] - table[0])

    def balance(self, batches: Iterable[Mapping[Task, tuple[np.ndarray, np.ndarray]]]) -> None:
        """Gives each class that occurs the same total weight, and the labels a mean weight of 1.

        Args:
            batches: For each task in `balanced`, what its `count_classes` takes.
        """
        totals: dict[Task, Any] = dict.fromkeys(self.balanced, 0)
        for batch in batches:
            totals = {t: total + t.count_classes(*batch[t]) for t, total in totals.items()}
        for task, counts in totals.items():
            each = counts.sum(axis=0) / (counts > 0).sum(axis=0).clip(1)
            self._tables[task.name] = (each / np.where(counts > 0, counts, 1)).astype("float32")

    def _table(self, task: Task, weights: Any) -> np.ndarray:
        if not task.is_classification:
            task.refuse("has no classes to give a `class_weight`", "Use `sample_weight`.")
        table = np.ones(task.num_classes, "float32")
        if _is_balanced(weights):
            self.balanced.append(task)
            return table
        classes: list[Any] = list(task.class_names)
        if task.positive is not None and (task.positive in weights or set(weights) - {0, 1}):
            others = [key for key in weights if spelling.match([key], [task.positive])[0] < 0]
            self.taken_for_no[task] = others[:1]
            classes = [others[0] if others else None, task.positive]
        for key, index in zip(weights, spelling.match(weights, classes), strict=True):
            if index < 0:
                task.refuse(f"has a `class_weight` for {key!r}", f"Its classes are {classes}.")
            argument = f"class_weight[{task.name!r}][{key!r}]"
            table[index] = checks.number(argument, weights[key], minimum=0)
        return table


def _by_task(class_weight: Any, tasks: Sequence[Task]) -> Mapping[str, Any]:
    if class_weight is None:
        return {}
    if _is_balanced(class_weight):
        # With no task that has classes, the first is there to be refused.
        chosen = [task for task in tasks if task.is_classification] or tasks[:1]
        return {task.name: class_weight for task in chosen}
    if isinstance(class_weight, Mapping):
        if all(isinstance(own, Mapping) or _is_balanced(own) for own in class_weight.values()):
            return class_weight
        if len(tasks) == 1 and tasks[0].name not in class_weight:
            return {tasks[0].name: class_weight}
    raise ValueError(
        f'`class_weight` must be "balanced", or a dict by task, such as {{{tasks[0].name!r}: '
        f"{{0: 1.0, 1: 3.0}}}}. Received: {class_weight!r}."
    )


def _is_balanced(value: Any) -> bool:
    return isinstance(value, str) and value == "balanced"

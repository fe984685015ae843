"""Remembers the labels of tasks with `positive=`, so that a misspelling is not read as "no"."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from mtl_keras import spelling
from mtl_keras.tasks import Task


class Sightings:
    """The spellings of "yes" and of "no" in some labels, each with the first row that has it."""

    def __init__(self) -> None:
        self.yes: dict[str, int] = {}
        self.no: dict[str, int] = {}

    def add(self, values: np.ndarray, labels: np.ndarray) -> None:
        """Takes the labels as they were given, and as they were read."""
        places = np.flatnonzero(~np.isnan(labels))
        codes, distinct = pd.factorize(values.ravel()[places])
        firsts = places[np.searchsorted(np.maximum.accumulate(codes), range(len(distinct)))]
        for value, place in zip(distinct, firsts, strict=True):
            side = self.yes if labels.flat[place] else self.no
            side.setdefault(spelling.token(value), place // (labels.size // len(labels)))


@dataclasses.dataclass(frozen=True)
class Seen:
    """What training has seen of one task's labels.

    Attributes:
        positive: The label that meant "yes".
        no: Up to two values that meant "no". With two, the task is one against the rest.
        is_complete: Whether that comes from a whole `fit`, so that later training is held to it.
    """

    positive: Any
    has_yes: bool = False
    no: tuple[str, ...] = ()
    is_complete: bool = False

    def after(self, sightings: Sightings, rows: float, is_complete: bool) -> Seen:
        """What is known once these labels, up to that row, have been trained on too."""
        no = list(self.no)
        for value, row in list(sightings.no.items()):
            if len(no) < 2 and row < rows and spelling.match([value], no)[0] < 0:
                no.append(value)
        has_yes = self.has_yes or any(row < rows for row in list(sightings.yes.values()))
        return Seen(self.positive, has_yes, tuple(no), is_complete or self.is_complete)

    def require_known(self, task: Task, values: Iterable[Any]) -> None:
        """Where training saw two values, refuses any third among these, which would mean "no"."""
        if not self.has_yes or len(self.no) != 1:
            return
        values = list(values)
        if (unknown := np.flatnonzero(spelling.match(values, self.no) < 0)).size:
            task.refuse(
                f"has the label {values[unknown[0]]!r}, but was trained on {task.positive!r} and "
                f"{self.no[0]!r} only",
                "Replace it with the one that it means, or with a null for no label.",
            )

    def require_both_sides(self, task: Task, sightings: Sightings) -> None:
        if self.no and not self.has_yes:
            task.refuse(
                f"has positive={task.positive!r}, which is not among its training labels",
                f"They have values such as {list(self.no)}. Check its spelling.",
            )
        if not self.no and len(sightings.yes) > 1:
            task.refuse(
                f"has only the labels {list(sightings.yes)}, which all match "
                f"positive={task.positive!r}, since case is ignored",
                "If they mean different things, turn them into 0 and 1.",
            )


class SeenLabels:
    """What a model's training has seen, by task. It is saved with the weights."""

    def __init__(self) -> None:
        self.by_task: dict[str, Seen] = {}

    def of(self, task: Task) -> Seen:
        seen = self.by_task.get(task.name)
        return seen if seen and seen.positive == task.positive else Seen(task.positive)

    def get_state(self) -> dict[str, Any]:
        return {name: dataclasses.astuple(seen) for name, seen in self.by_task.items()}

    def set_state(self, state: dict[str, Any]) -> None:
        self.by_task = {name: Seen(*fields) for name, fields in state.items()}

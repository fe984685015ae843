"""Every task's measurement of one batch, with like tasks kept together for as long as possible."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from keras import ops

from mtl_keras import stacking
from mtl_keras.training.objective.measuring import Measurement
from mtl_keras.types import Tensor


class Lazy[T](Sequence[T]):
    """A sequence whose items are made whenever they are read.

    None is kept, since a tensor that is made inside a condition cannot be used outside it.
    """

    def __init__(self, count: int, make: Callable[[int], T]) -> None:
        self._indices, self._make = range(count), make

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        chosen = self._indices[index]
        return list(map(self._make, chosen)) if isinstance(chosen, range) else self._make(chosen)


class Measurements:
    """By the task's number.

    Args:
        groups: Tuples of the numbers of like tasks.
        parts: A measurement for each group. That of several tasks has a first axis of tasks.
    """

    def __init__(self, groups: Sequence[tuple[int, ...]], parts: Sequence[Measurement]) -> None:
        self.groups, self.parts = groups, parts
        self._places = {t: (g, i) for g, group in enumerate(groups) for i, t in enumerate(group)}

    def __getitem__(self, task: int) -> Measurement:
        group, place = self._places[task]
        if len(self.groups[group]) == 1:
            return self.parts[group]
        return Measurement(*(f if f is None else f[place] for f in self.parts[group]))

    @property
    def rows(self) -> Any:
        return ops.shape(self.parts[0].predictions)[1 if len(self.groups[0]) > 1 else 0]

    def stacked(self, tasks: tuple[int, ...], read: Callable[[Measurement], Tensor]) -> Tensor:
        """What `read` gives for each of several like tasks, on a first axis."""
        if tasks in self.groups:
            return read(self.parts[self.groups.index(tasks)])
        return stacking.stack([read(self[task]) for task in tasks])

    def vector(self, field: str) -> Tensor:
        """A field that is one number, for every task."""
        return in_order(self.groups, [getattr(part, field) for part in self.parts])


def in_order(groups: Sequence[tuple[int, ...]], numbers: Sequence[Tensor]) -> Tensor:
    """A vector by task, from a number for each lone task and a vector for each larger group."""
    vectors = [
        n if len(g) > 1 else ops.reshape(n, (1,)) for g, n in zip(groups, numbers, strict=True)
    ]
    joined = ops.concatenate(vectors) if len(vectors) > 1 else vectors[0]
    tasks = [task for group in groups for task in group]
    if tasks == sorted(tasks):
        return joined
    return ops.take(joined, np.argsort(tasks).astype("int32"))

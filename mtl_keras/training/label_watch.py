"""Keeps what a model has seen of its labels up to date, and holds validation labels to that."""

import math
from typing import Any

import keras

from mtl_keras.tasks import Task
from mtl_keras.training.compiled import Compilation
from mtl_keras.training.data.base import Source
from mtl_keras.training.data.seen_labels import Seen
from mtl_keras.training.data.sources import Arrays


class LabelWatch(keras.callbacks.Callback):
    """Judges arrays at once, and a stream when a pass over it ends.

    Args:
        whole_epochs: Whether one epoch shows every label there is.
    """

    def __init__(
        self, compilation: Compilation, train: Source, held_out: Source | None, whole_epochs: bool
    ) -> None:
        super().__init__()
        self._compilation, self._memory = compilation, compilation.structure.seen_labels
        self._labels, self._whole_epochs = train.reader.labels, whole_epochs
        self._validation = held_out.reader.labels.sightings if held_out is not None else {}
        # With `validation_split`, the reader has also seen the rows that are held out.
        self._rows = len(train) if isinstance(train, Arrays) else math.inf
        self._at_start = self._review(is_complete=True) if isinstance(train, Arrays) else {}

    def on_train_begin(self, logs: Any = None) -> None:
        self._memory.by_task |= self._at_start

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._memory.by_task |= self._review(self._whole_epochs)

    def on_train_end(self, logs: Any = None) -> None:
        self._memory.by_task |= self._review(is_complete=True)

    def _review(self, is_complete: bool) -> dict[str, Seen]:
        found = {}
        for task, sightings in self._labels.sightings.items():
            seen = self._memory.of(task).after(sightings, self._rows, is_complete)
            found[task.name] = seen
            if is_complete:
                if not self._is_idle(task):
                    seen.require_both_sides(task, sightings)
                held_out = self._validation[task].no if self._validation else ()
                weighted = self._labels.class_weights.taken_for_no.get(task, ())
                seen.require_known(task, [*held_out, *weighted])
        return found

    def _is_idle(self, task: Task) -> bool:
        compilation = self._compilation
        trained = [term.task for term in compilation.trained_terms]
        return task.name in compilation.names and task not in trained


def note_batch(compilation: Compilation, source: Source) -> None:
    """One batch may lack values that later ones have, so it binds no later training."""
    memory = compilation.structure.seen_labels
    for task, sightings in source.reader.labels.sightings.items():
        memory.by_task[task.name] = memory.of(task).after(sightings, math.inf, is_complete=False)

"""What `fit` and `evaluate` need of a source of batches."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import keras
import numpy as np

from mtl_keras.training.data.reader import Reader


class Source(Protocol):
    reader: Reader

    @property
    def for_keras(self) -> tuple[Any, Any, Any]:
        """The `x`, `y` and `sample_weight` to pass to Keras's own methods."""

    @property
    def num_batches(self) -> int | None:
        """How many `preview` yields, if that is known beforehand."""

    @property
    def can_preview_all(self) -> bool:
        """Whether `preview` ends, and holds nothing in memory."""

    def preview(self) -> Iterator[tuple[Any, ...]]:
        """Checked batches from the start, as NumPy arrays. They are still trained on."""


class Passes:
    """Batches to go through again and again, which can be looked at first without using any up."""

    def __init__(self, start: Callable[[], Iterable[Any]]) -> None:
        self._start = start
        self._seen: list[Any] = []
        self._rest: Iterator[Any] | None = None

    def peek(self) -> Iterator[Any]:
        """The next pass, which is kept as far as it is read."""
        if self._rest is None:
            self._rest = iter(self._start())
        yield from list(self._seen)
        for batch in self._rest:
            # A generator may fill the same arrays again for its next batch.
            self._seen.append(keras.tree.map_structure(_own_copy, batch))
            yield batch

    def __iter__(self) -> Iterator[Any]:
        seen, rest, self._seen, self._rest = self._seen, self._rest, [], None
        yield from self._start() if rest is None else itertools.chain(seen, rest)


def _own_copy(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

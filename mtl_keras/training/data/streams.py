"""Streams of batches that come from Python.

Batches are read and checked in this process, since a stream's workers cannot be sent the model.
"""

import abc
import itertools
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import keras
import numpy as np

from mtl_keras import keras_internals
from mtl_keras.training.data.base import Passes
from mtl_keras.training.data.reader import Reader


class Stream(abc.ABC):
    def __init__(self, x: Any, reader: Reader, shuffle: bool) -> None:
        self._x, self.reader, self._shuffle = x, reader, shuffle

    @staticmethod
    @abc.abstractmethod
    def takes(x: Any) -> bool: ...

    @abc.abstractmethod
    def _checked(self) -> Any:
        """The stream, with each batch put through the reader."""

    @property
    def for_keras(self) -> tuple[Any, Any, Any]:
        return self._checked(), None, None

    @property
    def num_batches(self) -> int | None:
        return None

    @property
    def can_preview_all(self) -> bool:
        return self.num_batches is not None

    def preview(self) -> Iterator[tuple[Any, ...]]:
        return map(self.reader.read, self._x)


class Generator(Stream):
    def __init__(self, x: Iterator[Any], reader: Reader, shuffle: bool) -> None:
        super().__init__(Passes(lambda: x), reader, shuffle)

    @staticmethod
    def takes(x: Any) -> bool:
        return isinstance(x, Iterator)

    def _checked(self) -> Iterator[Any]:
        return (self.reader.read(batch) for batch in self._x)

    def preview(self) -> Iterator[tuple[Any, ...]]:
        return map(self.reader.read, self._x.peek())


class PyDataset(Stream):
    @staticmethod
    def takes(x: Any) -> bool:
        return isinstance(x, keras.utils.PyDataset)

    def _checked(self) -> keras_internals.DataAdapter:
        return keras_internals.MappedPyDataset(self._x, self.reader.read, self._shuffle)

    @property
    def num_batches(self) -> int | None:
        return self._x.num_batches

    def preview(self) -> Iterator[tuple[Any, ...]]:
        indexes = itertools.count() if self.num_batches is None else range(self.num_batches)
        return (self.reader.read(self._x[index]) for index in indexes)


class TorchLoader(Stream):
    @staticmethod
    def takes(x: Any) -> bool:
        return _is_a(x, "torch", ["DataLoader"])

    def _checked(self) -> Any:
        import torch

        loader, read = self._x, self.reader.read

        def as_tensor(leaf: Any) -> Any:
            # On other backends, Keras expects a loader to yield nothing but tensors.
            return torch.as_tensor(leaf) if isinstance(leaf, np.ndarray) else leaf

        class Checked(torch.utils.data.DataLoader):
            def __iter__(self) -> Iterator[Any]:
                return (keras.tree.map_structure(as_tensor, read(batch)) for batch in loader)

            def __len__(self) -> int:
                return len(loader)

        return keras_internals.alias(loader, Checked)

    @property
    def num_batches(self) -> int | None:
        return len(self._x) if isinstance(self._x.dataset, Sized) else None


class Grain(Stream):
    @staticmethod
    def takes(x: Any) -> bool:
        return _is_a(x, "grain", ["MapDataset", "IterDataset", "DataLoader"])

    def _checked(self) -> Any:
        dataset = self._x if hasattr(self._x, "map") else _as_grain_dataset(self._x)
        return dataset.map(self.reader.read)

    @property
    def can_preview_all(self) -> bool:
        # An endless MapDataset has the greatest length that there is.
        return isinstance(self._x, Sized) and len(self._x) < 2**31


KINDS: tuple[type[Stream], ...] = (PyDataset, TorchLoader, Grain, Generator)


def _as_grain_dataset(loader: Iterable[Any]) -> Any:
    """Grain's `DataLoader` has no `map`."""
    import grain

    class Batches(grain.DatasetIterator):
        def __init__(self) -> None:
            super().__init__()
            self._batches: Any = iter(loader)

        def __next__(self) -> Any:
            return next(self._batches)

        def get_state(self) -> Any:
            return self._batches.get_state()

        def set_state(self, state: Any) -> None:
            self._batches.set_state(state)

    class Dataset(grain.IterDataset):
        def __iter__(self) -> Batches:
            return Batches()

    return Dataset()


def _is_a(x: Any, package: str, names: list[str]) -> bool:
    """`isinstance`, without importing the package."""
    return any(c.__name__ in names and c.__module__.startswith(package) for c in type(x).__mro__)

"""Cuts NumPy arrays into batches, and into super-batches of many for a compiled loop."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import keras
import numpy as np
from keras import ops

from mtl_keras import checks
from mtl_keras.keras_internals import DataAdapter
from mtl_keras.types import Tensor

_MOST_BYTES_A_CALL = 2**24


class SuperBatch(NamedTuple):
    """What one call trains on. Each of its batches must be `unpack`ed.

    Attributes:
        stacked: Whole batches along a first axis, or None. The axis is equally long in every
            call, so that one compiled loop serves them all.
        used: How many of those batches count; the others only keep the shape.
        rest: The epoch's short last batch, or None.
        is_light: Whether a step spends more on starting its operations than on their arithmetic.
        starts_slowly: Whether a loop in the graph, or optimizing it, takes more time than it saves.
    """

    stacked: Any
    used: Any
    rest: Any
    is_light: bool
    starts_slowly: bool


class Batches(DataAdapter):
    """The batches that Keras would make, without the 0.1 s that a tf.data pipeline takes to start.

    Args:
        steps: As for `fit`, it sets the batch size if none is given.
    """

    def __init__(self, arrays: Any, batch_size: int | None, steps: int | None) -> None:
        self._arrays, self._rows = arrays, len(keras.tree.flatten(arrays)[0])
        default = math.ceil(self._rows / steps) if steps else 32
        self.size = checks.whole_number("batch_size", batch_size or default)

    @staticmethod
    def can_hold(arrays: Any) -> bool:
        """Anything else is left to Keras, to read or to refuse."""
        leaves = keras.tree.flatten(arrays)
        return (
            all(type(a) in (np.ndarray, np.memmap) and a.dtype.kind in "biuf" for a in leaves)
            and all(array.ndim > 0 for array in leaves)
            and len({len(array) for array in leaves}) == 1
            and len(leaves[0]) > 0
        )

    @property
    def num_batches(self) -> int:
        return math.ceil(self._rows / self.size)

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, self._rows, self.size):
            yield self._take(slice(start, start + self.size))

    def get_tf_dataset(self) -> Self:
        return self

    def get_jax_iterator(self, super_batch: int | None = None) -> Iterator[Any]:
        return iter(self)

    def _take(self, rows: np.ndarray | slice) -> Any:
        def take(array: np.ndarray) -> np.ndarray:
            dtype = keras.config.floatx() if array.dtype.kind == "f" else array.dtype
            return np.asarray(array[rows], dtype)

        return keras.tree.map_structure(take, self._arrays)


class SuperBatches(Batches):
    """The same batches, perhaps of shuffled rows, `steps_a_call` at a time.

    Args:
        rows: The inputs, then labels and perhaps weights by task.

    Attributes:
        fills: Whether to fill up a short last batch with copies of its rows that have no labels.
    """

    def __init__(
        self, rows: tuple[Any, ...], batch_size: int | None, steps: int | None, shuffle: bool
    ) -> None:
        super().__init__((rows[0], *map(_pack, rows[1:])), batch_size, steps)
        self._shuffle = shuffle
        self.steps_a_call = 1
        self.fills = self.is_light = self.starts_slowly = False

    @property
    def most_steps(self) -> int:
        """As many batches as it costs little memory to hold."""
        entries = sum(array[0].size for array in keras.tree.flatten(self._arrays))
        return max(_MOST_BYTES_A_CALL // max(4 * entries * self.size, 1), 1)

    def __iter__(self) -> Iterator[SuperBatch]:
        order = np.random.permutation(self._rows) if self._shuffle else np.arange(self._rows)
        size, steps = self.size, self.steps_a_call
        for start in range(0, self._rows, steps * size):
            rows = order[start : start + steps * size]
            missing = -len(rows) % size if self.fills and self._rows > size else 0
            rows = np.pad(rows, (0, missing), "edge") if missing else rows
            used, stacked = len(rows) // size, None
            whole, rest = rows[: used * size], rows[used * size :]
            if used:
                stacked = self._take(np.pad(whole, (0, (steps - used) * size)).reshape(steps, size))
                for labels in stacked[1].values():
                    labels[used - 1, size - missing :] = np.nan
            last = self._take(rest) if len(rest) else None
            yield SuperBatch(stacked, np.int32(used), last, self.is_light, self.starts_slowly)


def _pack(by_task: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Makes one array of the tasks that have one number a row. Its key lists their names."""
    groups: dict[object, list[str]] = defaultdict(list)
    for name, array in by_task.items():
        groups[array.ndim if array[0].size == 1 else name].append(name)
    return {
        json.dumps(names): np.stack([by_task[name] for name in names], axis=1)
        if len(names) > 1
        else by_task[names[0]][:, None]
        for names in groups.values()
    }


def unpack(batch: tuple[Any, ...]) -> tuple[Any, ...]:
    """One batch of a super-batch, as `train_step` takes it."""

    def by_task(packed: Mapping[str, Tensor]) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for key, stacked in packed.items():
            names = json.loads(key)
            columns = ops.unstack(ops.convert_to_tensor(stacked), len(names), axis=1)
            found.update(zip(names, columns, strict=True))
        return found

    return batch[0], *map(by_task, batch[1:])

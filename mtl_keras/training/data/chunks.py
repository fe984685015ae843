"""Streams a table that is larger than memory, one chunk at a time."""

import random
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from mtl_keras.training.data.base import Passes
from mtl_keras.training.data.inputs import count_rows
from mtl_keras.training.data.reader import Reader


def is_chunked(x: Any) -> bool:
    return callable(x) or isinstance(x, Iterator)


class Chunks:
    """Encodes each chunk once in a pass, and cuts it into batches.

    Args:
        x: An iterator of chunks, or a function that makes one, which can serve many epochs.
        sample_weight: The name of a column, such names by task, or None.
    """

    num_batches = None

    def __init__(
        self, x: Any, sample_weight: Any, reader: Reader, batch_size: int, shuffle: bool
    ) -> None:
        self._sample_weight = sample_weight
        self._x, self.reader, self._batch_size, self._shuffle = x, reader, batch_size, shuffle
        self.can_preview_all = callable(x)
        self._rng = np.random.default_rng(
            random.getrandbits(32)
        )  # So `set_random_seed` governs it.
        self._passes = Passes(self._encoded)
        self._no_rows = _take(next(self._passes.peek()), np.arange(0))

    def preview(self) -> Iterator[tuple[Any, ...]]:
        return iter(self._passes) if self.can_preview_all else self._passes.peek()

    @property
    def for_keras(self) -> tuple[Any, Any, Any]:
        if not callable(self._x):
            return self._batches(), None, None
        import tensorflow as tf

        def spec(array: np.ndarray) -> tf.TensorSpec:
            return tf.TensorSpec((None, *array.shape[1:]), array.dtype)

        inputs, *rest = keras.tree.map_structure(spec, self._no_rows)
        for symbol in (value.symbol for value in self.reader.structure.graph.inputs):
            if None in symbol.shape[1:]:  # Another chunk's lists may be longer.
                kind = tf.RaggedTensorSpec if symbol.ragged else tf.TensorSpec
                inputs[symbol.name] = kind(symbol.shape, inputs[symbol.name].dtype)
        signature = (inputs, *rest)
        batches = tf.data.Dataset.from_generator(self._batches, output_signature=signature)
        return batches.prefetch(16), None, None

    def _encoded(self) -> Iterator[tuple[Any, ...]]:
        is_empty = True
        for chunk in filter(len, self._x() if callable(self._x) else self._x):
            is_empty = False
            x, y, own = keras.utils.unpack_x_y_sample_weight(chunk)
            yield self.reader.read((x, y, self._sample_weight if own is None else own))
        if is_empty:
            self.reader.error = ValueError(
                "`x` yields no rows. An iterator works only once, so pass a function that makes a "
                "new one each time it is called."
            )
            raise self.reader.error

    def _batches(self) -> Iterator[tuple[Any, ...]]:
        for chunk in self._passes:
            count = count_rows(chunk[1]) or 0
            order = self._rng.permutation(count) if self._shuffle else np.arange(count)
            for rows in np.split(order, range(self._batch_size, count, self._batch_size)):
                yield _take(chunk, rows)


def _take(chunk: Any, rows: np.ndarray) -> Any:
    def take(array: Any) -> Any:
        is_array = isinstance(array, np.ndarray)  # Strings and ragged lists come as tensors.
        return array[rows] if is_array else keras.ops.take(array, rows, axis=0)

    return keras.tree.map_structure(take, chunk)

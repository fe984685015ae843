"""A `tf.data` pipeline as a source. Its labels are checked on the host, on their way through."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from mtl_keras.training.data.base import Passes
from mtl_keras.training.data.inputs import count_rows
from mtl_keras.training.data.reader import Reader


def is_tf_data(x: Any) -> bool:
    return hasattr(type(x), "element_spec") and hasattr(type(x), "map")


class TFData:
    def __init__(self, dataset: Any, reader: Reader) -> None:
        import tensorflow as tf

        self._dataset, self.reader = dataset, reader
        self.can_preview_all = int(dataset.cardinality()) >= 0
        self.num_batches = int(dataset.cardinality()) if self.can_preview_all else None
        # A pipeline of unknown length may wrap an iterator that cannot start again.
        may_run_once = dataset.cardinality() == tf.data.UNKNOWN_CARDINALITY
        self._passes = Passes(lambda: dataset) if may_run_once else None
        self._first = next(self.preview(), None)
        if self._first is None:
            raise ValueError("`x` is an empty tf.data.Dataset. Pass one with at least one batch.")

    def preview(self) -> Iterator[tuple[Any, ...]]:
        for batch in self._passes.peek() if self._passes else self._dataset:
            x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
            yield x, *self.reader.read_labels(y, sample_weight, self.reader.padding(x))

    @property
    def for_keras(self) -> tuple[Any, Any, Any]:
        import tensorflow as tf

        dataset = _with_first_pass(self._passes, self._dataset) if self._passes else self._dataset
        checked = dataset.map(tf.autograph.experimental.do_not_convert(self._read))
        return checked.prefetch(2), None, None

    def _read(self, *batch: Any) -> tuple[Any, ...]:
        import tensorflow as tf

        assert self._first
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        given, like = (y, sample_weight, self.reader.padding(x)), self._first[1:]

        leaves, firsts = tf.nest.flatten(given), tf.nest.flatten(like)
        tensors = [leaf for leaf in leaves if leaf is not None]

        def on_host(*arrays: np.ndarray) -> list[np.ndarray]:
            remaining = iter(arrays)
            filled = [None if leaf is None else next(remaining) for leaf in leaves]
            return tf.nest.flatten(
                self.reader.read_labels(*tf.nest.pack_sequence_as(given, filled))
            )

        results = tf.nest.flatten(tf.numpy_function(on_host, tensors, [tf.float32] * len(firsts)))
        # A later batch's sequences may be longer, unless the pipeline says that they cannot be.
        is_fixed = all(tensor.shape[1:].is_fully_defined() for tensor in tensors)
        for result, first in zip(results, firsts, strict=True):
            sizes = first.shape[1:] if is_fixed else [None] * (first.ndim - 1)
            result.set_shape([count_rows(x), *sizes])  # Keras needs the rows to share a batch out.
        return x, *tf.nest.pack_sequence_as(like, results)


def _with_first_pass(passes: Passes, dataset: Any) -> Any:
    """The pipeline, except that its first pass is the one that has been looked at."""
    import tensorflow as tf

    is_first = iter([True])

    def choose(_: Any) -> Any:
        first = tf.numpy_function(lambda: next(is_first, False), [], tf.bool)
        count = tf.reshape(tf.cast(first, tf.int64), ())
        # A count of -1 takes every batch.
        return begun.take(-count).concatenate(dataset.take(count - 1))

    begun = tf.data.Dataset.from_generator(passes.__iter__, output_signature=dataset.element_spec)
    return tf.data.Dataset.range(1).flat_map(tf.autograph.experimental.do_not_convert(choose))

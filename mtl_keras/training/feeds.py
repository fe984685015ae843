"""Hands arrays and streams to Keras with their labels checked and packed."""

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np

from mtl_keras import checks
from mtl_keras.training.chunks import batches_of, is_chunked
from mtl_keras.training.labels import Packed
from mtl_keras.training.runs import Runs

Convert = Callable[[Any, Any, Any], tuple[Any, Packed]]
"""Maps a user's (x, y, sample_weight) to the model's inputs and a packed batch."""


def is_stream(x: Any) -> bool:
    return isinstance(x, keras.utils.PyDataset | Iterator) or _is_tf_data(x) or _is_loader(x)


def count_rows(x: Any) -> int | None:
    shapes = (leaf.shape for leaf in keras.tree.flatten(x) if getattr(leaf, "shape", ()))
    return next((shape[0] for shape in shapes), None)


class Feed:
    """One source of batches.

    Args:
        cutting: For a model that reads tables, the batch size and whether to shuffle chunks' rows.

    Attributes:
        x: The inputs, with `y` the packed labels; or a stream of both.
        runs: If set, Keras is given this in their place.
        error: What went wrong in a stream. Backends wrap such errors past recognition.
    """

    def __init__(
        self, x: Any, y: Any, sample_weight: Any, convert: Convert, cutting: tuple[int, bool] | None
    ) -> None:
        self.error: Exception | None = None
        self._convert = convert
        self.y: Any = None
        self.runs: Runs | None = None
        in_chunks = bool(cutting) and is_chunked(x)
        self.is_stream = in_chunks or is_stream(x)
        if not self.is_stream:
            self.x, self.y = convert(x, y, sample_weight)
            return
        if y is not None or sample_weight is not None:
            raise ValueError(
                f"`x` is a {type(x).__name__}, so `y` and `sample_weight` must not be passed. "
                "Let it yield (x, y) or (x, y, sample_weight)."
            )
        if cutting and in_chunks:
            self.x = batches_of(x, self._read, *cutting)
        elif isinstance(x, keras.utils.PyDataset):
            self.x = _Converted(x, self._read)
        elif _is_tf_data(x):
            self.x = self._map_tf_data(x)
        elif _is_loader(x):
            self.x = copy.copy(x)
            self.x.collate_fn = lambda rows: self._read(x.collate_fn(rows))
        else:
            self.x = (self._read(batch) for batch in x)

    @property
    def has_known_length(self) -> bool:
        if _is_tf_data(self.x):
            return int(self.x.cardinality()) >= 0
        return not isinstance(self.x, Iterator)

    @property
    def for_keras(self) -> tuple[Any, Any]:
        return (self.runs, None) if self.runs else (self.x, self.y)

    def hold_in_runs(self, batch_size: int | None, steps: int | None, shuffle: Any = False) -> None:
        arrays = (self.x, self.y)
        if not self.is_stream and shuffle != "batch" and Runs.can_hold(arrays):
            self.runs = Runs(arrays, batch_size, steps, shuffle)

    def set_steps_a_run(self, steps: int) -> None:
        if self.runs and steps > self.runs.most_steps:
            self.runs = None  # The user asks for more batches a call than should be held at once.
        elif self.runs:
            self.runs.steps_a_run = steps

    def split(self, share: Any) -> tuple["Feed", "Feed"]:
        """The first rows for training and the last `share` for validation, as in Keras."""
        rows = len(self.y["labels"])
        end = math.floor(rows * (1 - checks.number("validation_split", share, 0, 1)))
        if not 0 < end < rows:
            raise ValueError(
                f"`validation_split`={share} leaves no training or no validation rows out of "
                f"{rows}. Choose another share, or pass more rows."
            )

        def part(chosen: slice) -> Feed:
            feed = copy.copy(self)
            feed.x, feed.y = keras.tree.map_structure(
                lambda a: None if a is None else a[chosen], (self.x, self.y)
            )
            return feed

        return part(slice(end)), part(slice(end, None))

    def first_labels(self, enough: Callable[[Packed], bool], limit: int) -> list[Packed]:
        """Labels from the start, until `enough` says so. They are still trained on."""
        if not self.is_stream:
            return [self.y]
        batches: Iterable[Any] = self.x
        if isinstance(self.x, keras.utils.PyDataset):
            batches = (self.x[i] for i in range(self.x.num_batches or limit))
        elif _is_tf_data(self.x):
            batches = self.x.map(lambda _, y: (0, y)).as_numpy_iterator()
        seen = []
        for batch in itertools.islice(batches, limit):
            seen.append(batch)
            if enough(batch[1]):
                break
        if isinstance(self.x, Iterator):
            self.x = (batch for batch in itertools.chain(seen, self.x))
        return [batch[1] for batch in seen]

    def _read(self, batch: Any) -> tuple[Any, Packed]:
        try:
            return self._convert(*keras.utils.unpack_x_y_sample_weight(batch))
        except ValueError as error:
            self.error = error
            raise

    def _map_tf_data(self, dataset: Any) -> Any:
        import tensorflow as tf

        def pack(batch: Any) -> Packed:
            _, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
            return self._read((None, y, sample_weight))[1]

        first = next(iter(dataset), None)
        if first is None:
            raise ValueError("`x` is an empty tf.data.Dataset. Pass one with at least one batch.")
        layout = pack(first)

        def convert(*batch: Any) -> tuple[Any, Packed]:
            def on_host(*flat: np.ndarray) -> list[np.ndarray]:
                packed = pack((None, *tf.nest.pack_sequence_as(batch[1:], flat)))
                return [packed[key] for key in layout]

            dtypes = [tf.as_dtype(array.dtype) for array in layout.values()]
            tensors = tf.numpy_function(on_host, tf.nest.flatten(batch[1:]), dtypes)
            packed = dict(zip(layout, tf.nest.flatten(tensors), strict=True))
            rows = count_rows(batch[0])  # Keras needs it to share a batch among hosts.
            for key, tensor in packed.items():
                widths = layout[key].shape[1:]
                is_fixed = key in ("labels", "weights")
                tensor.set_shape([rows, *(widths if is_fixed else [None] * len(widths))])
            return batch[0], packed

        return dataset.map(tf.autograph.experimental.do_not_convert(convert)).prefetch(2)


class _Converted(keras.utils.PyDataset):
    def __init__(self, source: keras.utils.PyDataset, read: Callable[[Any], Any]) -> None:
        super().__init__(source.workers, source.use_multiprocessing, source.max_queue_size)
        self._source, self._read = source, read

    def __getitem__(self, index: int) -> Any:
        return self._read(self._source[index])

    @property
    def num_batches(self) -> int | None:
        return self._source.num_batches

    def on_epoch_begin(self) -> None:
        self._source.on_epoch_begin()

    def on_epoch_end(self) -> None:
        self._source.on_epoch_end()


def _is_tf_data(x: Any) -> bool:
    return hasattr(type(x), "element_spec") and hasattr(type(x), "map")


def _is_loader(x: Any) -> bool:
    return any(cls.__name__ == "DataLoader" for cls in type(x).__mro__)

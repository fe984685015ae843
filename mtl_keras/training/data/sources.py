"""Finds the kind of source that `x` is. Arrays are here; the streams have files of their own."""

import copy
import math
from collections.abc import Iterator, Mapping
from typing import Any, Self

import keras

from mtl_keras import checks
from mtl_keras.training.data import streams
from mtl_keras.training.data.base import Source
from mtl_keras.training.data.chunks import Chunks, is_chunked
from mtl_keras.training.data.inputs import count_rows
from mtl_keras.training.data.labels import ByTask
from mtl_keras.training.data.reader import Reader
from mtl_keras.training.data.tf_data import TFData, is_tf_data


class Arrays:
    """Rows that are all at hand: arrays, or a table."""

    can_preview_all = True
    num_batches = 1

    def __init__(self, x: Any, y: Any, sample_weight: Any, reader: Reader) -> None:
        self._given = reader.read_inputs((x, y, sample_weight))
        self.reader, self.rows = reader, reader.add_labels(*self._given)
        self._part = slice(None)

    @property
    def x(self) -> Any:
        return self.rows[0]

    @property
    def labels(self) -> ByTask:
        return self.rows[1]

    @property
    def for_keras(self) -> tuple[Any, Any, Any]:
        return keras.utils.unpack_x_y_sample_weight(self.rows)

    def preview(self) -> Iterator[tuple[Any, ...]]:
        yield self.rows

    def __len__(self) -> int:
        return count_rows(self.labels) or 0

    def split(self, validation_split: Any, reader: Reader | None) -> tuple[Self, Self]:
        """As in Keras, the last rows are for validation. `reader` may read their labels anew."""
        share = checks.number("validation_split", validation_split, 0, 1)
        end = math.floor(len(self) * (1 - share))
        if not 0 < end < len(self):
            raise ValueError(
                f"`validation_split`={share} leaves no training or no validation rows out of "
                f"{len(self)}. Choose another share, or pass more rows."
            )
        train, held_out = copy.copy(self), copy.copy(self)
        train.keep(slice(end))
        held_out.keep(slice(end, None), reader)
        return train, held_out

    def keep(self, part: slice, reader: Reader | None = None) -> None:
        """Cuts the rows that were given down to a part. `reader` may read their labels anew."""
        if reader:
            self.reader, self.rows = reader, reader.add_labels(*self._given)
        self._part = part
        self.rows = keras.tree.map_structure(lambda a: a if a is None else a[part], self.rows)

    def read_again(self) -> None:
        """For when the reader's class weights have changed."""
        if self._part == slice(None):
            self.rows = self.reader.add_labels(*self._given)
        else:
            self.keep(self._part, self.reader)


def source_of(
    x: Any,
    y: Any,
    sample_weight: Any,
    reader: Reader,
    batch_size: int | None = None,
    shuffle: bool = False,
) -> Source:
    """`batch_size` is for a table in chunks, and `shuffle` also for a `PyDataset`."""
    in_chunks = bool(reader.structure.table_readers) and is_chunked(x)
    if not (in_chunks or is_stream(x)):
        return Arrays(x, y, sample_weight, reader)
    weights = sample_weight.values() if isinstance(sample_weight, Mapping) else [sample_weight]
    names_columns = in_chunks and all(isinstance(own, str) for own in weights)
    if y is not None or not (sample_weight is None or names_columns):
        raise ValueError(
            f"`x` is a {type(x).__name__}, so `y` and `sample_weight` must not be passed. "
            "Let it yield (x, y) or (x, y, sample_weight)."
        )
    if in_chunks:
        return Chunks(x, sample_weight, reader, batch_size or 32, shuffle)
    if is_tf_data(x):
        return TFData(x, reader)
    return next(kind for kind in streams.KINDS if kind.takes(x))(x, reader, shuffle)


def is_stream(x: Any) -> bool:
    return is_tf_data(x) or any(kind.takes(x) for kind in streams.KINDS)


def refuse_stream(x: Any) -> None:
    if is_stream(x):
        raise ValueError(f"`x` must be arrays or a table, not a {type(x).__name__}. Pass a sample.")

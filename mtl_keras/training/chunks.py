"""Streams a table that is larger than memory, one DataFrame at a time."""

import itertools
import operator
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np


def is_chunked(x: Any) -> bool:
    return callable(x) or isinstance(x, Iterator)


def batches_of(x: Any, read: Callable[[Any], Any], batch_size: int, shuffle: bool) -> Any:
    """Encodes each chunk once and cuts it into batches.

    `x` is an iterator of chunks, or a function that makes one, which can serve many epochs.
    """
    rng = np.random.default_rng(random.getrandbits(32))  # So `set_random_seed` governs it.

    def cut(chunks: Iterable[Any]) -> Iterator[Any]:
        for chunk in filter(len, chunks):
            encoded = read(chunk)
            count = len(encoded[1]["labels"])
            order = rng.permutation(count) if shuffle else np.arange(count)
            for rows in np.split(order, range(batch_size, count, batch_size)):
                yield keras.tree.map_structure(operator.itemgetter(rows), encoded)

    batches = cut(x() if callable(x) else x)
    first = next(batches, None)
    if first is None:
        raise ValueError("`x` yields no rows. An iterator works only once; make a new one.")
    if not callable(x):
        return (batch for batch in itertools.chain([first], batches))
    import tensorflow as tf

    specs = keras.tree.map_structure(lambda a: tf.TensorSpec((None, *a.shape[1:]), a.dtype), first)
    return tf.data.Dataset.from_generator(lambda: cut(x()), output_signature=specs).prefetch(16)

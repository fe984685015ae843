"""Treats many like gradients in one operation, since tracing one for each takes seconds."""

import functools
from collections import defaultdict
from collections.abc import Sequence

import tensorflow as tf

from mtl_keras.sparse import is_sparse
from mtl_keras.training.backend import backend
from mtl_keras.training.objective.measurements import in_order
from mtl_keras.types import Tensor

# For fewer or larger ones, the copy that joins them would cost more than it saves.
_LEAST_ALIKE, _MOST_ENTRIES = 64, 2**14


def sums(gradients: Sequence[Tensor]) -> Tensor:
    """As `backend.sums`."""
    groups, lone = _group(gradients)
    if not groups:
        return backend.sums(gradients)
    rows = [tf.reshape(_join(gradients, group), (len(group), -1)) for group in groups]
    totals = [tf.reduce_sum(own, axis=1) for own in rows]
    if lone:
        groups.append(lone)
        totals.append(backend.sums([gradients[index] for index in lone]))
    return in_order(groups, totals)


def zeros_unless(when: Tensor, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    zero = functools.cache(lambda dtype: tf.zeros((), dtype))

    def select(gradient: Tensor) -> Tensor:
        if is_sparse(gradient):
            return tf.IndexedSlices(select(gradient.values), gradient.indices, gradient.dense_shape)
        return gradient if gradient is None else tf.where(when, gradient, zero(gradient.dtype))

    groups, lone = _group(gradients)
    found = {index: select(gradients[index]) for index in lone}
    for group in groups:
        found.update(zip(group, tf.split(select(_join(gradients, group)), len(group)), strict=True))
    return [found[index] for index in range(len(gradients))]


def _group(gradients: Sequence[Tensor | None]) -> tuple[list[tuple[int, ...]], tuple[int, ...]]:
    """The positions of each group that is worth joining, and those of all the others."""
    alike: dict[object, list[int]] = defaultdict(list)
    for index, gradient in enumerate(gradients):
        if isinstance(gradient, tf.Tensor) and gradient.dtype == tf.float32:
            entries = gradient.shape.rank and gradient.shape.num_elements()
            if entries and entries <= _MOST_ENTRIES:
                alike[tuple(gradient.shape)].append(index)
    groups = [tuple(group) for group in alike.values() if len(group) >= _LEAST_ALIKE]
    return groups, tuple(sorted(set(range(len(gradients))).difference(*groups)))


def _join(gradients: Sequence[Tensor], group: Sequence[int]) -> Tensor:
    return tf.concat([gradients[index] for index in group], axis=0)

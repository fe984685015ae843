"""Reductions for a step that runs once on each device, as under `tf.distribute`.

On other backends the step sees the whole batch, and these change nothing.
"""

from typing import Any

import keras
from keras import ops

from mtl_keras import draws
from mtl_keras.types import Tensor


def replicas() -> int:
    context = _context()
    return context.num_replicas_in_sync if context else 1


def is_distributed(model: keras.Model) -> bool:
    """Whether the model's step runs once on each of several devices."""
    strategy = getattr(model, "distribute_strategy", None)
    return strategy is not None and strategy.num_replicas_in_sync > 1


def all_sum(value: Tensor) -> Tensor:
    return value if replicas() == 1 else _context().all_reduce("SUM", value)


def all_concatenate(value: Tensor, axis: int) -> Tensor:
    if replicas() == 1:
        return value
    joined = _context().all_gather(value, axis)
    joined.set_shape([None if i == axis else size for i, size in enumerate(value.shape)])
    return joined


def uniform_by_row(rows: Any, columns: int, seed: keras.random.SeedGenerator) -> Tensor:
    """This device's part of the random numbers that one device would draw for the whole batch."""
    if replicas() == 1:
        return draws.uniform((rows, columns), seed)
    counts = all_concatenate(ops.reshape(rows, (1,)), axis=0)
    start = ops.sum(counts[: _context().replica_id_in_sync_group])
    return draws.uniform((ops.sum(counts), columns), seed)[start : start + rows]


def _context() -> Any:
    if keras.backend.backend() != "tensorflow":
        return None
    import tensorflow as tf

    return tf.distribute.get_replica_context()

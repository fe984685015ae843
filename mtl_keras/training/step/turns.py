"""Under a schedule, chooses the one task that trains on a batch."""

import dataclasses
from collections.abc import Sequence

import keras
from keras import ops

from mtl_keras.balancers import Batch
from mtl_keras.schedules import Schedule
from mtl_keras.types import Tensor


class Turns:
    """A task that misses a turn of one step for want of labels gets it on a later batch.

    Another task takes the batch meanwhile. Otherwise batches that label one task each could fall
    out of step with the turns, and never be trained on. A longer turn belongs to its task alone.

    Attributes:
        waiting: For each task, the number of steps for which it has been owed a turn.
    """

    def __init__(self, schedule: Schedule, names: Sequence[str]) -> None:
        self._schedule, self._names = schedule, names
        self.waiting = keras.Variable(
            "zeros", (len(names),), "float32", trainable=False, name="waiting"
        )

    def take(self, batch: Batch, step: keras.Variable) -> tuple[Batch, Tensor]:
        """The batch with only one task active, and the task that had the turn but no label."""
        count = len(self._names)
        tasks = ops.arange(count, dtype="int32")
        due, length = self._schedule.turn_at(step.value, self._names)
        is_due, waiting = ops.equal(tasks, due), ops.convert_to_tensor(self.waiting)
        waiting = waiting + ops.cast(is_due | (waiting > 0), "float32")
        # The longest wait comes first, and among tasks that are owed nothing, the next in order.
        claims = waiting - ops.cast(ops.mod(tasks - due, count), "float32") / count
        first = ops.cast(ops.argmax(ops.where(batch.active, claims, -1.0)), "int32")
        trains = batch.active & ops.where(length > 1, is_due, ops.equal(tasks, first))
        self.waiting.assign(ops.where(trains | (length > 1), 0.0, waiting))
        missed = is_due & ~batch.active & (batch.loss_weights > 0)
        return dataclasses.replace(batch, active=trains), missed

"""Marks the rows that belong to one task."""

import math
from collections.abc import Sequence
from typing import Any

from keras import ops

from mtl_keras import checks
from mtl_keras.layers.base import Layer
from mtl_keras.saving import register
from mtl_keras.types import Shape, Tensor


@register
class OwnRows(Layer):
    """Takes `[predictions, task_ids]`, and gives NaN in the rows of other tasks.

    `fit` and `evaluate` count only the task's own rows.
    """

    passes_first_input = True

    def __init__(self, task_id: int, **kwargs: Any) -> None:
        kwargs.setdefault("dtype", "float32")
        super().__init__(**kwargs)
        self.task_id = checks.whole_number("task_id", task_id, minimum=0)

    def own_rows(self, task_ids: Tensor) -> Tensor:
        return ops.equal(ops.ravel(task_ids), self.task_id)

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        predictions, task_ids = inputs
        own = ops.reshape(self.own_rows(task_ids), (-1,) + (1,) * (len(predictions.shape) - 1))
        return ops.where(own, predictions, math.nan)

    def compute_output_shape(self, input_shape: Sequence[Shape]) -> Shape:
        return input_shape[0]

"""AITM's attention between consecutive tasks."""

import math
from collections.abc import Sequence
from typing import Any

from keras import ops

from mtl_keras.layers.base import Layer
from mtl_keras.saving import register
from mtl_keras.types import Shape, Tensor


@register
class InformationTransfer(Layer):
    """Takes `[previous, own]`, and lets attention choose how much of each to keep.

    With p = relu(dense(previous)), it returns the sum over v in {p, own} of a_v V v, where a is
    the softmax of (Q v).(K v) / sqrt(width). Xi et al. 2021, "Modeling the Sequential Dependence
    among Audience Multi-step Conversions with Multi-task Learning".
    """

    def build(self, input_shape: Sequence[Shape]) -> None:
        previous, width = (shape[-1] for shape in input_shape)
        self.kernel = self.add_weight((previous, width), name="kernel")
        self.bias = self.add_weight((width,), "zeros", name="bias")
        self.query, self.key, self.value = (
            self.add_weight((width, width), name=name) for name in ("query", "key", "value")
        )

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        previous, own = inputs
        pair = ops.stack([ops.relu(ops.matmul(previous, self.kernel) + self.bias), own], axis=-2)
        scores = ops.sum(ops.matmul(pair, self.query) * ops.matmul(pair, self.key), axis=-1)
        attention = ops.softmax(scores / math.sqrt(own.shape[-1]))
        return ops.sum(attention[..., None] * ops.matmul(pair, self.value), axis=-2)

    def compute_output_shape(self, input_shape: Sequence[Shape]) -> Shape:
        return input_shape[1]

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Tensor | None:
        return previous_mask[1] if previous_mask else None

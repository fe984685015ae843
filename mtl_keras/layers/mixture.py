"""The weighted sum that a gate makes of experts."""

from collections.abc import Sequence
from typing import Any

from keras import ops

from mtl_keras.layers.base import Layer
from mtl_keras.saving import register
from mtl_keras.types import Shape, Tensor


@register
class Mixture(Layer):
    """Takes `[weights, experts]` and returns sum_e weights_e experts_e.

    The experts are stacked on the second-last axis. Weights shaped (rows, experts) apply at every
    position of a sequence or image.
    """

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        weights, experts = inputs
        while len(weights.shape) < len(experts.shape) - 1:
            weights = weights[:, None]
        return ops.sum(weights[..., None] * experts, axis=-2)

    def compute_output_shape(self, input_shape: Sequence[Shape]) -> Shape:
        return (*input_shape[1][:-2], input_shape[1][-1])

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Tensor | None:
        return previous_mask[0] if previous_mask else None

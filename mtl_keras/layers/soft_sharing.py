"""Soft sharing, as one layer."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from mtl_keras import checks
from mtl_keras.layers.base import Layer
from mtl_keras.saving import register
from mtl_keras.ties import PENALTIES, kernel_groups, tie_penalty
from mtl_keras.types import Shape, Tensor


@register
class SoftSharing(Layer):
    """Runs each of `layers` on its own input from a list, and penalises their differences.

    It is `mtl.Tie` for a plain `keras.Model`; see there for the penalties. "l21" shrinks
    features here, but only a `Tie` makes them exactly 0.
    """

    def __init__(
        self,
        layers: Sequence[keras.Layer],
        *,
        penalty: str = "l2",
        strength: float = 1e-3,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.layers = list(layers)
        self.penalty = checks.one_of("penalty", penalty, PENALTIES)
        self.strength = checks.number("strength", strength, minimum=0)

    def build(self, input_shape: Sequence[Shape]) -> None:
        for layer, shape in zip(self.layers, input_shape, strict=True):
            if not layer.built:
                layer.build(shape)

    def call(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        for group in kernel_groups(self.layers, self.penalty):
            kernels = [ops.cast(kernel, "float32") for kernel in group]
            self.add_loss(self.strength * tie_penalty(self.penalty, kernels))
        return [layer(x) for layer, x in zip(self.layers, inputs, strict=True)]

    def weights_by_output(self) -> list[list[keras.Variable]]:
        return [layer.weights for layer in self.layers]

    def inputs_by_output(self) -> list[list[int]]:
        return [[index] for index in range(len(self.layers))]

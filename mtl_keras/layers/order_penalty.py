"""A penalty for a later step of a funnel being likelier than an earlier one."""

from collections.abc import Sequence
from typing import Any

from keras import ops

from mtl_keras import checks
from mtl_keras.layers.base import Layer
from mtl_keras.saving import register
from mtl_keras.types import Shape, Tensor


@register
class OrderPenalty(Layer):
    """Takes `[later, earlier]`, returns `later`, and adds strength mean(max(later - earlier, 0)).

    The calibrator of AITM (Xi et al. 2021).
    """

    passes_first_input = True

    def __init__(self, *, strength: float = 0.6, **kwargs: Any) -> None:
        kwargs.setdefault("dtype", "float32")
        super().__init__(**kwargs)
        self.strength = checks.number("strength", strength, minimum=0)

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        later, earlier = inputs
        self.add_loss(self.strength * ops.mean(ops.relu(later - earlier)))
        return later

    def compute_output_shape(self, input_shape: Sequence[Shape]) -> Shape:
        return input_shape[0]

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Tensor | None:
        return previous_mask[0] if previous_mask else None

    def inputs_by_output(self) -> list[list[int]]:
        return [[0]]

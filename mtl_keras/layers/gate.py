"""The softmax gate of a mixture of experts."""

from collections.abc import Sequence
from typing import Any

from keras import ops

from mtl_keras import checks
from mtl_keras.layers.base import Layer
from mtl_keras.saving import register
from mtl_keras.types import Shape, Tensor


@register
class Gate(Layer):
    """softmax(W x), without a bias: one weight for each expert, summing to 1.

    Ma et al. 2018, "Modeling Task Relationships in Multi-task Learning with Multi-gate
    Mixture-of-Experts", equation 8.
    """

    def __init__(self, num_experts: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_experts = checks.whole_number(
            "num_experts", num_experts, maximum=checks.MOST_COPIES
        )
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        self.kernel = self.add_weight((input_shape[-1], self.num_experts), name="kernel")

    def call(self, inputs: Tensor) -> Tensor:
        logits = ops.matmul(inputs, self.kernel)
        return ops.softmax(logits) if self.num_experts > 1 else ops.ones_like(logits)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.num_experts)

    def gates(self, inputs: Sequence[Tensor], output: int, task: str) -> Tensor:
        """What `model.gates` reads."""
        return self(inputs[0])

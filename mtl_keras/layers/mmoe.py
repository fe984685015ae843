"""Multi-gate mixture of experts, as one layer."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from mtl_keras import checks
from mtl_keras.layers.base import Layer
from mtl_keras.layers.copies import DenseBlocks, blocks_of, make
from mtl_keras.layers.gate import Gate
from mtl_keras.layers.mixture import Mixture
from mtl_keras.saving import register
from mtl_keras.types import Shape, Tensor


@register
class MMoE(Layer):
    """Returns a list with one mixture of the shared experts for each task.

    Output k is sum_e softmax(W_k x)_e f_e(x). Ma et al. 2018, equations 6 to 8.

    Args:
        expert_units: The widths of each expert's dense layers.

    Example:
        >>> for_click, for_spend = mtl.layers.MMoE(2, expert_units=(16,))(keras.Input((8,)))
        >>> for_click.shape
        (None, 16)
    """

    def __init__(
        self,
        num_tasks: int,
        *,
        num_experts: int = 4,
        expert_units: int | Sequence[int] = (64, 32),
        activation: Any = "relu",
        kernel_initializer: Any = "glorot_uniform",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_tasks = checks.whole_number("num_tasks", num_tasks, maximum=checks.MOST_UNITS)
        self.num_experts = checks.whole_number(
            "num_experts", num_experts, maximum=checks.MOST_COPIES
        )
        widths = blocks_of("expert_units", expert_units) or [0]
        self.expert_units = tuple(checks.whole_number("expert_units", width) for width in widths)
        self.activation, self.kernel_initializer = activation, kernel_initializer
        self.supports_masking = True
        dense = DenseBlocks(activation)
        options = {"kernel_initializer": kernel_initializer, "dtype": self.dtype_policy}
        self.levels = [
            make(
                width, [f"expert_{e + 1}_{level + 1}" for e in range(num_experts)], dense, **options
            )
            for level, width in enumerate(self.expert_units)
        ]
        self.task_gates = [
            Gate(num_experts, name=f"gate_{k + 1}", dtype=self.dtype_policy)
            for k in range(num_tasks)
        ]
        self.mixture = Mixture(dtype=self.dtype_policy)

    def build(self, input_shape: Shape) -> None:
        widths = (input_shape[-1], *self.expert_units)
        for width, layers in zip(widths, self.levels, strict=False):
            for layer in layers:
                layer.build((*input_shape[:-1], width))
        for gate in self.task_gates:
            gate.build(input_shape)

    def call(self, inputs: Tensor) -> list[Tensor]:
        experts = [inputs] * self.num_experts
        for layers in self.levels:
            experts = [layer(expert) for layer, expert in zip(layers, experts, strict=True)]
        stacked = ops.stack(experts, axis=-2)
        return [self.mixture([gate(inputs), stacked]) for gate in self.task_gates]

    def compute_output_shape(self, input_shape: Shape) -> list[Shape]:
        return [(*input_shape[:-1], self.expert_units[-1])] * self.num_tasks

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None) -> list[Tensor | None]:
        return [previous_mask] * self.num_tasks

    def weights_by_output(self) -> list[list[keras.Variable]]:
        """Keeps a task's own gate from counting as shared."""
        experts = [weight for layers in self.levels for layer in layers for weight in layer.weights]
        return [experts + gate.weights for gate in self.task_gates]

    def gates(self, inputs: Sequence[Tensor], output: int, task: str) -> Tensor:
        """What `model.gates` reads."""
        return self.task_gates[output](inputs[0])

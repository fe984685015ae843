"""Learned connections between sub-networks."""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from mtl_keras import checks, draws
from mtl_keras.layers.base import Layer
from mtl_keras.saving import register
from mtl_keras.types import Shape, Tensor

# The stretched interval of the hard-concrete distribution.
_LOW, _HIGH = -0.1, 1.1


@register
class SNR(Layer):
    """Joins a list of sub-networks' outputs h_j into the input of one upper sub-network.

    "trans" gives sum_j z_j W_j h_j and "aver" sum_j z_j h_j. Each z_j in [0, 1] is a hard-concrete
    gate: random in training, and fixed, often at exactly 0, in serving. Ma et al. 2019, "SNR:
    Sub-Network Routing"; Louizos et al. 2018, "Learning Sparse Neural Networks through L0
    Regularization", equations 10 to 13.

    Args:
        units: The width of a "trans" output; that of the first input by default.
        l0: The penalty for each connection that is expected to be open.
        beta: The temperature of the gates.
    """

    def __init__(
        self,
        *,
        variant: str = "trans",
        units: int | None = None,
        l0: float = 1e-3,
        beta: float = 2 / 3,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.variant = checks.one_of("variant", variant, ["trans", "aver"])
        self.units = (
            None
            if units is None
            else checks.whole_number("units", units, maximum=checks.MOST_UNITS)
        )
        self.l0, self.beta = checks.number("l0", l0, minimum=0), checks.positive("beta", beta)
        self.seed, self.generator = seed, keras.random.SeedGenerator(seed)

    def build(self, input_shape: Sequence[Shape]) -> None:
        if not all(isinstance(shape, list | tuple) for shape in input_shape):
            raise ValueError(f"SNR takes a list of tensors. Received one shaped {input_shape}.")
        widths = [shape[-1] for shape in input_shape]
        self.units = self.units or widths[0]
        if self.variant == "aver" and set(widths) != {self.units}:
            raise ValueError(
                f"variant='aver' adds its inputs, so all need the width {self.units}. Received: "
                f"{widths}. Make them equal, or use variant='trans'."
            )
        start = keras.initializers.RandomNormal(stddev=0.01)
        self.logits = self.add_weight((len(widths),), start, autocast=False, name="logits")
        self.kernels = [
            self.add_weight((width, self.units), name=f"kernel_{j + 1}")
            for j, width in enumerate(widths if self.variant == "trans" else [])
        ]

    def call(self, inputs: Sequence[Tensor], training: bool | None = None) -> Tensor:
        self.add_loss(self.l0 * ops.sum(self.open_probabilities()))
        gates = ops.cast(self._sample() if training else self.serving_gates(), self.compute_dtype)
        if self.kernels:
            inputs = [ops.matmul(h, kernel) for h, kernel in zip(inputs, self.kernels, strict=True)]
        return sum(gates[j] * h for j, h in enumerate(inputs))

    def open_probabilities(self) -> Tensor:
        """The chance that each connection is above 0 in training."""
        return ops.sigmoid(self.logits - self.beta * math.log(-_LOW / _HIGH))

    def serving_gates(self) -> Tensor:
        return _stretch(self.logits.value)

    def keeping(self, kept: Sequence[int], shapes: Sequence[Shape]) -> SNR:
        """A new layer with only these connections, for inputs of these shapes."""
        layer = SNR.from_config(self.get_config())
        layer.build(list(shapes))
        kernels = [self.kernels[j].numpy() for j in kept] if self.kernels else []
        layer.set_weights([self.logits.numpy()[list(kept)], *kernels])
        return layer

    def compute_output_shape(self, input_shape: Sequence[Shape]) -> Shape:
        return (*input_shape[0][:-1], self.units or input_shape[0][-1])

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Tensor | None:
        return previous_mask[0] if previous_mask else None

    def _sample(self) -> Tensor:
        u = 1e-6 + (1 - 2e-6) * draws.uniform(self.logits.shape, self.generator)
        return _stretch((ops.log(u) - ops.log1p(-u) + self.logits) / self.beta)


def _stretch(logits: Tensor) -> Tensor:
    return ops.clip(ops.sigmoid(logits) * (_HIGH - _LOW) + _LOW, 0.0, 1.0)

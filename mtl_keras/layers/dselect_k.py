"""A differentiable gate that ends up choosing at most k experts."""

import math
from typing import Any

import keras
from keras import ops

from mtl_keras import checks
from mtl_keras.layers.gate import Gate
from mtl_keras.saving import register
from mtl_keras.types import Shape, Tensor


@register
class DSelectKGate(Gate):
    """Mixes k selectors, each of which spells one expert's number in smoothed binary digits.

    Hazimeh et al. 2021, "DSelect-k". The digits and the mix are dense functions of the input.
    Unless `num_experts` is a power of 2 some numbers name no expert, so the weights can sum to
    less than 1; a penalty in training, 1 / (mass on real experts) - 1, pushes that mass back.

    Args:
        k: The most experts that a row uses once the digits have saturated.
        gamma: The width of the smooth step.
        entropy: The strength of a penalty that drives the digits to 0 or 1.
    """

    def __init__(
        self,
        num_experts: int,
        *,
        k: int = 2,
        gamma: float = 1.0,
        entropy: float = 1e-6,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            checks.whole_number("num_experts", num_experts, minimum=2, maximum=checks.MOST_COPIES),
            **kwargs,
        )
        self.k = checks.whole_number("k", k)
        if k > num_experts:
            raise ValueError(f"`k` must be at most num_experts={num_experts}. Received: {k}.")
        self.gamma = checks.positive("gamma", gamma)
        self.entropy = checks.number("entropy", entropy, minimum=0)
        self.digits = math.ceil(math.log2(num_experts))

    def build(self, input_shape: Shape) -> None:
        def dense(name: str, units: int, limit: float) -> list[keras.Variable]:
            return [
                self.add_weight(
                    shape, keras.initializers.RandomUniform(-limit, limit), name=f"{name}_{part}"
                )
                for part, shape in (("kernel", (input_shape[-1], units)), ("bias", (units,)))
            ]

        self.code_kernel, self.code_bias = dense("code", self.k * self.digits, self.gamma / 100)
        self.mix_kernel, self.mix_bias = dense("mix", self.k, 0.05)

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        codes = ops.matmul(inputs, self.code_kernel) + self.code_bias
        t = ops.clip(ops.stack(ops.split(codes, self.k, axis=-1), axis=-2) / self.gamma, -0.5, 0.5)
        digits = 0.5 + 1.5 * t - 2 * t**3
        selectors = ops.ones_like(digits[..., :1])
        for digit in ops.split(digits, self.digits, axis=-1):
            selectors = ops.concatenate([selectors * (1 - digit), selectors * digit], axis=-1)
        real = selectors[..., : self.num_experts]
        if training:
            self.add_loss(self._penalty(ops.cast(selectors, "float32")))
        mix = (
            ops.softmax(ops.matmul(inputs, self.mix_kernel) + self.mix_bias) if self.k > 1 else None
        )
        return ops.sum(real if mix is None else real * mix[..., None], axis=-2)

    def _penalty(self, selectors: Tensor) -> Tensor:
        penalty = -self.entropy * ops.sum(selectors * ops.log(selectors + 1e-6), axis=-1)
        if self.num_experts < 2**self.digits:
            mass = ops.sum(selectors[..., : self.num_experts], axis=-1)
            penalty += 1 / ops.maximum(mass, 1e-6) - 1
        return ops.mean(ops.sum(penalty, axis=-1))

"""Penalties that pull the kernels of separate layers together."""

from collections.abc import Sequence
from typing import Any, Self

import keras
from keras import ops

from mtl_keras import checks
from mtl_keras.saving import constructor_arguments, register
from mtl_keras.types import Tensor

PENALTIES = ("l2", "mean", "l21", "trace_norm")


@register
class Tie:
    """Soft sharing between layers of one shape, for `MultiTaskModel(..., ties=[...])`.

    Each kernel W_i of the T layers adds, times `strength`:

    - "l2": the sum over pairs of |W_i - W_j|^2 (Duong et al. 2015).
    - "mean": sum |W_i - mean W|^2, which is "l2" over T (Evgeniou and Pontil 2004).
    - "l21": the sum over input features of the norm of that feature's weights in all layers
      (Obozinski et al. 2006). `fit` sets a feature that does not earn its cost to exactly 0.
    - "trace_norm": the sum of the singular values of the matrix with one flattened kernel in
      each row (Yang and Hospedales 2017). For matrices of unequal width, that of their columns.

    Args:
        layers: The layers or nested models, or their names. Biases are left free.
    """

    def __init__(self, layers: Sequence[Any], penalty: str = "l2", strength: float = 1e-3) -> None:
        self._layers = list(layers)
        self.penalty = checks.one_of("penalty", penalty, PENALTIES)
        self.strength = checks.number("strength", strength, minimum=0)

    @property
    def layers(self) -> list[str]:
        """Their names, which a model may change where they clash."""
        return [getattr(layer, "name", layer) for layer in self._layers]

    def kernels(self, model: keras.Model) -> list[list[keras.Variable]]:
        """Groups of corresponding kernels."""
        return kernel_groups([model.get_layer(name) for name in self.layers], self.penalty)

    def get_config(self) -> dict[str, Any]:
        return constructor_arguments(self)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config)


def kernel_groups(layers: Sequence[keras.Layer], penalty: str) -> list[list[keras.Variable]]:
    kernels = [[weight for weight in layer.weights if len(weight.shape) > 1] for layer in layers]
    compared = slice(-1) if penalty in ("l21", "trace_norm") else slice(None)
    if len({tuple(kernel.shape[compared] for kernel in own) for own in kernels}) > 1:
        shapes = {
            layer.name: [k.shape for k in own] for layer, own in zip(layers, kernels, strict=True)
        }
        raise ValueError(
            f"The penalty {penalty!r} compares kernels entry by entry, but their shapes differ: "
            f"{shapes}. Tie layers of one shape; 'l21' and 'trace_norm' admit unequal widths."
        )
    return [list(group) for group in zip(*kernels, strict=True)]


def tie_penalty(penalty: str, kernels: Sequence[Tensor]) -> Tensor:
    if penalty == "l21":
        return ops.sum(ops.sqrt(ops.sum(ops.square(by_feature(kernels)), axis=1) + 1e-12))
    if len({tuple(kernel.shape) for kernel in kernels}) > 1:
        return _trace_norm(by_feature(kernels))
    rows = ops.reshape(ops.stack(list(kernels)), (len(kernels), -1))
    if penalty == "trace_norm":
        return _trace_norm(rows)
    spread = ops.sum(ops.square(rows - ops.mean(rows, axis=0)))
    return spread * len(kernels) if penalty == "l2" else spread


def by_feature(kernels: Sequence[Tensor]) -> Tensor:
    """The kernels side by side, with one input feature in each row."""
    return ops.concatenate([ops.reshape(k, (-1, k.shape[-1])) for k in kernels], axis=1)


def _trace_norm(matrix: Tensor) -> Tensor:
    """Has the right value and gradient without differentiating a decomposition.

    With R = (MM')^-1/2 held constant, it is (trace(M'RM) + trace(R^-1)) / 2.
    """
    if matrix.shape[0] > matrix.shape[1]:
        matrix = ops.transpose(matrix)
    products = ops.matmul(matrix, ops.transpose(matrix))
    squares, vectors = ops.eigh(ops.stop_gradient(products))
    singular = ops.sqrt(ops.maximum(squares, 1e-7 * ops.max(squares) + 1e-16))
    inverse_root = ops.matmul(vectors / singular, ops.transpose(vectors))
    return (ops.sum(inverse_root * products) + ops.sum(singular)) / 2

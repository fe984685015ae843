"""Cross-stitch units."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from mtl_keras import checks, stacking
from mtl_keras.layers.base import Layer
from mtl_keras.saving import register
from mtl_keras.types import Shape, Tensor


@register
class CrossStitch(Layer):
    """Takes a list of T tensors of one shape, and returns x_i <- sum_j a_ij x_j for each.

    Misra et al. 2016, "Cross-stitch Networks for Multi-task Learning", equation 1.

    Args:
        own: Where a_ii starts. The rest of each row starts by sharing 1 - own equally.
        per_channel: Learn a matrix for each channel instead of one for all.
    """

    def __init__(self, *, own: float = 0.9, per_channel: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.own, self.per_channel = checks.number("own", own), per_channel

    def build(self, input_shape: Sequence[Shape]) -> None:
        shapes = list(input_shape)
        if not all(isinstance(s, list | tuple) and s[1:] == shapes[0][1:] for s in shapes):
            raise ValueError(
                f"CrossStitch takes a list of tensors of one shape. Received: {shapes}."
            )
        count, channels = len(shapes), shapes[0][-1] if self.per_channel else 1
        start = (
            np.where(np.eye(count), self.own, (1 - self.own) / (count - 1))
            if count > 1
            else np.eye(1)
        )
        self.rows = [
            self.add_weight(
                (count, channels), keras.initializers.Constant(row[:, None]), name=f"row_{i + 1}"
            )
            for i, row in enumerate(start)
        ]

    def call(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        matrix, stacked = ops.stack([row.value for row in self.rows]), stacking.stack(inputs)
        if self.per_channel:
            mixed = ops.einsum("ijc,j...c->i...c", matrix, stacked)
        else:
            mixed = ops.tensordot(matrix[..., 0], stacked, axes=1)
        return stacking.unstack(mixed, len(self.rows))

    def compute_output_shape(self, input_shape: Sequence[Shape]) -> list[Shape]:
        return list(input_shape)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return previous_mask

    def weights_by_output(self) -> list[list[keras.Variable]]:
        return [[row] for row in self.rows]

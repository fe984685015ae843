"""Reads and sets the padding mask that Keras attaches to a tensor.

Differentiating makes new tensors, which lose it. Only layers can reach it on every backend.

Keras's attention takes the mask off its inputs, so that their later readers get none. `predict`
runs in that way, and so training must too.
"""

import keras

from mtl_keras.types import Tensor


class _Carrier(keras.layers.Layer):
    def __init__(self, mask: Tensor | None = None) -> None:
        super().__init__(autocast=False, name="mask_carrier")
        self.built = True
        self.mask = mask

    def call(self, inputs: Tensor) -> Tensor:
        return inputs

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None) -> Tensor | None:
        return self.mask


class _Reader(_Carrier):
    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        self.mask = mask
        return inputs


def mask_of(tensor: Tensor) -> Tensor | None:
    reader = _Reader()
    reader(tensor)
    return reader.mask


def with_mask(tensor: Tensor, mask: Tensor | None) -> Tensor:
    return tensor if mask is None else _Carrier(mask)(tensor)

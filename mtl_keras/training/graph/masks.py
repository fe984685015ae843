"""Reads and sets the padding mask that Keras attaches to a tensor.

Differentiating makes new tensors, which lose it. Only layers can reach it on every backend.

Keras's attention takes the mask off its inputs, so that their later readers get none. `predict`
runs in that way, and so training must too.
"""

from collections import defaultdict
from itertools import combinations

import keras

from mtl_keras import keras_internals
from mtl_keras.training.graph.graph import Call, Graph, Value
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


def mask_rivals(graph: Graph) -> dict[Call, list[Call]]:
    """For each call, the earlier ones that must stay earlier, as one of the two may take a mask."""
    readers: dict[Value, list[Call]] = defaultdict(list)
    for call in graph.calls if graph.has_masks else ():
        for value in dict.fromkeys(call.inputs):
            if value.is_float and len(value.symbol.shape) > 2:
                readers[value].append(call)
    rivals: dict[Call, list[Call]] = defaultdict(list)
    for calls in readers.values():
        for earlier, later in combinations(calls, 2):
            parts = (p for c in (earlier, later) for p in keras_internals.parts(c.operation))
            if any(isinstance(part, keras.layers.MultiHeadAttention) for part in parts):
                rivals[later].append(earlier)
    return rivals

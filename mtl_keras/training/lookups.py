"""Keeps per-task gradients of a large embedding table down to the rows that a batch uses."""

import math
from collections.abc import Mapping, Sequence

import keras
from keras import ops

from mtl_keras.training.graph import Step, Value
from mtl_keras.training.masks import with_mask
from mtl_keras.training.sharing import Sharing
from mtl_keras.types import Tensor


class Lookup:
    """Stands `rows`, one for each id in the batch, in for a whole table.

    All uses of an id read the same one of its rows, so the gradient there is the table's own,
    and the other rows get 0.
    """

    def __init__(
        self, table: keras.Variable, steps: Sequence[Step], values: Mapping[Value, Tensor]
    ) -> None:
        self.table, self.steps = table, steps
        self._inputs = [ops.cast(values[step.inputs[0]], "int32") for step in steps]
        ids = ops.concatenate([ops.ravel(ids) for ids in self._inputs])
        self._ids = ops.clip(ids, 0, table.shape[0] - 1)
        positions = ops.arange(ops.shape(ids)[0], dtype="int32")
        self._position_of = ops.segment_max(positions, self._ids, table.shape[0])
        self.rows = ops.take(table.value, self._ids, axis=0)

    def outputs(self, rows: Tensor) -> dict[Value, Tensor]:
        found = {}
        for step, ids in zip(self.steps, self._inputs, strict=True):
            positions = ops.take(self._position_of, ops.clip(ids, 0, self.table.shape[0] - 1))
            vectors = ops.cast(ops.take(rows, positions, axis=0), step.operation.compute_dtype)
            found[step.outputs[0]] = with_mask(vectors, step.operation.compute_mask(ids))
        return found

    def table_gradient(self, gradient: Tensor) -> Tensor:
        rows = ops.reshape(gradient, (-1, self.table.shape[1]))
        return ops.segment_sum(rows, self._ids, self.table.shape[0])


def find_lookups(sharing: Sharing, values: Mapping[Value, Tensor]) -> list[Lookup]:
    """The shared tables that have more rows than the batch has ids."""
    by_layer: dict[keras.Layer, list[Step]] = {}
    for step in sharing.trunk:
        if type(step.operation) is keras.layers.Embedding:
            by_layer.setdefault(step.operation, []).append(step)
    lookups = []
    for layer, steps in by_layer.items():
        is_plain = len(layer.weights) == 1 and layer.trainable and not layer.activity_regularizer
        if not is_plain or any(step.inputs[0] not in values for step in steps):
            continue
        (table,) = layer.weights
        uses = sum(any(w is table for w in step.weights) for step in sharing.trunk)
        # An axis of unknown length, usually the batch's, counts as 256.
        ids = sum(math.prod(n or 256 for n in values[step.inputs[0]].shape) for step in steps)
        if uses == len(steps) and sharing.is_shared(table) and ids < layer.input_dim:
            lookups.append(Lookup(table, steps, values))
    return lookups

"""Keeps per-task gradients of a large embedding table down to the rows that a batch uses."""

import math
from collections.abc import Mapping, Sequence

import keras
from keras import ops

from mtl_keras.training.graph.graph import Call, Value
from mtl_keras.training.graph.masks import with_mask
from mtl_keras.training.graph.sharing import Sharing
from mtl_keras.training.step.engine import Trunk
from mtl_keras.types import Tensor


class SparseTrunk(Trunk):
    """Is differentiated by a large table's rows in the batch, and not by the whole table."""

    def __init__(self, sharing: Sharing, values: Mapping[Value, Tensor]) -> None:
        super().__init__(sharing)
        self._lookups = {id(lookup.table): lookup for lookup in _find_lookups(sharing, values)}
        replaced = {call for lookup in self._lookups.values() for call in lookup.calls}
        self.calls = [call for call in self.calls if call not in replaced]
        self.sources = [
            self._lookups[id(w)].rows if id(w) in self._lookups else w for w in self.weights
        ]

    def start(self, sources: Sequence[Tensor]) -> dict[Value, Tensor]:
        values: dict[Value, Tensor] = {}
        for weight, source in zip(self.weights, sources, strict=True):
            if lookup := self._lookups.get(id(weight)):
                values |= lookup.outputs(source)
        return values

    def gradient(self, weight: keras.Variable, by_source: Tensor) -> Tensor:
        lookup = self._lookups.get(id(weight))
        return lookup.table_gradient(by_source) if lookup else super().gradient(weight, by_source)


class _Lookup:
    """Stands `rows`, one for each id in the batch, in for a whole table.

    All uses of an id read the same one of its rows, so the gradient there is the table's own,
    and the other rows get 0.
    """

    def __init__(
        self, table: keras.Variable, calls: Sequence[Call], values: Mapping[Value, Tensor]
    ) -> None:
        self.table, self.calls = table, calls
        self._inputs = [ops.cast(values[call.inputs[0]], "int32") for call in calls]
        ids = ops.concatenate([ops.ravel(ids) for ids in self._inputs])
        self._ids = ops.clip(ids, 0, table.shape[0] - 1)
        positions = ops.arange(ops.shape(ids)[0], dtype="int32")
        self._position_of = ops.segment_max(positions, self._ids, table.shape[0])
        self.rows = ops.take(table.value, self._ids, axis=0)

    def outputs(self, rows: Tensor) -> dict[Value, Tensor]:
        found = {}
        for call, ids in zip(self.calls, self._inputs, strict=True):
            positions = ops.take(self._position_of, ops.clip(ids, 0, self.table.shape[0] - 1))
            vectors = ops.cast(ops.take(rows, positions, axis=0), call.operation.compute_dtype)
            found[call.outputs[0]] = with_mask(vectors, call.operation.compute_mask(ids))
        return found

    def table_gradient(self, gradient: Tensor) -> Tensor:
        rows = ops.reshape(gradient, (-1, self.table.shape[1]))
        return ops.segment_sum(rows, self._ids, self.table.shape[0])


def _find_lookups(sharing: Sharing, values: Mapping[Value, Tensor]) -> list[_Lookup]:
    """The shared tables that have more rows than the batch has ids."""
    by_layer: dict[keras.Layer, list[Call]] = {}
    for call in sharing.trunk:
        if type(call.operation) is keras.layers.Embedding:
            by_layer.setdefault(call.operation, []).append(call)
    if not by_layer:  # An eager step comes here for every batch.
        return []
    lookups, uses = [], sharing.graph.weight_uses()
    for layer, calls in by_layer.items():
        is_plain = len(layer.weights) == 1 and layer.trainable and not layer.activity_regularizer
        if not is_plain or any(call.inputs[0] not in values for call in calls):
            continue
        (table,) = layer.weights
        # An axis of unknown length, usually the batch's, counts as 256.
        ids = sum(math.prod(n or 256 for n in values[call.inputs[0]].shape) for call in calls)
        if uses[id(table)] == len(calls) and sharing.is_shared(table) and ids < layer.input_dim:
            lookups.append(_Lookup(table, calls, values))
    return lookups

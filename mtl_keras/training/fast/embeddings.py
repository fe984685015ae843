"""Keeps per-task gradients of a large embedding table down to the rows that a batch uses."""

from collections.abc import Sequence

import keras
from keras import ops

from mtl_keras.training.fast.rows import entries
from mtl_keras.training.graph.executor import Values
from mtl_keras.training.graph.graph import Call, Value
from mtl_keras.training.graph.masks import with_mask
from mtl_keras.training.graph.sharing import Sharing
from mtl_keras.training.step.stage import Stage
from mtl_keras.types import Tensor


class SparseStage(Stage):
    """Is differentiated by a large table's rows in the batch, and not by the whole table.

    Args:
        tables: For each such table, the calls that read it.
    """

    def __init__(
        self, calls: Sequence[Call], tables: Sequence[Sequence[Call]], values: Values
    ) -> None:
        super().__init__(calls)
        self.lookups = {id(own[0].weights[0]): _Lookup(own, values) for own in tables}
        self.sources = [
            self.lookups[id(w)].rows if id(w) in self.lookups else w for w in self.weights
        ]

    def start(self, sources: Sequence[Tensor]) -> tuple[Sequence[Call], Values]:
        values: Values = {}
        for weight, source in zip(self.weights, sources, strict=True):
            if lookup := self.lookups.get(id(weight)):
                values |= lookup.outputs(source)
        return [call for call in self.calls if values.keys().isdisjoint(call.outputs)], values

    def gradient(self, weight: keras.Variable, by_source: Tensor) -> Tensor:
        lookup = self.lookups.get(id(weight))
        return ops.segment_sum(by_source, lookup.ids, weight.shape[0]) if lookup else by_source


class _Lookup:
    """Stands `rows`, one for each id in the batch, in for a whole table.

    All uses of an id read the same one of its rows, so the gradient there is the table's own,
    and the other rows get 0.
    """

    def __init__(self, calls: Sequence[Call], values: Values) -> None:
        (table,) = calls[0].weights
        self.table, self.calls = table, calls
        self._inputs = [ops.cast(values[call.inputs[0]], "int32") for call in calls]
        ids = ops.concatenate([ops.ravel(ids) for ids in self._inputs])
        self.ids = ops.clip(ids, 0, table.shape[0] - 1)
        positions = ops.arange(ops.shape(ids)[0], dtype="int32")
        self._position_of = ops.segment_max(positions, self.ids, table.shape[0])
        self.rows = ops.take(table.value, self.ids, axis=0)

    def outputs(self, rows: Tensor) -> dict[Value, Tensor]:
        found = {}
        for call, ids in zip(self.calls, self._inputs, strict=True):
            positions = ops.take(self._position_of, ops.clip(ids, 0, self.table.shape[0] - 1))
            vectors = ops.cast(ops.take(rows, positions, axis=0), call.operation.compute_dtype)
            mask = call.operation.compute_mask(ids)
            found[call.outputs[0]] = with_mask(vectors, mask)
            found |= dict.fromkeys(call.masks.values(), mask)
        return found


def large_tables(sharing: Sharing, among: Sequence[Call], values: Values) -> list[list[Call]]:
    """For each table that has more rows than the batch has ids, the calls that read it."""
    by_layer: dict[keras.Layer, list[Call]] = {}
    for call in among:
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
        ids = sum(entries(values[call.inputs[0]]) for call in calls)
        if uses[id(table)] == len(calls) and ids < layer.input_dim:
            lookups.append(calls)
    return lookups

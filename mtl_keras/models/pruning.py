"""Removes what an SNR model has switched off."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from mtl_keras import layers
from mtl_keras.layers.copies import copy_of
from mtl_keras.models.replay import call_like, replay
from mtl_keras.training.graph.graph import Call, Graph, Value
from mtl_keras.training.model import MultiTaskModel
from mtl_keras.types import Tensor


def prune(model: MultiTaskModel) -> MultiTaskModel:
    """A smaller, uncompiled copy with the same predictions.

    It drops each `SNR` connection whose serving gate is 0, and the layers that only those used.
    """
    structure = getattr(model, "structure", None)
    if structure is None or not any(isinstance(layer, layers.SNR) for layer in model.layers):
        raise ValueError(
            f"`model` {model.name!r} has no connections to prune. Build it with mtl.models.snr, "
            "or as a MultiTaskModel with mtl.layers.SNR."
        )
    graph = structure.outer_graph
    outputs = {name: graph.value_of(symbol) for name, symbol in structure.outputs.items()}
    kept = _kept_inputs(graph, list(outputs.values()))
    copies: dict[Any, keras.Layer] = {}

    def rebuild(call: Call, symbols: Mapping[Value, Tensor]) -> Any:
        operation, inputs = call.operation, [symbols[call.inputs[j]] for j in kept[call]]
        if isinstance(operation, layers.SNR):
            return operation.keeping(kept[call], [x.shape for x in inputs])(inputs)
        if call.weights and operation not in copies:
            copies[operation] = copy_of(operation, operation.name)
        return call_like(call, copies.get(operation, operation), inputs)

    calls = [call for call in graph.calls if call in kept]
    symbols = replay(calls, {value: value.symbol for value in graph.inputs}, rebuild)
    marked = map(graph.value_of, structure.representation)
    pruned = MultiTaskModel(
        model.input,
        {name: symbols[value] for name, value in outputs.items()},
        structure.tasks,
        representation=[symbols[value] for value in marked if value in symbols],
        other_tasks=structure.other_tasks,
        name=model.name,
    )
    pruned.structure.scales.update({n: s for n, s in structure.scales.items() if not s.in_head})
    return pruned


def _kept_inputs(graph: Graph, outputs: Sequence[Value]) -> dict[Call, list[int]]:
    """The calls that the outputs still need, each with the positions of the inputs it keeps."""
    kept: dict[Call, list[int]] = {}
    needed = set(outputs)

    def keep(call: Call, positions: Iterable[int]) -> None:
        kept[call] = list(positions)
        needed.update(call.inputs[j] for j in kept[call])

    def follow_open_connections() -> None:
        for call in reversed(graph.calls):
            if call in kept or not needed.intersection(call.outputs):
                continue
            is_open = np.ones(len(call.inputs))
            if isinstance(call.operation, layers.SNR):
                is_open = ops.convert_to_numpy(call.operation.serving_gates())
            keep(call, np.flatnonzero(is_open).tolist())

    follow_open_connections()
    while closed := [call for call in kept if not kept[call]]:
        # With all connections off, one stays to give the zeros their shape; a free one if any.
        keep(closed[0], [int(np.argmax([value in needed for value in closed[0].inputs]))])
        follow_open_connections()
    return kept

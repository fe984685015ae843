"""The baseline that shares nothing."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras

from mtl_keras.layers.copies import DenseBlocks, TaskUnits, copy_of
from mtl_keras.models.blocks import (
    TOWER,
    assemble,
    by_task,
    check,
    heads,
    inputs_of,
    names_for,
    run_stack,
    stacks,
    towers,
)
from mtl_keras.models.replay import call_like, replay
from mtl_keras.naming import layer_name
from mtl_keras.tasks import Task
from mtl_keras.training.graph.graph import Call, Graph, Value
from mtl_keras.training.model import MultiTaskModel
from mtl_keras.types import Tensor

_BOTTOM = (128, 64)


def single_task(
    x: Tensor,
    tasks: Sequence[Task],
    *,
    bottom_units: TaskUnits = _BOTTOM,
    tower_units: TaskUnits = TOWER,
    activation: Any = "relu",
    dropout: float = 0.0,
    normalization: str | None = None,
) -> MultiTaskModel:
    """An independent network for each task, each shaped like `shared_bottom`.

    With several tasks, each gets its own copy of any trainable layers before `x`, such as
    embeddings; otherwise the baseline would share them. Arguments are as for `shared_bottom`, and
    `bottom_units` may be a dict by task too.
    """
    check(x, tasks)
    dense = DenseBlocks(activation, dropout, normalization)
    own = [_own_copy(x, task) for task in tasks] if len(tasks) > 1 else [x]
    bottoms = by_task("bottom_units", bottom_units, tasks, _BOTTOM)
    own = list(map(run_stack, stacks(bottoms, names_for(tasks, "bottom"), dense), own, strict=True))
    return assemble(x, heads(towers(own, tasks, tower_units, dense), tasks), tasks, "single_task")


def _own_copy(x: Tensor, task: Task) -> Tensor:
    graph = Graph(keras.Model(inputs_of(x), x), inline=False)
    copies: dict[Any, keras.Layer] = {}

    def rebuild(call: Call, symbols: Mapping[Value, Tensor]) -> Any:
        operation, inputs = call.operation, [symbols[value] for value in call.inputs]
        if any(weight.trainable for weight in call.weights):
            if operation not in copies:
                copies[operation] = copy_of(operation, layer_name(task.name, operation.name))
            return call_like(call, copies[operation], inputs)
        if all(symbols[value] is value.symbol for value in call.inputs):
            return [value.symbol for value in call.outputs]
        return call_like(call, operation, inputs)

    return replay(graph.calls, {v: v.symbol for v in graph.inputs}, rebuild)[graph.value_of(x)]

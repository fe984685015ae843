"""Reads what a model makes of data: its representation, gates, routes and labels."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from mtl_keras.tasks import Task
from mtl_keras.training.feeds import is_stream
from mtl_keras.training.graph import Value, ancestors
from mtl_keras.training.labels import LabelReader, labels_of
from mtl_keras.training.masks import MaskOf
from mtl_keras.training.sharing import Sharing
from mtl_keras.training.structure import Structure
from mtl_keras.types import Tensor


def representation(structure: Structure) -> list[Tensor]:
    if structure.representation:
        return structure.representation
    graph = structure.outer_graph
    reads = [[graph.value_of(structure.outputs[task.name])] for task in structure.tasks]
    shared = set(Sharing(graph, reads).shared_steps)
    entering = (value for step in graph.steps if step not in shared for value in step.inputs)
    found = [value.symbol for value in dict.fromkeys(entering) if value.step in shared]
    if not found:
        raise ValueError(
            "This model's tasks share no features. To look at others, pass them to "
            "MultiTaskModel as `representation=`."
        )
    return found


def by_task(model: Any, kind: str, x: Any, batch_size: int) -> dict[str, np.ndarray]:
    """Asks the last layer with the method `kind` on each task's path what it chose.

    That method takes the layer's symbolic inputs, the output's index and the task's name.
    """
    structure = model._structure
    graph = structure.outer_graph
    order = {step: position for position, step in enumerate(graph.steps)}
    chosen: dict[str, Value] = {}
    for task in structure.tasks:
        path = ancestors([graph.value_of(structure.outputs[task.name])])
        if found := [value for value in path if value.step and hasattr(value.step.operation, kind)]:
            chosen[task.name] = max(found, key=lambda value: order[value.step])
    if not chosen:
        builders = {"gates": "moe, mmoe or ple", "routes": "routing"}[kind]
        raise ValueError(f"This model has no {kind}. Build it with mtl.models.{builders}.")
    symbols = [
        getattr(value.step.operation, kind)(
            [v.symbol for v in value.step.inputs], value.index, name
        )
        for name, value in chosen.items()
        if value.step
    ]
    return dict(zip(chosen, compute(model, symbols, x, batch_size), strict=True))


def labels(model: Any, x: Any, y: Any) -> dict[Task, np.ndarray]:
    if is_stream(x):
        raise ValueError(
            f"`x` must be arrays or a DataFrame, not a {type(x).__name__}. Pass a sample."
        )
    structure = model._structure
    tasks = model._plan.objective.tasks if model._plan else structure.tasks
    shapes = [structure.outputs[task.name].shape for task in tasks]
    x, packed = model._read(
        LabelReader(tasks, shapes, structure.tasks, structure.other_tasks), x, y, None
    )
    found = {}
    for index, (task, shape) in enumerate(zip(tasks, shapes, strict=True)):
        values = labels_of(packed, index).astype("float32")
        if task.kind == "multiclass" and values.ndim == len(shape):
            values = np.where(np.isnan(values).any(axis=-1), np.nan, values.argmax(axis=-1))
        found[task] = values
    for task, counted in _counted(model, tasks, x).items():
        found[task][~counted] = np.nan
    return found


def _counted(model: Any, tasks: Sequence[Task], x: Any) -> dict[Task, np.ndarray]:
    """For tasks that skip padding or other tasks' rows, the entries that count."""
    symbols = {}
    for task in tasks:
        output = model._structure.outputs[task.name]
        step = model._structure.outer_graph.value_of(output).step
        if step and hasattr(step.operation, "own_rows"):
            symbols[task] = step.operation.own_rows(step.inputs[1].symbol)
        elif getattr(output, "_keras_mask", None) is not None:
            symbols[task] = MaskOf()(output)
    return (
        dict(zip(symbols, compute(model, list(symbols.values()), x, 1024), strict=True))
        if symbols
        else {}
    )


def compute(model: Any, symbols: Sequence[Tensor], x: Any, batch_size: int) -> list[np.ndarray]:
    # The outputs keep every input connected, so that `x` is what `predict` takes.
    probe = keras.Model(model.input, {"wanted": list(symbols), "outputs": model.outputs})
    return probe.predict(model._structure.read_inputs(x)[0], batch_size, verbose=0)["wanted"]


def inputs_behind(model: keras.Model, outputs: Sequence[Tensor]) -> Any:
    """The model's inputs, in their structure, without those that `outputs` do not need."""
    needed = {id(source) for output in outputs for source in keras.utils.get_source_inputs(output)}
    if all(id(symbol) in needed for symbol in model.inputs):
        return model.input
    if isinstance(model.input, dict):
        return {name: symbol for name, symbol in model.input.items() if id(symbol) in needed}
    return [symbol for symbol in model.inputs if id(symbol) in needed]

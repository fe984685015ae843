"""Reads what a model makes of data: its representation, gates, routes, labels and scores."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import pandas as pd
from keras import ops

from mtl_keras.tasks import Task, Undeclared
from mtl_keras.training import counting, hooks
from mtl_keras.training.data.labels import LabelReader
from mtl_keras.training.data.reader import Reader
from mtl_keras.training.data.sources import Arrays, refuse_stream
from mtl_keras.training.graph.graph import ancestors
from mtl_keras.training.graph.sharing import Sharing
from mtl_keras.training.objective.measuring import probabilities
from mtl_keras.training.structure import Structure
from mtl_keras.training.trainer import Trainer
from mtl_keras.types import Tensor


def representation(structure: Structure) -> list[Tensor]:
    if structure.representation:
        return structure.representation
    graph = structure.outer_graph
    reads = [[graph.value_of(structure.outputs[task.name])] for task in structure.tasks]
    shared = set(Sharing(graph, reads).shared_calls)
    entering = (value for call in graph.calls if call not in shared for value in call.inputs)
    found = [value.symbol for value in dict.fromkeys(entering) if value.call in shared]
    if not found:
        raise ValueError(
            "This model's tasks share no features. To look at others, pass them to "
            "MultiTaskModel as `representation=`."
        )
    return found


def columns(structure: Structure) -> pd.DataFrame:
    rows = [row for reader in structure.table_readers for row in reader.list_columns()]
    names = pd.Index([row["name"] for row in rows], name="column", tupleize_cols=False)
    table = pd.DataFrame(rows, names, ["kind", "values", "nulls", "rare", "reason"])
    return table.astype({"values": "Int64", "nulls": float, "rare": float})


def gates(model: Trainer, x: Any, batch_size: int) -> dict[str, np.ndarray]:
    missing = "This model has no gates. Build it with mtl.models.moe, mmoe or ple."
    return _ask(model, hooks.HasGates, lambda layer: layer.gates, missing, x, batch_size)


def routes(model: Trainer, x: Any, batch_size: int) -> dict[str, np.ndarray]:
    missing = "This model has no routes. Build it with mtl.models.routing."
    return _ask(model, hooks.HasRoutes, lambda layer: layer.routes, missing, x, batch_size)


def _ask(
    model: Trainer,
    hook: type,
    method_of: Callable[[Any], Callable[..., Tensor]],
    missing: str,
    x: Any,
    batch_size: int,
) -> dict[str, np.ndarray]:
    """Asks the last layer with this hook on each task's path what it chose."""
    graph, symbols = model.structure.outer_graph, {}
    calls = [call for call in graph.calls if hooks.find(call.operation, hook)]
    for task in model.structure.tasks:
        path = ancestors([graph.value_of(model.structure.outputs[task.name])])
        if found := [(call, value) for call in calls for value in call.outputs if value in path]:
            call, value = found[-1]
            inputs = [source.symbol for source in call.inputs]
            symbols[task.name] = method_of(call.operation)(inputs, value.index, task.name)
    if not symbols:
        raise ValueError(missing)
    return dict(zip(symbols, compute(model, list(symbols.values()), x, batch_size), strict=True))


def labels(model: Trainer, x: Any, y: Any) -> dict[Task, np.ndarray]:
    refuse_stream(x)
    structure = model.structure
    tasks = model.compilation.objective.tasks if model.compilation else structure.tasks
    shapes = [structure.outputs[task.name].shape for task in tasks]
    label_reader = LabelReader(
        tasks, shapes, structure.tasks, structure.other_tasks, structure.seen_labels
    )
    rows = Arrays(x, y, None, Reader(structure, label_reader))
    outputs = {task.name: structure.output(task.name) for task in tasks}
    counted, found = counting.only_counted(model, outputs, rows.x, rows.labels), {}
    for task, shape in zip(tasks, shapes, strict=True):
        values = counted[task.name]
        if task.has_class_ids and values.ndim == len(shape):
            values = np.where(np.isnan(values).any(axis=-1), np.nan, values.argmax(axis=-1))
        elif not isinstance(task, Undeclared) and values.shape[1:] == (1,):
            values = values[:, 0]
        found[task] = values.astype("float32")
    return found


def scores(model: Trainer, x: Any, batch_size: int | None) -> dict[str, np.ndarray]:
    """The predictions by name, as probabilities even where the model outputs logits."""
    found = model.structure.by_name(model.predict(x, batch_size, verbose=0))
    for term in model.compilation.objective.terms if model.compilation else ():
        if term.missing_activation:
            logits = ops.convert_to_tensor(found[term.task.name])
            found[term.task.name] = ops.convert_to_numpy(probabilities(term, logits))
    return found


def compute(model: Trainer, symbols: Sequence[Tensor], x: Any, batch_size: int) -> list[np.ndarray]:
    # The outputs keep every input connected, so that `x` is what `predict` takes.
    probe = keras.Model(model.input, {"wanted": list(symbols), "outputs": model.outputs})
    return probe.predict(model.structure.read_inputs(x)[0], batch_size, verbose=0)["wanted"]


def inputs_behind(model: keras.Model, outputs: Sequence[Tensor]) -> Any:
    """The model's inputs, in their structure, without those that `outputs` do not need."""
    needed = {id(source) for output in outputs for source in keras.utils.get_source_inputs(output)}
    if all(id(symbol) in needed for symbol in model.inputs):
        return model.input
    if isinstance(model.input, dict):
        return {name: symbol for name, symbol in model.input.items() if id(symbol) in needed}
    return [symbol for symbol in model.inputs if id(symbol) in needed]

"""Finds, on the host, the labels that lie on padding or on other tasks' rows."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from mtl_keras.training.backend import backend
from mtl_keras.training.data.inputs import count_rows
from mtl_keras.training.data.labels import ByTask
from mtl_keras.training.graph.executor import Executor
from mtl_keras.training.graph.graph import Value, ancestors
from mtl_keras.training.graph.outputs import Output
from mtl_keras.training.steps import Steps
from mtl_keras.transaction import Transaction
from mtl_keras.types import Tensor

_ROWS_A_BATCH = 1024


def only_counted(
    model: Steps, outputs: Mapping[str, Output], x: Any, labels: ByTask, roughly: bool = False
) -> ByTask:
    """The labels, with NaN for those that training leaves out.

    Args:
        roughly: Run only the layers that first make a mask, and compile nothing.
    """
    graph = model.structure.graph
    outputs = {name: own for name, own in outputs.items() if own.is_masked or own.row_filter}
    if not outputs:
        return labels
    ends = [
        v for own in outputs.values() for v in (own.reads if roughly else [own.value, *own.reads])
    ]
    needed = {value.call for value in ancestors(ends)}

    def count(batch: Any) -> dict[str, Tensor]:
        values: dict[Value, Tensor] = defaultdict(lambda: ops.zeros(()))
        values.update(zip(graph.inputs, model.flat_inputs(batch), strict=True))
        with Transaction():
            Executor().run([call for call in graph.calls if call in needed], values, False)
        found = {name: own.counted(values.__getitem__) for name, own in outputs.items()}
        return {name: mask for name, mask in found.items() if mask is not None}

    run = count if roughly else backend.read_only(count, model.variables)
    size = model.inputs[0].shape[0] or _ROWS_A_BATCH
    starts = range(0, count_rows(labels) or 0, size)
    parts = [run(_rows(x, slice(start, start + size))) for start in starts]
    labels = dict(labels)
    for name in parts[0] if parts else ():
        counted = np.concatenate([ops.convert_to_numpy(part[name]) for part in parts])
        if labels[name].shape[: counted.ndim] == counted.shape:
            labels[name] = np.where(counted.T, labels[name].T, np.float32("nan")).T
    return labels


def _rows(x: Any, rows: slice) -> Any:
    def take(array: Any) -> Any:
        if array is None:
            return None
        return array[rows] if ops.is_tensor(array) else np.asarray(array)[rows]

    return keras.tree.map_structure(take, x)

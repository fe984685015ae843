"""Refuses arrays with NaN or infinite features, unless the model's first layers take them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from keras import ops

from mtl_keras.training import hooks
from mtl_keras.training.data.inputs import by_input
from mtl_keras.training.data.label_values import as_array
from mtl_keras.training.graph.executor import Values, run_call
from mtl_keras.training.graph.graph import Graph, Value, ancestors
from mtl_keras.transaction import Transaction

_MOST_COLUMNS_TRIED = 64


def require_finite(graph: Graph, ends: Sequence[Value], x: Any, argument: str) -> None:
    """Runs a few of the suspect rows, to see whether they spoil a gradient or one of `ends`."""
    arrays = by_input(graph, x)
    for source, array in arrays.items():
        rows = _suspect_rows(array) if source.is_float and not _is_table(graph, source) else None
        if rows is None:
            continue
        rows = np.resize(rows, source.symbol.shape[0] or len(rows))
        spoiled = _spoiled(graph, ends, {v: _take(v, a, rows) for v, a in arrays.items()}, source)
        if spoiled is not None:
            row = rows[spoiled.argmax() if len(spoiled) == len(rows) else 0]
            values = as_array(array)[row].ravel()
            raise ValueError(
                f"The input {source.symbol.name!r} of `{argument}` has "
                f"{values[~np.isfinite(values)][0]} in row {row}, which the model cannot compute "
                "with. Fill in or drop such rows, or build the model on `mtl.table_input`."
            )


def _is_table(graph: Graph, source: Value) -> bool:
    readers = (call.operation for call in graph.calls if source in call.inputs)
    return all(hooks.find(layer, hooks.ReadsTables) for layer in readers)


def _suspect_rows(array: Any) -> np.ndarray | None:
    """For some of the columns with a value that is not finite, the first row that has one."""
    is_dense = isinstance(array, np.ndarray | pd.DataFrame | pd.Series) or ops.is_tensor(array)
    if not is_dense or "Sparse" in type(array).__name__ or "Ragged" in type(array).__name__:
        return None
    if ops.is_tensor(array) and ops.isfinite(ops.sum(array)):
        return None  # Without copying it to the host.
    values = as_array(array)
    with np.errstate(all="ignore"):
        if values.dtype.kind != "f" or np.isfinite(values.sum()):
            return None
    bad = ~np.isfinite(values).reshape(len(values), -1)
    first_rows = np.unique(bad.argmax(axis=0)[bad.any(axis=0)])
    return first_rows[:_MOST_COLUMNS_TRIED] if first_rows.size else None


def _take(source: Value, array: Any, rows: np.ndarray) -> Any:
    if array is None:
        return None
    taken = as_array(array)[rows]
    if abs(taken.ndim - len(source.symbol.shape)) == 1:  # Keras adds or drops a last axis of 1.
        taken = taken[..., None] if taken.ndim < len(source.symbol.shape) else taken[..., 0]
    return ops.convert_to_tensor(taken, source.symbol.dtype)


def _spoiled(
    graph: Graph, ends: Sequence[Value], values: Values, source: Value
) -> np.ndarray | None:
    """Where the first tensor that matters and descends from `source` is not finite, by row."""
    needed = {value.call for value in ancestors(ends)}
    with Transaction():
        for call in (call for call in graph.calls if call in needed):
            # Keras's own layers multiply their inputs by their weights, and so would the gradient.
            is_stock = type(call.operation).__module__.startswith("keras.")
            multiplies = is_stock and any(weight.trainable for weight in call.weights)
            if multiplies and (rows := _not_finite(call.inputs, values, source)) is not None:
                return rows
            values.update(run_call(call, [values[value] for value in call.inputs], training=False))
    return _not_finite(ends, values, source)


def _not_finite(
    places: Sequence[Value], values: Mapping[Value, Any], source: Value
) -> np.ndarray | None:
    for place in (place for place in places if place.is_float):
        bad = ~ops.convert_to_numpy(ops.isfinite(values[place]))
        if bad.any() and source in ancestors([place]):
            return bad.reshape(len(bad), -1).any(axis=1) if bad.ndim else bad[None]
    return None

"""Reads a model's further inputs, and sample weights, from a table's columns."""

from collections.abc import Mapping
from typing import Any, NoReturn

import keras
import numpy as np
import pandas as pd

from mtl_keras import checks, frames, spelling
from mtl_keras.training.graph.graph import Graph, Value


def read_input(symbol: keras.KerasTensor, column: pd.Series) -> Any:
    """The column as the array that this input takes. Lists are padded with 0 or empty text."""
    kind = object if symbol.dtype == "string" else None
    if symbol.shape[1:] in ((), (1,)) and not frames.holds_lists(column):
        values = _typed(symbol, column.to_numpy(kind)).reshape(-1, *symbol.shape[1:])
    else:
        rows = frames.as_lists(column)
        values = _typed(symbol, np.array([item for row in rows for item in row], kind))
        values = values if symbol.ragged else _padded(symbol, rows, values)
    if not (kind or symbol.ragged):
        return values
    import tensorflow as tf  # No other backend has such inputs.

    if symbol.ragged:
        return tf.RaggedTensor.from_row_lengths(values, list(map(len, rows)))
    return tf.constant(values, "string")


def warn_of_unmasked_padding(graph: Graph, source: Value, column: pd.Series) -> None:
    """Without a mask, a row's prediction would depend on the longest list beside it."""
    if source.symbol.shape[1:] != (None,) or source.symbol.ragged:
        return
    for layer in (call.operation for call in graph.calls if source in call.inputs):
        is_unmasked = isinstance(layer, keras.layers.Embedding) and not layer.mask_zero
        if is_unmasked and len(set(map(len, frames.as_lists(column)))) > 1:
            checks.warn(
                f"The lists in column {column.name!r} are padded with 0, which layer "
                f"{layer.name!r} reads as an id. Give it `mask_zero=True`."
            )


def read_weights(sample_weight: Any, x: Any) -> Any:
    """Replaces a column's name, also in a dict by task, with that column of the table `x`."""
    if isinstance(sample_weight, Mapping):
        return {task: read_weights(own, x) for task, own in sample_weight.items()}
    if not isinstance(sample_weight, str):
        return frames.to_pandas(sample_weight)
    names = list(x) if isinstance(x, pd.DataFrame | Mapping) else []
    if sample_weight not in names:
        raise ValueError(
            f"`sample_weight` names the column {sample_weight!r}, but `x` has the columns "
            f"{names[:50]}. Name one of them, or pass an array."
        )
    return x[sample_weight]


def _padded(symbol: keras.KerasTensor, rows: list[Any], items: np.ndarray) -> np.ndarray:
    lengths = np.fromiter(map(len, rows), "int64", len(rows))
    length = symbol.shape[1] if len(symbol.shape) > 1 else 0
    # A vector of floats that is too short is a mistake, not a short sequence.
    is_vector = length is not None and "float" in symbol.dtype
    length = max(lengths.max(), 1) if length is None else length
    if (is_odd := lengths != length if is_vector else lengths > length).any():
        _refuse(symbol, rows[is_odd.argmax()], f"rows shaped {symbol.shape[1:]}")
    shape = (len(rows), length, *(items.shape[1:] or symbol.shape[2:]))
    padded = np.full(shape, "" if symbol.dtype == "string" else 0, items.dtype)
    padded[np.arange(length) < lengths[:, None]] = items.reshape(-1, *shape[2:])
    return padded


def _typed(symbol: keras.KerasTensor, values: np.ndarray) -> np.ndarray:
    if symbol.dtype == "string":
        cells = np.where(pd.isna(values), "", values).ravel()
        texts = [cell if isinstance(cell, str) else spelling.token(cell) for cell in cells]
        return np.array(texts, object).reshape(values.shape)
    if values.dtype.kind not in "biuf":
        if pd.api.types.infer_dtype(values.ravel(), skipna=False) == "integer":
            return _typed(symbol, np.array(values.tolist(), "int64"))  # Floats would lose digits.
        numbers, is_unreadable = spelling.read_numbers(values.ravel().astype(object))
        if is_unreadable.any():
            _refuse(symbol, values.ravel()[is_unreadable][0], "numbers")
        values = numbers.reshape(values.shape)
    with np.errstate(invalid="ignore"):
        typed = values.astype(symbol.dtype)
    if "float" not in symbol.dtype and (changed := typed != values).any():
        _refuse(symbol, values[changed][0].item(), f"whole numbers of type {symbol.dtype}")
    return typed


def _refuse(symbol: keras.KerasTensor, value: Any, expected: str) -> NoReturn:
    raise ValueError(
        f"The input {symbol.name!r} takes {expected}, but its column has {value!r:.60}. Correct "
        "that cell, or change the input."
    )

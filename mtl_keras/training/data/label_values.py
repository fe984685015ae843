"""Turns one task's labels or weights, whatever holds them, into a NumPy array."""

from typing import Any

import keras
import numpy as np

from mtl_keras import frames


def as_array(values: Any, owner: str = "An array") -> np.ndarray:
    if keras.ops.is_tensor(values):
        values = keras.ops.convert_to_numpy(values)
    if isinstance(values, np.ma.MaskedArray):
        wide = values.astype(float if values.dtype.kind in "biuf" else object)
        values = np.ma.filled(wide, np.nan)
    is_list = isinstance(values, list | tuple)
    try:
        array = np.asarray(frames.to_pandas(values))
    except ValueError:  # Rows of unlike length, such as None among lists.
        array = np.fromiter(values, object)
    if is_list and array.dtype.kind in "US":
        array = np.asarray(values, object)  # or a NaN among strings would become "nan"
    if array.dtype.kind == "O" and array.ndim == 1 and frames.holds_lists(array):
        return _stacked(array, owner)
    return array


def _stacked(rows: np.ndarray, owner: str) -> np.ndarray:
    """A null among lists is a row without labels."""
    shape = np.shape(next(row for row in rows if not frames.is_null(row)))
    filled = [np.full(shape, np.nan) if frames.is_null(row) else row for row in rows]
    for index, row in enumerate(filled):
        if not hasattr(row, "__len__") or len(row) != shape[0]:
            raise ValueError(
                f"{owner} has {row!r:.60} in row {index}, where earlier rows are shaped {shape}. "
                "Pad the rows to one shape, with NaN."
            )
    return as_array(filled, owner)

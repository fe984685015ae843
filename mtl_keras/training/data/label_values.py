"""Reads one task's labels, however they are spelled, into numbers with NaN for "no label"."""

from typing import Any, NoReturn

import keras
import numpy as np
import pandas as pd

from mtl_keras.tasks import Task
from mtl_keras.types import Shape


def encode(task: Task, labels: Any, output_shape: Shape) -> np.ndarray:
    """Returns float32 shaped like the output, or without its last axis for class ids."""
    values = as_array(labels)
    if values.ndim == 0:
        refuse(task, f"has the labels {labels!r}", "Pass an array with one label for each row.")
    if task.kind == "custom":
        return _as_custom(task, values, output_shape)
    is_distribution = task.kind == "multiclass" and _fits(values.shape, output_shape)
    is_ids = task.kind == "multiclass" and not is_distribution
    values = _shaped(task, values, output_shape[:-1] if is_ids else output_shape)

    missing = pd.isna(values)
    if task.ignore_label is not None and not is_distribution:
        missing[~missing] = values[~missing] == task.ignore_label
    present = values[~missing]
    if task.positive is not None:
        numbers = present == task.positive
    elif task.classes and is_ids:
        numbers = pd.Index(task.classes, dtype=object).get_indexer(present.astype(object))
        _require(task, present, numbers >= 0, f"Its classes are {list(task.classes)[:20]}.")
    else:
        numbers = _as_numbers(task, present, is_ids)
    encoded = np.full(values.shape, np.nan, "float32")
    encoded[~missing] = numbers
    if is_distribution:
        # A row of zeros is what one-hot encoding makes of a missing label.
        encoded[~(encoded.sum(axis=-1) > 0)] = np.nan
    return encoded


def as_array(values: Any) -> np.ndarray:
    if keras.ops.is_tensor(values):
        values = keras.ops.convert_to_numpy(values)
    is_list = isinstance(values, list | tuple)
    array = np.asarray(values)
    if is_list and array.dtype.kind == "U":
        array = np.asarray(values, object)  # or a NaN among strings would become "nan"
    if array.dtype.kind in "OS" and array.size:
        first = array.flat[0]
        if isinstance(first, bytes):
            return np.char.decode(array.astype("S"), "utf-8")
        if array.ndim == 1 and isinstance(first, list | np.ndarray):
            return np.asarray(array.tolist())
    return array


def refuse(task: Task, problem: str, fix: str) -> NoReturn:
    raise ValueError(f"Task {task.name!r} {problem}. {fix}")


def _as_numbers(task: Task, present: np.ndarray, is_ids: bool) -> np.ndarray:
    if present.dtype.kind not in "biuf":
        parsed = pd.to_numeric(pd.Series(present.astype(object)), errors="coerce")
        numbers = parsed.to_numpy("float64", na_value=np.nan)
    else:
        numbers = present
    marker = "Mark a missing label with NaN or `ignore_label=`."
    if is_ids:
        valid = (numbers >= 0) & (numbers < task.units) & (numbers == np.floor(numbers))
        fix = f"Class ids run from 0 to {task.units - 1}; list other values in `classes`."
    elif task.is_classification:
        valid = (numbers >= 0) & (numbers <= 1)
        fix = "Labels must be from 0 to 1."
        if task.kind == "binary":
            fix += " For other values, say which one means yes with `positive=`."
    else:
        valid = np.abs(numbers.astype("float64")) <= np.finfo("float32").max
        fix = "Labels must be finite numbers."
    _require(task, present, valid & (present.dtype.kind not in "mM"), f"{fix} {marker}")
    return numbers


def _as_custom(task: Task, values: np.ndarray, output_shape: Shape) -> np.ndarray:
    """A loss of the user's own may expect any shape, so only a last axis of 1 is aligned."""
    if values.ndim == len(output_shape) - 1 and output_shape[-1] == 1:
        values = values[..., None]
    elif values.ndim == len(output_shape) + 1 and values.shape[-1] == 1:
        values = values[..., 0]
    return encode(Task(task.name, "regression"), values, (None, *values.shape[1:]))


def _shaped(task: Task, values: np.ndarray, shape: Shape) -> np.ndarray:
    for candidate in (values.shape, (*values.shape, 1), values.shape[:-1]):
        if _fits(candidate, shape) and np.prod(candidate) == values.size:
            return values.reshape(candidate)
    pool = " For one label a row, flatten or pool the features first." if len(shape) > 2 else ""
    wanted = ", ".join(["rows", *("any" if n is None else str(n) for n in shape[1:])])
    refuse(task, f"has labels shaped {values.shape}", f"Reshape them to ({wanted}).{pool}")


def _fits(actual: tuple[int, ...], shape: Shape) -> bool:
    return len(actual) == len(shape) and all(
        wanted in (None, size) for size, wanted in zip(actual[1:], shape[1:], strict=True)
    )


def _require(task: Task, labels: np.ndarray, valid: np.ndarray, fix: str) -> None:
    if not valid.all():
        refuse(task, f"has the label {labels[~valid][:1].tolist()[0]!r}", fix)

"""Reads one task's labels, however they are spelled, into numbers with NaN for "no label"."""

from typing import Any, NoReturn

import keras
import numpy as np
import pandas as pd

from mtl_keras import frames, spelling
from mtl_keras.tasks import Task
from mtl_keras.types import Shape


def encode(task: Task, values: np.ndarray, output_shape: Shape) -> np.ndarray:
    """Returns float32 shaped like the output, or without its last axis for class ids."""
    if values.ndim == 0:
        refuse(
            task, f"has the labels {values.item()!r}", "Pass an array with one label for each row."
        )
    if task.kind == "custom":
        return _as_custom(task, values, output_shape)
    is_distribution = task.kind == "multiclass" and _fits(values.shape, output_shape)
    is_ids = task.kind == "multiclass" and not is_distribution
    values = _shaped(task, values, output_shape[:-1] if is_ids else output_shape)

    missing = pd.isna(values)
    encoded = np.full(values.shape, np.nan, "float32")
    if task.positive is not None or (task.classes and is_ids):
        encoded[~missing] = _by_name(task, values[~missing])
    else:
        ignored = None if is_distribution else task.ignore_label
        encoded[~missing] = _as_numbers(task, values[~missing], is_ids, ignored)
    if is_distribution:
        # A row of zeros is what one-hot encoding makes of a missing label.
        encoded[~(encoded.sum(axis=-1) > 0)] = np.nan
    return encoded


def as_array(values: Any, owner: str = "An array") -> np.ndarray:
    if keras.ops.is_tensor(values):
        values = keras.ops.convert_to_numpy(values)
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


def refuse(task: Task, problem: str, fix: str) -> NoReturn:
    raise ValueError(f"Task {task.name!r} {problem}. {fix}")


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


def _by_name(task: Task, present: np.ndarray) -> np.ndarray:
    """Matches labels to `positive` or to `classes`. A blank and `ignore_label` give NaN."""
    codes, distinct = pd.factorize(present)
    known = list(task.classes or [task.positive])
    ignored = [] if task.ignore_label is None else [task.ignore_label]
    found = spelling.match(distinct, [*known, *ignored])
    is_blank = (found < 0) & np.array([not spelling.token(value) for value in distinct], bool)
    has_none = is_blank | (found == len(known))
    if task.classes:
        _require(task, distinct, (found >= 0) | has_none, f"Its classes are {known[:20]}.")
    return np.where(has_none, np.nan, found if task.classes else found == 0)[codes]


def _as_numbers(task: Task, present: np.ndarray, is_ids: bool, ignored: Any) -> np.ndarray:
    """A blank and the `ignored` label give NaN."""
    if present.dtype.kind in "mM":
        _require(task, present, np.zeros(len(present), bool), "Labels must be numbers.")
    numbers, has_none = present, np.zeros(len(present), bool)
    if present.dtype.kind not in "biuf":
        numbers, is_unreadable = spelling.read_numbers(present.astype(object))
        has_none = np.isnan(numbers) & ~is_unreadable
        if ignored is not None:
            codes, distinct = pd.factorize(present[is_unreadable])
            has_none[is_unreadable] = (spelling.match(distinct, [ignored]) == 0)[codes]
    if isinstance(ignored, str):
        ignored = spelling.read_numbers(np.array([ignored], object))[0].item()
    if ignored is not None:
        has_none |= numbers == ignored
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
    _require(task, present, valid | has_none, f"{fix} {marker}")
    return np.where(has_none, np.nan, numbers) if has_none.any() else numbers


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
        label = labels[~valid][:1].tolist()[0]
        shown = label.decode("utf-8", "replace") if isinstance(label, bytes) else label
        refuse(task, f"has the label {shown!r}", fix)

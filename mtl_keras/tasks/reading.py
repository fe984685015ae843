"""Reads labels, however they are spelled, into float32 with NaN for "no label"."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mtl_keras import spelling
from mtl_keras.types import Shape

if TYPE_CHECKING:
    from mtl_keras.tasks.base import Task

_MARKER = "Mark a missing label with NaN or `ignore_label=`."
Rule = tuple[Callable[[np.ndarray], np.ndarray], str]
"""Says which numbers are valid, and explains that in a sentence."""

FINITE: Rule = (np.isfinite, "Labels must be finite numbers.")


def shaped(task: Task, values: np.ndarray, shape: Shape) -> np.ndarray:
    """Adds or drops a last axis of 1, so that the values have this shape."""
    candidates = (values.shape, (*values.shape, 1), values.shape[:-1])
    if not (fitting := [c for c in candidates if fits(c, shape) and np.prod(c) == values.size]):
        pool = " For one label a row, flatten or pool the features first." if len(shape) > 2 else ""
        wanted = ", ".join(["rows", *("any" if n is None else str(n) for n in shape[1:])])
        task.refuse(f"has labels shaped {values.shape}", f"Reshape them to ({wanted}).{pool}")
    return values.reshape(fitting[0])


def fits(actual: tuple[int, ...], shape: Shape) -> bool:
    return len(actual) == len(shape) and all(
        wanted in (None, size) for size, wanted in zip(actual[1:], shape[1:], strict=True)
    )


def numbers(task: Task, values: np.ndarray, ignored: Any, rule: Rule | None = None) -> np.ndarray:
    """Each value is one label, held to the task's rule by default. `ignored` means no label."""
    is_valid, explanation = rule or (task.is_valid, task.label_rule)
    encoded, is_present = np.full(values.shape, np.nan, "float32"), ~pd.isna(values)
    present = values[is_present]
    if present.dtype.kind in "mM":
        _require(task, present, np.zeros(len(present), bool), "Labels must be numbers.")
    found, has_none = _parse(present, ignored)
    valid = np.abs(found.astype("float64")) <= np.finfo("float32").max
    _require(task, present, valid & is_valid(found) | has_none, f"{explanation} {_MARKER}")
    encoded[is_present] = np.where(has_none, np.nan, found) if has_none.any() else found
    return encoded


def vectors(task: Task, values: np.ndarray) -> np.ndarray:
    """The last axis makes one label, which is missing if all its numbers are."""
    encoded = numbers(task, values, task.ignore_label, FINITE)
    is_present = ~np.isnan(encoded).all(axis=-1)
    present = encoded[is_present]
    if isinstance(task.ignore_label, int | float):  # Beside other numbers, it is a number too.
        encoded[is_present] = present = numbers(task, values[is_present], None, FINITE)
    whole = np.isfinite(present).all(axis=-1)
    _require(task, present, whole, "Give all of a label's numbers, or mark them all as missing.")
    _require(task, present, task.is_valid(present), f"{task.label_rule} {_MARKER}")
    return encoded


def positions(
    task: Task, values: np.ndarray, known: Sequence[Any], others: int | None = None
) -> np.ndarray:
    """Each value's position among the known ones. Any other is refused, or gets `others`."""
    encoded, is_present = np.full(values.shape, np.nan, "float32"), ~pd.isna(values)
    codes, distinct = pd.factorize(values[is_present])
    ignored = [] if task.ignore_label is None else [task.ignore_label]
    found = spelling.match(distinct, [*known, *ignored])
    is_blank = (found < 0) & np.array([not spelling.token(value) for value in distinct], bool)
    has_none = is_blank | (found == len(known))
    if others is None:
        _require(task, distinct, (found >= 0) | has_none, f"Its classes are {list(known[:20])}.")
    encoded[is_present] = np.where(has_none, np.nan, np.where(found < 0, others or 0, found))[codes]
    return encoded


def _parse(present: np.ndarray, ignored: Any) -> tuple[np.ndarray, np.ndarray]:
    """The numbers, with NaN for what is unreadable, and which are blank or `ignored`."""
    found, has_none = present, np.zeros(len(present), bool)
    if present.dtype.kind not in "biuf":
        found, is_unreadable = spelling.read_numbers(present.astype(object))
        has_none = np.isnan(found) & ~is_unreadable
        if ignored is not None:
            codes, distinct = pd.factorize(present[is_unreadable])
            has_none[is_unreadable] = (spelling.match(distinct, [ignored]) == 0)[codes]
    if isinstance(ignored, str):
        ignored = spelling.read_numbers(np.array([ignored], object))[0].item()
    return found, has_none if ignored is None else has_none | (found == ignored)


def _require(task: Task, labels: np.ndarray, valid: np.ndarray, fix: str) -> None:
    if not valid.all():
        label = labels[~valid][:1].tolist()[0]
        shown = label.decode("utf-8", "replace") if isinstance(label, bytes) else label
        task.refuse(f"has the label {shown!r}", fix)

"""The training, validation and test rows of a comparison."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import pandas as pd
from sklearn.model_selection import GroupShuffleSplit

from mtl_keras import checks, frames
from mtl_keras.datasets.splits import Split
from mtl_keras.training.data.inputs import count_rows
from mtl_keras.training.data.label_values import as_array
from mtl_keras.training.data.sources import is_stream

FOLDS = 10


@dataclasses.dataclass(frozen=True)
class Splits:
    """`test_folds` deals the test rows, by whole groups, into folds for judging sampling noise."""

    train: Split
    validation: Split
    test: Split
    test_folds: np.ndarray


def make_splits(
    names: list[str], x: Any, y: Any, groups: Any, validation: Any, test: Any, held_out: float
) -> Splits:
    rows = _as_split("x", names, (x, y))
    if (validation is None) != (test is None):
        raise ValueError("Pass both `validation_data` and `test_data`, or neither.")
    if test is not None:
        parts = (
            rows,
            _as_split("validation_data", names, validation),
            _as_split("test_data", names, test),
        )
        if groups is not None and not _is_name(rows, groups):
            raise ValueError(
                "With ready-made splits, `groups` must be a column's name, or left out."
            )
        return Splits(*parts, _folds(_groups_of(parts[2], groups)))
    checks.number("held_out", held_out, 0.01, 0.9)
    owners = _groups_of(rows, groups)
    if (count := len(np.unique(owners))) * held_out < 2:
        raise ValueError(
            f"{count} rows or groups are too few to hold out {held_out:.0%} for validation "
            "and test. Pass more."
        )
    train, rest = next(
        GroupShuffleSplit(1, test_size=held_out, random_state=0).split(owners, groups=owners)
    )
    halves = next(
        GroupShuffleSplit(1, test_size=0.5, random_state=0).split(rest, groups=owners[rest])
    )
    chosen, tested = (rest[half] for half in halves)
    return Splits(rows.take(train), rows.take(chosen), rows.take(tested), _folds(owners[tested]))


def _as_split(argument: str, names: list[str], data: Any) -> Split:
    x, y, sample_weight = map(frames.to_pandas, keras.utils.unpack_x_y_sample_weight(data))
    if sample_weight is not None:
        raise ValueError(
            f"`{argument}` has sample weights, which `compare` does not use. Pass (x, y)."
        )
    if is_stream(x) or count_rows(x) is None:
        raise ValueError(f"`{argument}` must be arrays or a table. Received: {type(x).__name__}.")
    y = x if y is None and isinstance(x, pd.DataFrame) else y
    if not isinstance(y, pd.DataFrame) and getattr(y, "shape", ())[1:] == (len(names),):
        y = dict(zip(names, as_array(y).T, strict=True))
    if missing := [
        name for name in names if not isinstance(y, Mapping | pd.DataFrame) or name not in y
    ]:
        raise ValueError(
            f"`{argument}` has no labels for {missing}. Pass columns of those names, a dict, or "
            f"an array shaped (rows, {len(names)})."
        )
    labels = {name: as_array(y[name], f"Task {name!r}") for name in names}
    for name, values in labels.items():
        if len(values) != count_rows(x):
            raise ValueError(
                f"Task {name!r} has {len(values)} labels for the {count_rows(x)} rows of "
                f"`{argument}`. Pass one for each."
            )
    return Split(x, labels)


def _is_name(rows: Split, groups: Any) -> bool:
    is_tuple = isinstance(groups, tuple) and groups in list(getattr(rows.x, "columns", ()))
    return is_tuple or isinstance(groups, str | int)


def _groups_of(rows: Split, groups: Any) -> np.ndarray:
    count = count_rows(rows.x)
    if groups is None:
        return np.arange(count or 0)
    if _is_name(rows, groups):
        groups = rows.x[checks.one_of("groups", groups, getattr(rows.x, "columns", ()))]
    if len(groups) != count:
        raise ValueError(f"`groups` has {len(groups)} entries for {count} rows. Pass one for each.")
    return pd.factorize(np.asarray(groups), use_na_sentinel=False)[0]


def _folds(owners: np.ndarray) -> np.ndarray:
    codes = np.unique(owners, return_inverse=True)[1]
    return np.random.default_rng(0).permutation(codes.max() + 1)[codes] % FOLDS

"""Reads a column's values, whatever its dtype, as numbers, times, tokens or lists of tokens."""

import itertools
import re
import unicodedata
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from mtl_keras.types import Tensor

# Makes " 7", "007" and "7.0" one token. The same rules run in an exported SavedModel.
SPELLING_RULES = [(r"^\s+|\s+$", ""), (r"^(-?)0*(\d+?)(\.0*)?$", r"\1\2")]
_RULES = [(re.compile(pattern, re.ASCII), rewrite) for pattern, rewrite in SPELLING_RULES]
_ID_NAME = re.compile(r"(^|[\W_])(id|ID|Id)s?$|[a-z](Id|ID)s?$")
_NUMBERS = (
    "integer",
    "floating",
    "mixed-integer-float",
    "decimal",
    "boolean",
    "timedelta64",
    "timedelta",
)


def infer_kind(column: pd.Series) -> str:
    """One of "number", "datetime", "category" and "list"."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return "category"
    present = column.dropna()
    if len(present) and pd.api.types.is_list_like(present.iloc[0]):
        return "list"
    inferred = pd.api.types.infer_dtype(present)
    if inferred in ("datetime64", "datetime", "date"):
        return "datetime"
    return (
        "number" if inferred in _NUMBERS and not _ID_NAME.search(str(column.name)) else "category"
    )


def as_numbers(column: pd.Series) -> np.ndarray:
    """Float64 with NaN for nulls. Durations are in seconds."""
    if column.dtype.kind not in "biuf":
        if pd.api.types.infer_dtype(column).startswith("timedelta"):
            return pd.to_timedelta(column).dt.total_seconds().to_numpy("float64", na_value=np.nan)
        parsed = pd.to_numeric(column.astype(object), errors="coerce")
        column = _parsed(column, parsed, "numbers", "or name the column in `categorical=`")
    return column.to_numpy("float64", na_value=np.nan)


def as_seconds(column: pd.Series) -> np.ndarray:
    """Since 1970 in UTC, with NaN for nulls."""
    if column.dtype.kind in "biuf" and column.notna().any():
        refuse(column, column.dropna().iloc[0], "dates or times", "Convert it with pd.to_datetime.")
    parsed = pd.to_datetime(column, errors="coerce", utc=True, format="ISO8601")
    parsed = _parsed(column, parsed, "dates or times", "or convert it with pd.to_datetime")
    elapsed = parsed - pd.Timestamp(0, unit="s", tz="UTC")
    return (elapsed / pd.Timedelta(seconds=1)).to_numpy("float64", na_value=np.nan)


def calendar(seconds: Tensor) -> list[Tensor]:
    """The date, and the place in the day, the week and the year. Works on NumPy and TensorFlow."""
    days = seconds / 86400
    return [days - 20000, days % 1, (days + 3) % 7, days / 365.2425 % 1]


def as_tokens(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Each row's position in a list of tokens. A null is the empty token, which comes last."""
    try:
        codes, values = pd.factorize(column)
    except TypeError:
        culprit = next(value for value in column if not pd.api.types.is_hashable(value))
        refuse(column, culprit, "single values", "Give every row a list, or none of them.")
    values = np.asarray(values)
    if values.dtype.kind == "f" and values.size:
        largest = np.abs(values).max()
        if largest > 2.0 ** (np.finfo(values.dtype).nmant + 1):
            fix = "As floats, such ids have lost digits. Read the column with dtype='Int64' or str."
            refuse(column, largest, "exact ids", fix)
    if values.dtype.kind in "iu":
        return codes, [*map(str, values.tolist()), ""]
    return codes, [*map(_token, values.tolist()), ""]


def as_lists(column: pd.Series, length: int) -> tuple[pd.Series, np.ndarray]:
    """The last `length` items of every row, one after another, and each row's count."""
    rows = []
    for value in column.tolist():
        is_list = isinstance(value, list | tuple | np.ndarray)
        if not is_list and not (pd.api.types.is_scalar(value) and pd.isna(value)):
            refuse(column, value, "lists", "If the lists are stored as text, split them first.")
        rows.append(value[-length:] if is_list else ())
    items = pd.Series(list(itertools.chain.from_iterable(rows)), dtype=object, name=column.name)
    return items, np.fromiter(map(len, rows), "int64", len(rows))


def refuse(column: pd.Series, value: Any, expected: str, fix: str) -> NoReturn:
    value = value.item() if isinstance(value, np.generic) else value
    raise ValueError(f"Column {column.name!r} must hold {expected}, but has {value!r}. {fix}")


def _parsed(column: pd.Series, parsed: pd.Series, expected: str, other_fix: str) -> pd.Series:
    failed = column[parsed.isna().to_numpy() & column.notna().to_numpy()]
    failed = failed[failed.astype(str).str.strip().to_numpy() != ""]
    if len(failed):
        refuse(column, failed.iloc[0], expected, f"Replace it with a null, {other_fix}.")
    return parsed


def _token(value: Any) -> str:
    token = value.decode("utf-8", "replace") if isinstance(value, bytes) else str(value)
    token = unicodedata.normalize("NFC", token)
    for pattern, rewrite in _RULES:
        token = pattern.sub(rewrite, token)
    return token

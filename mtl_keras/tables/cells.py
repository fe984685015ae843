"""Reads a column's cells, whatever its dtype, as numbers, times, vectors, tokens or lists."""

import itertools
import re
from typing import Any

import numpy as np
import pandas as pd

from mtl_keras import spelling
from mtl_keras.frames import as_lists, refuse
from mtl_keras.types import Tensor

_AS_CODES = "If they are codes, name the column in `categorical=`."
_FLOAT32_MAX = float(np.finfo("float32").max)


def as_features(column: pd.Series, kind: str, width: int) -> np.ndarray:
    """The numbers that a column yields, as float32 shaped (numbers, rows)."""
    parts: Any
    if kind == "vector":
        parts = as_vectors(column, width).T
    else:
        parts = calendar(as_seconds(column)) if kind == "datetime" else as_numbers(column)[None]
    return np.clip(parts, -_FLOAT32_MAX, _FLOAT32_MAX).astype("float32", copy=False)


def as_numbers(column: pd.Series) -> np.ndarray:
    """Float64 with NaN for nulls. Durations are in seconds."""
    if column.dtype.kind in "biuf":
        return column.to_numpy("float64", na_value=np.nan)
    if pd.api.types.infer_dtype(column).startswith("timedelta"):
        return pd.to_timedelta(column).dt.total_seconds().to_numpy("float64", na_value=np.nan)
    codes, distinct = factorize(column)
    numbers, is_unreadable = spelling.read_numbers(distinct.to_numpy(object))
    if is_unreadable.any():
        cells = column[np.append(is_unreadable, False)[codes]]
        refuse(cells, "numbers", f"{_how_to_read(cells)} {_AS_CODES}")
    return np.append(numbers, np.nan)[codes]


def as_seconds(column: pd.Series) -> np.ndarray:
    """Since 1970 in UTC, with NaN for nulls."""
    if column.dtype.kind in "biuf" and column.notna().any():
        fix = "Convert it with pd.to_datetime, and its `unit=` and `origin=`."
        refuse(column.dropna(), "dates or times", fix)
    parsed = _to_datetime(
        column.dt.start_time if isinstance(column.dtype, pd.PeriodDtype) else column
    )
    if (failed := parsed.isna().to_numpy() & column.notna().to_numpy()).any():
        texts = pd.Series([spelling.token(value) for value in column[failed]], dtype=object)
        again = _to_datetime(texts)
        is_null = texts.str.lower().isin(["", "nan", "nat"])
        if len(cells := column[failed][(again.isna() & ~is_null).to_numpy()]):
            refuse(
                cells,
                "dates or times",
                "Only ISO 8601, such as 2024-01-31, is read from text. For another spelling, give "
                "read_csv `parse_dates=` and `date_format=`, or use pd.to_datetime(format=...); "
                f"for a missing date, give it `na_values=`. {_AS_CODES}",
            )
        seconds = _seconds(parsed)
        seconds[failed] = _seconds(again)
        return seconds
    return _seconds(parsed)


def calendar(seconds: Tensor) -> list[Tensor]:
    """The date, and the place in the day, the week and the year. Works on NumPy and TensorFlow."""
    days = seconds / 86400
    return [days - 20000, days % 1, (days + 3) % 7, days / 365.2425 % 1]


def as_vectors(column: pd.Series, width: int) -> np.ndarray:
    """Float64 shaped (rows, width). A null or an empty list is a row of NaN."""
    rows = as_lists(column)
    lengths = np.fromiter(map(len, rows), "int64", len(rows))
    if (is_odd := (lengths != width) & (lengths > 0)).any():
        refuse(
            pd.Series(lengths, column.index, name=column.name)[is_odd],
            f"vectors of length {width}",
            "Those are their lengths. Pad or cut them, or put a null there. If they are lists of "
            "ids, name the column in `categorical=`.",
        )
    vectors = np.full((len(rows), width), np.nan)
    for index in np.flatnonzero(lengths):
        try:
            vectors[index] = rows[index]
        except TypeError, ValueError:
            refuse(column.iloc[[index]], "flat vectors of numbers", "Put NaN for a missing number.")
    return vectors


def factorize(column: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """Each row's position among the different values, or -1 for a null; and those values."""
    try:
        return pd.factorize(column)
    except TypeError:
        cells = column[[not pd.api.types.is_hashable(value) for value in column]]
        fix = "Give every row a flat list, or none of them. Spread dicts with pd.json_normalize."
        refuse(cells, "single values", fix)


def as_tokens(column: pd.Series, is_lenient: bool = True) -> tuple[np.ndarray, list[str]]:
    """Each row's position in a list of tokens. A null is the empty token, which comes last."""
    codes, distinct = factorize(column)
    values = np.asarray(distinct)
    if values.dtype.kind == "f" and values.size:
        limit = 2.0 ** (np.finfo(values.dtype).nmant + 1)
        if (is_inexact := np.append(np.abs(values) > limit, False)).any():
            fix = "As floats, such ids have lost digits. Read the column with dtype='Int64' or str."
            refuse(column[is_inexact[codes]], "exact ids", fix)
        values = values + 0.0 if is_lenient else values  # Makes 0 of -0.
    if values.dtype.kind in "iu":
        return codes, [*map(str, values.tolist()), ""]
    return codes, [*(spelling.token(value, is_lenient) for value in values.tolist()), ""]


def as_items(column: pd.Series) -> tuple[pd.Series, np.ndarray]:
    """The items of all lists, one after another, and the position of each one's row."""
    rows = as_lists(column)
    owners = np.repeat(np.arange(len(rows)), np.fromiter(map(len, rows), "int64", len(rows)))
    items = list(itertools.chain.from_iterable(rows))
    return pd.Series(items, column.index[owners], dtype=object, name=column.name), owners


def _how_to_read(cells: pd.Series) -> str:
    """The option of `read_csv` that makes numbers of these cells."""
    texts = list(dict.fromkeys(map(str, cells.iloc[:1000])))
    fixes = []
    if any(re.search(r"\d,\d", text) for text in texts):
        fixes.append("`thousands=','` if the commas group digits, or `decimal=','` if not")
    dressed = [text for text in texts if re.search(r"\d", text) and not text.startswith("#")]
    if not all(re.fullmatch(r"\s*[-+]?[0-9.]*,[0-9.,]*\s*", text) for text in dressed):
        fixes.append("`converters=` to take out symbols and units, unless you correct the cells")
    if markers := [text for text in texts if text not in dressed]:
        fixes.append(f"`na_values={markers[:5]}` for missing values, or `skiprows=` for a heading")
    return f"Give read_csv {'; and '.join(fixes)}."


def _to_datetime(column: pd.Series) -> pd.Series:
    return pd.to_datetime(column, errors="coerce", utc=True, format="ISO8601")


def _seconds(times: pd.Series) -> np.ndarray:
    elapsed = times - pd.Timestamp(0, unit="s", tz="UTC")
    return (elapsed / pd.Timedelta(seconds=1)).to_numpy("float64", na_value=np.nan, copy=True)

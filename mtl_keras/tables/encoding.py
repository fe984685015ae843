"""Learns how to encode each column, and applies that to a table.

A description is a list of plain dicts, one for each column, so that it can be saved as JSON. Each
has the column's "name" and "kind". Numbers and times have "bins": for each number that the column
yields, its "edges", the "means" of the encoded values, and whether it "had_nulls". Categories and
lists have "tokens", and "is_integer" for the type that an exported model takes. A category
that "is_number" is a second reading of a column of numbers.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from mtl_keras.tables.columns import as_lists, as_numbers, as_seconds, as_tokens, calendar

Column = dict[str, Any]
PADDING = 0
_RARE_BEYOND = 100
_FLOAT32_MAX = float(np.finfo("float32").max)


def learn(
    column: pd.Series, kind: str, *, bins: int, min_count: int, max_tokens: int, max_length: int
) -> Column:
    name = column.name.item() if isinstance(column.name, np.generic) else column.name
    described: Column = {"name": name, "kind": kind}
    if kind in ("number", "datetime"):
        return described | {"bins": [_bins(values, bins) for values in _numbers(column, kind)]}
    if kind == "list":
        column, counts = as_lists(column, max_length)
        described["length"] = int(counts.max(initial=1))
    codes, tokens = as_tokens(column)
    counts = (
        pd.Series(np.bincount(codes % len(tokens), minlength=len(tokens))).groupby(tokens).sum()
    )
    # Rare values share the unknown slot, which is how that slot comes to be trained.
    counts = counts[counts >= (min_count if len(counts) > _RARE_BEYOND else 1)]
    kept = counts.sort_values(ascending=False, kind="stable").index[:max_tokens].tolist()
    inferred = pd.api.types.infer_dtype(np.asarray(column.drop_duplicates().dropna()))
    is_integer = inferred in ("integer", "floating") and not any("." in token for token in kept)
    return described | {"tokens": kept, "is_integer": is_integer}


def learn_exact_values(column: pd.Series, min_count: int) -> Column | None:
    """For a column of a few whole numbers that repeat, a second reading of it as a category.

    Such numbers are often codes, or have values that stand out from their neighbours.
    """
    values = _exact_values(column)
    has_fractions = (values > np.floor(values)).any()
    if has_fractions or not 2 < values.nunique() <= min(256, len(values) / 20):
        return None
    described = learn(values, "category", bins=0, min_count=min_count, max_tokens=257, max_length=0)
    return described | {"is_number": True}


class Encoder:
    """Turns a table into "numbers", "categories" and "lists", as far as it has such columns.

    All categories share one range of ids, and so do all lists. A column's part of the range
    starts with its unknown slot.
    """

    def __init__(self, columns: Sequence[Column]) -> None:
        self.columns = columns
        self.numbers = [c for c in columns if "bins" in c]
        self.categories = [c for c in columns if c["kind"] == "category"]
        self.lists = [c for c in columns if c["kind"] == "list"]
        self.list_length = max((column["length"] for column in self.lists), default=0)
        self.unknown_id: dict[Any, int] = {}
        self.num_ids: dict[str, int] = {}
        for group, members, start in (
            ("categories", self.categories, 0),
            ("lists", self.lists, PADDING + 1),
        ):
            for column in members:
                self.unknown_id[column["name"]] = start
                start += 1 + len(column["tokens"])
            self.num_ids[group] = start
        self._indexes = {c["name"]: pd.Index(c["tokens"], object) for c in columns if "tokens" in c}

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = {
            "numbers": (sum(len(column["bins"]) for column in self.numbers),),
            "categories": (len(self.categories),),
            "lists": (len(self.lists), self.list_length),
        }
        return {group: shape for group, shape in shapes.items() if shape[0]}

    def encode(self, frame: pd.DataFrame) -> dict[str, np.ndarray]:
        check_frame(frame, [column["name"] for column in self.columns])
        parts: Mapping[str, list[np.ndarray]] = {
            "numbers": [v for c in self.numbers for v in _numbers(frame[c["name"]], c["kind"])],
            "categories": [
                self._ids(
                    _exact_values(frame[c["name"]]) if c.get("is_number") else frame[c["name"]]
                )
                for c in self.categories
            ],
            "lists": [self._padded(frame[c["name"]], c["length"]) for c in self.lists],
        }
        return {group: np.stack(parts[group], axis=1) for group in self.shapes}

    def _ids(self, column: pd.Series) -> np.ndarray:
        codes, tokens = as_tokens(column)
        found = self._indexes[column.name].get_indexer(pd.Index(tokens, object))
        return (self.unknown_id[column.name] + 1 + found).astype("int32")[codes]

    def _padded(self, column: pd.Series, length: int) -> np.ndarray:
        items, counts = as_lists(column, length)
        padded = np.full((len(column), self.list_length), PADDING, "int32")
        padded[np.arange(self.list_length) < counts[:, None]] = np.where(
            items.isna(), PADDING, self._ids(items)
        )
        return padded


def check_frame(frame: Any, needed: Sequence[Any]) -> None:
    if not isinstance(frame, pd.DataFrame):
        raise ValueError(f"The table must be a pandas DataFrame. Received: {type(frame).__name__}.")
    if missing := [name for name in needed if name not in frame.columns]:
        raise ValueError(
            f"The table lacks the columns {missing}. It has {list(frame.columns)[:50]}."
        )
    if repeated := [name for name in frame.columns[frame.columns.duplicated()] if name in needed]:
        raise ValueError(f"The table has the columns {repeated} more than once. Keep one of each.")
    if len(frame) == 0:
        raise ValueError(
            f"The table is empty: {list(frame.columns)[:50]} have 0 rows. Pass at least one."
        )


def _numbers(column: pd.Series, kind: str) -> list[np.ndarray]:
    parts = calendar(as_seconds(column)) if kind == "datetime" else [as_numbers(column)]
    return [np.clip(values, -_FLOAT32_MAX, _FLOAT32_MAX).astype("float32") for values in parts]


def _exact_values(column: pd.Series) -> pd.Series:
    """The numbers as the model sees them. Any too large for that count as one unknown value."""
    (values,) = _numbers(column, "number")
    return pd.Series(
        np.where(np.abs(values) > 2**24, 0.5, values.astype("float64")), name=column.name
    )


def _bins(values: np.ndarray, count: int) -> dict[str, Any]:
    distinct, counts = np.unique(values[np.abs(values) < _FLOAT32_MAX / 4], return_counts=True)
    edges = distinct
    if len(distinct) > count + 1:
        # Square roots keep one very common value, often 0, from using up the bins.
        mass = np.cumsum(np.sqrt(counts))
        edges = np.unique(distinct[np.searchsorted(mass, np.linspace(0, mass[-1], count + 1))])
    # A bin is empty for the values below it and full for those above, so each reads only its own.
    bounds, at_most = np.searchsorted(distinct, edges), np.cumsum(counts)
    means = []
    for low, high in itertools.pairwise(bounds):
        inside = distinct[low : high + 1].astype("float64")
        filled = np.sum((inside - inside[0]) / (inside[-1] - inside[0]) * counts[low : high + 1])
        means.append((filled + at_most[-1] - at_most[high]) / at_most[-1])
    return {
        "edges": edges.tolist(),
        "means": np.round(means, 6).tolist(),
        "had_nulls": bool(np.isnan(values).any()),
    }

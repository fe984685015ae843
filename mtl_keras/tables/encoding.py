"""Applies a learned encoding to a table.

A description is a list of plain dicts, one for each column, so that it can be saved as JSON. Each
has the column's "name" and "kind".

- A number, a datetime and a vector have "bins": for each number that the column yields, its
  "edges", the "means" of the encoded values, whether it "had_nulls", and perhaps a "scale".
- A category and a list have "tokens", and "is_integer" for the type that an exported model takes.
  One that "is_lenient" also finds a token in another spelling, as `mtl_keras.spelling` defines, and
  skips a list's null and blank items. A category that "is_number" is a second reading of a number.
- A list keeps its last "length" items. A text keeps its first "length" words, each as its hash,
  from `mtl_keras.tables.words`, modulo "buckets".
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from mtl_keras import frames
from mtl_keras.spelling import Vocabulary
from mtl_keras.tables import words
from mtl_keras.tables.cells import as_features, as_items, as_tokens

Column = dict[str, Any]
PADDING = 0
LARGEST_EXACT = 2**24
"""Beyond it, float32 skips whole numbers."""
_BLOCK = 16


class Encoder:
    """Turns a table into "numbers", "categories", "lists" and "texts", as far as it has them.

    The columns of a group share one range of ids. A category's or a list's part of the range
    starts with its unknown slot.
    """

    def __init__(self, columns: Sequence[Column]) -> None:
        self.columns = columns = [{**c, "name": plain_name(c["name"])} for c in columns]
        self.numbers = [c for c in columns if "bins" in c]
        self.categories, self.lists, self.texts = (
            [c for c in columns if c["kind"] == kind] for kind in ("category", "list", "text")
        )
        self.list_length, self.text_length = (
            max((c["length"] for c in group), default=0) for group in (self.lists, self.texts)
        )
        self.first_id: dict[Any, int] = {}
        self.num_ids: dict[str, int] = {}
        for group, members, start in (
            ("categories", self.categories, 0),
            ("lists", self.lists, PADDING + 1),
            ("texts", self.texts, PADDING + 1),
        ):
            for column in members:
                self.first_id[column["name"]] = start
                start += column.get("buckets") or 1 + len(column["tokens"])
            self.num_ids[group] = start
        self.vocabularies = {
            c["name"]: Vocabulary(c["tokens"], "is_lenient" in c) for c in columns if "tokens" in c
        }

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = {
            "numbers": (sum(len(column["bins"]) for column in self.numbers),),
            "categories": (len(self.categories),),
            "lists": (len(self.lists), self.list_length),
            "texts": (len(self.texts), self.text_length),
        }
        return {group: shape for group, shape in shapes.items() if shape[0]}

    def encode(self, frame: pd.DataFrame) -> dict[str, np.ndarray]:
        cells = columns_of(frame, [column["name"] for column in self.columns])
        numbers = {
            c["name"]: as_features(cells[c["name"]], c["kind"], len(c["bins"]))
            for c in self.numbers
        }
        encoded = {}
        if numbers:
            rows = (part for parts in numbers.values() for part in parts)
            encoded["numbers"] = _side_by_side(
                rows, len(frame), self.shapes["numbers"][0], "float32"
            )
        if self.categories:
            ids = (self._category(c, cells[c["name"]], numbers) for c in self.categories)
            encoded["categories"] = _side_by_side(ids, len(frame), len(self.categories), "int32")
        if self.lists:
            encoded["lists"] = np.stack([self._items(c, cells[c["name"]]) for c in self.lists], 1)
        if self.texts:
            encoded["texts"] = np.stack([self._words(c, cells[c["name"]]) for c in self.texts], 1)
        return encoded

    def _category(
        self, column: Column, cells: pd.Series, numbers: Mapping[Any, np.ndarray]
    ) -> np.ndarray:
        cells = _exact(numbers[column["name"]][0]) if column.get("is_number") else cells
        return self._ids(column, *as_tokens(cells, "is_lenient" in column))

    def _ids(self, column: Column, codes: np.ndarray, tokens: list[str]) -> np.ndarray:
        found = self.vocabularies[column["name"]].find(tokens)
        return (self.first_id[column["name"]] + 1 + found).astype("int32")[codes]

    def _items(self, column: Column, cells: pd.Series) -> np.ndarray:
        codes, tokens, owners = last_items(
            *as_items(cells), column["length"], "is_lenient" in column
        )
        ids = np.where(codes < 0, PADDING, self._ids(column, codes, tokens))
        return _padded(ids, owners, len(cells), self.list_length)

    def _words(self, column: Column, cells: pd.Series) -> np.ndarray:
        codes, texts = as_tokens(cells)
        hashes, owners = words.hashes(texts)
        kept = np.arange(len(owners)) - np.searchsorted(owners, owners) < column["length"]
        ids = self.first_id[column["name"]] + hashes[kept] % column["buckets"]
        return _padded(ids, owners[kept], len(texts), self.text_length)[codes]


def last_items(
    items: pd.Series, owners: np.ndarray, length: int, is_lenient: bool = True
) -> tuple[np.ndarray, list[str], np.ndarray]:
    """As `as_tokens`, for the last `length` items of each row. Also returns their rows."""
    codes, tokens = as_tokens(items, is_lenient)
    if is_lenient:
        is_present = np.array([bool(token) for token in tokens])[codes]
        codes, owners = codes[is_present], owners[is_present]
    kept = np.cumsum(np.bincount(owners))[owners] - np.arange(len(owners)) <= length
    return codes[kept], tokens, owners[kept]


def plain_name(name: Any) -> Any:
    """A column's name in a form that survives JSON."""
    if isinstance(name, list | tuple):
        return tuple(map(plain_name, name))
    name = name.item() if isinstance(name, np.number | np.bool_ | np.str_) else name
    return name if isinstance(name, str | int | float) and name == name else str(name)


def columns_of(frame: pd.DataFrame, needed: Sequence[Any]) -> dict[Any, pd.Series]:
    """The columns of these plain names."""
    names, wanted = [plain_name(name) for name in frame.columns], set(needed)
    found = {name: c for name, (_, c) in zip(names, frame.items(), strict=True) if name in wanted}
    if missing := [name for name in dict.fromkeys(needed) if name not in found]:
        raise ValueError(
            f"The table lacks the columns {missing}. {frames.how_to_find(frame, missing)}"
        )
    used = pd.Series([str(name) for name in names if name in wanted], dtype=object)
    if repeated := used[used.duplicated()].tolist():
        raise ValueError(f"The table has the columns {repeated} more than once. Keep one of each.")
    if len(frame) == 0:
        raise ValueError(f"The table is empty: {names[:50]} have 0 rows. Pass at least one.")
    return found


def _padded(ids: np.ndarray, owners: np.ndarray, rows: int, length: int) -> np.ndarray:
    padded = np.full((rows, length), PADDING, "int32")
    padded[np.arange(length) < np.bincount(owners, minlength=rows)[:, None]] = ids
    return padded


def _exact(numbers: np.ndarray) -> pd.Series:
    """Any number too large to be exact counts as one unknown value."""
    return pd.Series(np.where(np.abs(numbers) > LARGEST_EXACT, 0.5, numbers.astype("float64")))


def _side_by_side(columns: Iterator[np.ndarray], rows: int, count: int, dtype: str) -> np.ndarray:
    """`np.stack` on the last axis, in blocks that suit the processor's cache."""
    stacked = np.empty((rows, count), dtype)
    for start in range(0, count, _BLOCK):
        stacked[:, start : start + _BLOCK] = np.array(list(itertools.islice(columns, _BLOCK))).T
    return stacked

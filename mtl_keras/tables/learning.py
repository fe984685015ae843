"""Learns how to encode one column, or that it can teach nothing."""

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from mtl_keras import frames
from mtl_keras.tables import cells, words
from mtl_keras.tables.encoding import LARGEST_EXACT, Column, last_items
from mtl_keras.tables.kinds import FEW_ROWS, FEW_VALUES

_CONSTANT, _ROW_ID = "it is constant", "its values do not repeat"
_LARGEST = float(np.finfo("float32").max) / 4
_DATE_NAME = re.compile(r"(^|[\W_])(date|day|datetime|timestamp)($|[\W_])|[a-z](?-i:Date)", re.I)


@dataclasses.dataclass(frozen=True)
class Limits:
    """The arguments of `table_input` of the same names."""

    bins: int
    min_count: int
    max_tokens: int
    max_length: int


@dataclasses.dataclass
class Learned:
    """What became of a column.

    Attributes:
        readings: Its entries in the description, without the name. Empty if it is left out.
        values: The number of different values, items or words, or a vector's length.
        nulls: The share of rows without a value.
        rare: The share of its values that fall into the unknown slot.
        reason: Why it is left out.
        doubt: What the user should look into, though the column is used.
    """

    readings: list[Column]
    values: int
    nulls: float
    rare: float = 0.0
    reason: str = ""
    doubt: str = ""


def learn(column: pd.Series, kind: str, limits: Limits, is_chosen: bool) -> Learned:
    """`is_chosen` says that the kind is the user's, so that it is not doubted."""
    if kind in ("number", "datetime"):
        learned = _numbers(column, kind, limits, is_chosen)
    elif kind == "vector":
        learned = _vectors(column)
    elif kind == "text":
        learned = _text(column, limits)
    else:
        learned = _tokens(column, kind, limits, is_chosen)
    if not learned.readings:
        learned.reason = learned.reason or _CONSTANT
    return learned


def _numbers(column: pd.Series, kind: str, limits: Limits, is_chosen: bool) -> Learned:
    parts = cells.as_features(column, kind, 1)
    nulls = int(np.isnan(parts[0]).sum())
    counted = [np.unique(part[np.abs(part) < _LARGEST], return_counts=True) for part in parts]
    bins: list[dict[str, Any]] = [
        _bins(*own, limits.bins) | {"had_nulls": nulls > 0} for own in counted
    ]
    distinct, counts = counted[0]
    learned = Learned([], len(distinct), nulls / len(column))
    if all(len(own["edges"]) + own["had_nulls"] <= 1 for own in bins):
        return learned
    learned.readings.append({"kind": kind, "bins": bins})
    if kind == "datetime":
        learned.values = column.nunique()
        return learned
    if not is_chosen:
        _refuse_total(column, parts[0], distinct)
        if distinct[0] > 30_000 and distinct[-1] < 60_000 and _DATE_NAME.search(str(column.name)):
            learned.doubt = (
                "is read as numbers, but looks like a spreadsheet's dates. Convert it with "
                "pd.to_datetime(column, unit='D', origin='1899-12-30'), or name it in `numeric=`"
            )
    # A few whole numbers that repeat are often codes, or stand out from their neighbours.
    is_few = 2 < len(distinct) <= min(256, len(column) / 20) and counts.sum() + nulls == len(column)
    if is_few and (distinct == np.floor(distinct)).all() and abs(distinct).max() <= LARGEST_EXACT:
        tokens = [*map(str, distinct.astype("int64").tolist()), ""]
        kept = _commonest(dict(zip(tokens, [*counts, nulls], strict=True)), limits.min_count)
        learned.readings.append(_vocabulary("category", kept, True) | {"is_number": True})
    return learned


def _refuse_total(column: pd.Series, values: np.ndarray, distinct: np.ndarray) -> None:
    last = values[-1]
    stands_out = len(distinct) > 5 and last == distinct[-1] and last > 2 * abs(distinct[:-1]).max()
    if stands_out and np.isclose(np.nansum(values[:-1], dtype="float64"), last, 1e-6, 0):
        frames.refuse(
            column.iloc[-1:],
            "a value for each example",
            "That is the sum of the other rows. Drop the row, or give read_csv `skipfooter=1`. If "
            "it is an example, name the column in `numeric=`.",
        )


def _bins(distinct: np.ndarray, counts: np.ndarray, count: int) -> dict[str, Any]:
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
    return {"edges": edges.tolist(), "means": np.round(means, 6).tolist()}


def _vectors(column: pd.Series) -> Learned:
    """Each place has one bin, four deviations to each side, scaled so as to standardise it."""
    lengths = Counter(len(row) for row in frames.as_lists(column))
    nulls = lengths.pop(0, 0)
    width = max(lengths, key=lengths.__getitem__, default=0)
    # A long vector would otherwise outweigh all other columns.
    weight = min(1.0, 4 / max(width, 1) ** 0.5)
    bins: list[dict[str, Any]] = []
    for values in np.ascontiguousarray(cells.as_features(column, "vector", width)):
        known = values[np.abs(values) < _LARGEST].astype("float64")
        # One flag is enough for whole vectors that are missing.
        own = {"edges": [], "means": [], "had_nulls": len(values) - len(known) > nulls * bool(bins)}
        if known.size and known.min() < known.max():
            mean, std = known.mean(), known.std()
            edges = np.clip([mean - 4 * std, mean + 4 * std], known.min(), known.max())
            low, high = edges.astype("float32").tolist()
            if low < high:
                filled = np.clip((known - low) / (high - low), 0, 1)
                own["edges"], own["means"] = [low, high], [round(filled.mean(), 6)]
                own["scale"] = round(weight * (high - low) / std, 6)
        bins.append(own)
    varies = any(own["edges"] or own["had_nulls"] for own in bins)
    return Learned([{"kind": "vector", "bins": bins}] * varies, width, nulls / len(column))


def _text(column: pd.Series, limits: Limits) -> Learned:
    codes, texts = cells.as_tokens(column)
    hashes, owners = words.hashes(texts)
    lengths, distinct = np.bincount(owners, minlength=len(texts))[codes], len(pd.unique(hashes))
    learned = Learned([], distinct, float(np.mean(lengths == 0)))
    if distinct and codes.min() < codes.max():
        # With four buckets or more a word, few words share one.
        buckets = min(1 << (4 * distinct - 1).bit_length(), limits.max_tokens)
        length = min(int(lengths.max()), limits.max_length)
        learned.readings.append({"kind": "text", "buckets": buckets, "length": length})
        if (lost := np.maximum(lengths - length, 0).sum() / lengths.sum()) > 0.1:
            learned.doubt = (
                f"loses {lost:.0%} of its words, since only the first {length} of a text are "
                "read. Raise `max_length=`"
            )
    return learned


def _tokens(column: pd.Series, kind: str, limits: Limits, is_chosen: bool) -> Learned:
    rows, extra = len(column), {}
    if kind == "list":
        column, owners = cells.as_items(column)
        codes, tokens, owners = last_items(column, owners, limits.max_length)
        lengths = np.bincount(owners, minlength=rows)
        extra, nulls = {"length": int(lengths.max())}, np.mean(lengths == 0)
    else:
        codes, tokens = cells.as_tokens(column)
    counts: Counter[str] = Counter()
    for token, count in zip(tokens, np.bincount(codes % len(tokens)).tolist(), strict=False):
        counts[token] += count
    counts = +counts  # Without the tokens that no row has.
    blanks = counts.pop("", 0)
    learned = Learned([], len(counts), float(nulls if kind == "list" else blanks / rows))
    present, most = counts.total(), max(counts.values(), default=0)
    is_row_id = most < limits.min_count and len(counts) >= 0.9 * present
    if is_row_id and len(counts) >= (FEW_VALUES if is_chosen else FEW_ROWS):
        # Whether a row has an id at all can still teach something.
        kept = [""] if blanks >= limits.min_count else []
        learned.reason = "" if kept else _ROW_ID
    elif len(counts) + (learned.nulls > 0) > 1:
        kept = _commonest({**counts, "": blanks}, min(limits.min_count, most))[: limits.max_tokens]
    else:
        kept = []
    if kept:
        inferred = pd.api.types.infer_dtype(np.asarray(column.drop_duplicates().dropna()))
        is_integer = inferred in ("integer", "floating") and not any("." in t for t in kept)
        learned.readings.append(_vocabulary(kind, kept, is_integer) | extra)
        learned.rare = 1 - sum(counts[token] for token in kept) / present
    return learned


def _commonest(counts: dict[str, int], min_count: int) -> list[str]:
    """Rare values share the unknown slot, which is how that slot comes to be trained."""
    least = min_count if len(counts) > FEW_VALUES else 1
    kept = sorted(token for token, count in counts.items() if count >= least)
    return sorted(kept, key=counts.__getitem__, reverse=True)


def _vocabulary(kind: str, tokens: Sequence[str], is_integer: bool) -> Column:
    return {"kind": kind, "tokens": tokens, "is_integer": is_integer, "is_lenient": True}

"""Decides what kind of column the user meant.

The patterns here convert nothing. A column of "$1,200" is meant as numbers, so it gets that kind,
and reading it then fails with the cells and the fix.
"""

import re
from collections import Counter

import numpy as np
import pandas as pd

from mtl_keras.frames import as_lists, holds_lists, refuse
from mtl_keras.tables import cells, words

FEW_VALUES = 100
"""Up to this many, every value of a category has its own embedding."""
FEW_ROWS = 20
"""In fewer, values that do not repeat say nothing about their column."""

_SAMPLED_VALUES, _SAMPLED_LISTS = 2000, 200
_NUMBERS = ("integer", "floating", "mixed-integer-float", "decimal", "boolean")
# A bare suffix would also take in "paid", "valid" and "lipid".
_OWNERS = """
    u uu gu i q user item movie video product customer cust client account session order device
    author artist song track book article post page ad campaign store shop seller merchant member
    patient student school player team game event transaction query doc employee person group
    category brand row record
""".split()  # noqa: SIM905
_ID_NAME = re.compile(
    rf"(^|[\W_])(id|ID|Id)s?$|[a-z](Id|ID)s?$|(?i:(^|[\W_])({'|'.join(_OWNERS)})ids?$)"
)
_PLAIN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_DIGITS = r"(\d{1,3}(([,.'\u2019\s]\d{3})+|(,\d\d)+,\d{3})|\d+)([.,]\d+)?"
_SIGN, _SYMBOL = r"[-+\u2212\u2013]?", r"\s?([A-Z]{0,2}[$¢-¥\u20a0-\u20bf]|%)?\s?"
_DRESSED = re.compile(rf"\(?{_SIGN}{_SYMBOL}{_SIGN}{_DIGITS}{_SYMBOL}[-)]?")
_WITH_UNIT = re.compile(rf"{_SIGN}{_DIGITS}(\s?\D{{1,8}})|[A-Z]{{3}} ?\d[\d,]*[.,]\d\d")
_MARKER = re.compile(r"[\W_]+|#.*[!?]|#?n/?a|null|none|nan|[-+]?inf", re.IGNORECASE)
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    r"([a-z]{3,9},? )?("
    r"(1[6-9]|2\d)\d\d(?P<a>[-/.])[01]?\d(?P=a)[0-3]?\d|(19|20)\d\d-(0[1-9]|1[0-2])$|\d{8}T\d{4,6}"
    r"|[0-3]?\d(?P<b>[-/])[0-3]?\d(?P=b)(\d\d|\d{4})|[0-3]?\d\.[01]?\d\.\d{4}|\d\d\.\d\d\.\d\d"
    rf"|\d\d?(st|nd|rd|th|\.)?[-/ ]?{_MONTH}[-/, ]*(\d\d|\d{{4}})"
    rf"|{_MONTH}[- ]\d\d?(st|nd|rd|th)?[-, ]+(\d\d|\d{{4}}|[\d:]{{8}} (\w+ )?\d{{4}})"
    r"|\d\d?\.? (de )?[^\W\d]{3,10}\.? (de )?(19|20)\d\d"
    r"|\d{4} ?[年년] ?\d\d? ?[月월] ?\d\d? ?[日일]"
    r")(Z|[-+][\d:]{4,5}|([T :]|, | at )\d\d?(:\d\d.{0,24})?)?",
    re.IGNORECASE,
)
_CLOCK = re.compile(r"(-?\d+ days?,? \+?)?\d+:\d\d(:\d\d(\.\d+)?)?( ?[ap]m)?", re.IGNORECASE)
_LIST = re.compile(r"\[\s*([-\d.'\"].*)?\]|\{['\"].*\}", re.DOTALL)


def infer_kind(column: pd.Series) -> str:
    """One of "number", "datetime", "category", "list", "vector" and "text"."""
    is_id = _is_id(column)
    if column.dtype.kind in "biuf":
        return "category" if is_id else "number"
    if isinstance(column.dtype, pd.CategoricalDtype):
        return "category"
    if holds_lists(column):
        return "list" if is_id else _kind_of_lists(column)
    inferred = pd.api.types.infer_dtype(column.dropna())
    if inferred in ("datetime64", "datetime", "date", "period"):
        return "datetime"
    if is_id:
        return "category"
    is_number = inferred in _NUMBERS or inferred.startswith("timedelta")
    return "number" if is_number else _kind_of_text(column)


def _is_id(column: pd.Series) -> bool:
    name = column.name
    if name == "Unnamed: 0":  # Where `to_csv` puts the index.
        return column.is_unique and (pd.to_numeric(column, errors="coerce") % 1 == 0).all()
    name = (name[-1] or name[0]) if isinstance(name, tuple) else name
    return bool(_ID_NAME.search(str(name).strip()))


def _kind_of_lists(column: pd.Series) -> str:
    """Position matters in a vector, and not in a list of ids."""
    filled = np.flatnonzero([len(row) for row in as_lists(column)])
    items, owners = cells.as_items(column.iloc[filled[:: len(filled) // _SAMPLED_LISTS + 1]])
    inferred = pd.api.types.infer_dtype(items.dropna())
    if inferred not in _NUMBERS:
        return "list"
    numbers = cells.as_numbers(items)
    has_fractions = (numbers > np.floor(numbers)).any()
    lengths = set(np.bincount(owners).tolist()) - {0}
    if len(lengths) > 1:  # Fractions that repeat, as in a history of ratings, are ids too.
        repeat = len(np.unique(numbers)) <= min(FEW_VALUES, len(numbers) / 5)
        return "vector" if has_fractions and not repeat else "list"
    # Arrow turns integers into floats where some are null.
    are_floats = inferred != "integer" and not np.isnan(numbers).any()
    are_flags = min(lengths) > 2 and np.isin(numbers, [0, 1]).all()
    return "vector" if has_fractions or are_floats or are_flags else "list"


def _kind_of_text(column: pd.Series) -> str:
    """Judges by a sample of the different values, each with its number of rows."""
    codes, values = cells.factorize(column)
    counts = np.bincount(codes + 1, minlength=1)[1:]
    is_many, step = len(counts) > FEW_VALUES, len(counts) // _SAMPLED_VALUES + 1
    rows: Counter[str] = Counter()
    for value, count in zip(values[::step].tolist(), counts[::step].tolist(), strict=True):
        text = value.decode("utf-8", "replace") if isinstance(value, bytes) else str(value)
        rows[text.strip()] += count
    del rows[""]

    def share(pattern: re.Pattern[str]) -> float:
        return sum(bool(pattern.fullmatch(text)) for text in rows) / max(len(rows), 1)

    if _are_numbers(rows):
        return "number"
    if share(_DATE) > 0.5:
        return "datetime"
    if len(rows) > FEW_ROWS and share(_LIST) > 0.9:
        return "list"
    if is_many and share(_CLOCK) > 0.9:
        refuse(
            column.dropna(),
            "numbers, dates or categories",
            "Convert times of day and durations with pd.to_timedelta, or name the column in "
            "`categorical=`.",
        )
    in_rare = counts[counts < (5 if is_many else 2)].sum()
    is_phrases = 2 * sum(map(words.is_phrase, rows)) > len(rows)
    is_text = is_phrases and counts.sum() >= FEW_ROWS and 3 * in_rare > counts.sum()
    return "text" if is_text else "category"


def _are_numbers(rows: Counter[str]) -> bool:
    """Whether these values are amounts, even if some are spelled badly or are not numbers."""
    plain = {text for text in rows if _PLAIN.fullmatch(text) or text.lower() in ("true", "false")}
    if any(re.fullmatch(r"0\d+", text) for text in plain) and all(map(str.isdigit, plain)):
        return False  # Postal and other codes keep their leading zeros; amounts have none.
    amounts = plain | {text for text in rows if _DRESSED.fullmatch(text)}
    if len(rows) > FEW_ROWS:
        measures = [text for text in rows if _WITH_UNIT.fullmatch(text)]
        if len({re.sub(r"[-+\d.,\s]", "", text) for text in measures}) == 1:
            amounts.update(measures)
    others = [text for text in rows if text not in amounts and not _MARKER.fullmatch(text)]
    if len(amounts) == len(rows) or len(amounts) < 2:
        return len(amounts) == len(rows)
    in_amounts, in_others = (sum(rows[text] for text in part) for part in (amounts, others))
    if all(rows[text] < 5 for text in others) and in_amounts >= 4 * in_others:
        return True
    # A word that recurs, such as "3+" or "unknown", is a category among a few codes.
    hardly_repeat = len(amounts) >= 5 and 2 * len(amounts) > in_amounts
    may_be_tags = any(re.fullmatch(r"\d+,\d\d?", text) for text in amounts)  # Such as "39,68".
    are_many = len(amounts) > FEW_ROWS and not may_be_tags
    return len(others) <= max(2, len(amounts) / 10) and (hardly_repeat or are_many)

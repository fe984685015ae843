"""When two spellings are one value. Labels and categories are matched by these rules.

The rules are regular expressions that Python and TensorFlow read alike, so that an exported
SavedModel runs the same ones.
"""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

Rules = Sequence[tuple[str, str]]

_SPACE = "[ \t\n\v\f\r]"
# Invisible characters go, and a no-break space is a space.
SPACE_RULES = [("[\u200b\ufeff]", ""), ("[\xa0\u2000-\u200a\u202f\u205f\u3000]", " ")]
# Makes " 7", "007" and "7.0" one token.
TOKEN_RULES = [(f"^{_SPACE}+|{_SPACE}+$", ""), (r"^(-?)0*([0-9]+?)(\.0*)?$", r"\1\2")]
# They follow `fold`.
LOOSE_RULES = [(f"{_SPACE}+", " "), ("^true$", "1"), ("^(false|-0)$", "0")]
_BOOLEANS = {"true": "1", "false": "0"}


def token(value: Any, is_lenient: bool = True) -> str:
    """A value as text, without outer spaces, leading zeros or a trailing ".0"."""
    value = float(str(value)) if isinstance(value, np.float32) else value
    text = value.decode("utf-8", "replace") if isinstance(value, bytes) else str(value)
    if not text.isascii():
        text = unicodedata.normalize("NFC", rewrite(text, SPACE_RULES) if is_lenient else text)
    text = text.strip(" \t\n\v\f\r")
    return text if text[:1].isalpha() else rewrite(text, TOKEN_RULES)


def decompose(text: str) -> str:
    return unicodedata.normalize("NFD", text)


def fold(text: str) -> str:
    return decompose(text).casefold()


def rewrite(text: str, rules: Rules) -> str:
    for pattern, replacement in rules:
        text = _compiled(pattern).sub(replacement, text)
    return text


class Vocabulary:
    """Finds tokens among known ones.

    The exact match wins. Failing that, case and inner spaces are ignored and booleans are 0 and 1,
    provided that this leaves one candidate.
    """

    def __init__(self, tokens: Sequence[str], is_lenient: bool = True) -> None:
        self._tokens, self._is_lenient = tokens, is_lenient
        self.exact = _unambiguous(tokens)

    @functools.cached_property
    def loose(self) -> dict[str, int]:
        return _unambiguous([_loosely(t) for t in self._tokens]) if self._is_lenient else {}

    def find(self, tokens: Sequence[str]) -> np.ndarray:
        """Each token's position, or -1."""
        found = np.array([self.exact.get(text, -1) for text in tokens], "int64")
        # A null has no other spelling, so clean data never needs the loose index.
        unknown = [index for index in np.flatnonzero(found < 0).tolist() if tokens[index]]
        if unknown and self.loose:
            found[unknown] = [self.loose.get(_loosely(tokens[index]), -1) for index in unknown]
        return found


def match(values: Iterable[Any], known: Sequence[Any]) -> np.ndarray:
    """Each value's position in `known`, or -1. An equal value wins over another spelling."""
    values, equal = list(values), {value: index for index, value in enumerate(known)}
    found = np.array([equal.get(value, -1) for value in values], "int64")
    if (others := np.flatnonzero(found < 0)).size:
        vocabulary = Vocabulary([token(value) for value in known])
        found[others] = vocabulary.find([token(values[index]) for index in others])
    return found


def read_numbers(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Float64 with NaN for nulls and blanks, and where a value is neither those nor a number."""
    numbers = _to_numeric(values)
    is_unreadable = np.isnan(numbers) & ~pd.isna(values)
    if is_unreadable.any():
        codes, distinct = pd.factorize(pd.Series(values[is_unreadable], dtype=object).map(token))
        texts = np.array([_BOOLEANS.get(text, text) for text in map(str.lower, distinct)], object)
        numbers[is_unreadable] = (again := _to_numeric(texts))[codes]
        is_unreadable[is_unreadable] = (np.isnan(again) & ~np.isin(texts, ["", "nan"]))[codes]
    return numbers, is_unreadable


def _to_numeric(values: np.ndarray) -> np.ndarray:
    parsed = pd.to_numeric(pd.Series(values, dtype=object), errors="coerce")
    return parsed.to_numpy("float64", na_value=np.nan, copy=True)


def _loosely(text: str) -> str:
    return text if text.isdigit() else rewrite(fold(text), LOOSE_RULES)


def _unambiguous(keys: Sequence[str]) -> dict[str, int]:
    counts = Counter(keys)
    return {key: index for index, key in enumerate(keys) if counts[key] == 1}


_compiled = functools.cache(re.compile)

"""Cuts free text into words and hashes them, so that no vocabulary is needed."""

import itertools
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from mtl_keras import spelling
from mtl_keras.types import Tensor

# Ranges, since Python's and TensorFlow's classes of letters differ.
SEPARATORS = (
    "\\x00-/:-@\\[-`{-\xbf\xd7\xf7\u060c\u061b\u061f\u06d4\u0964\u0965\u2000-\u206f\u3000-\u3003"
    "\u3008-\u3011\ufe0f\ufeff\uff01-\uff0f\uff1a-\uff1f"
)
# Scripts that are written without spaces, and emoji. Each character counts as a word.
SINGLES = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2600-\u27bf\u3040-\u30ff\u3400-\u9fff"
    "\U0001f000-\U0001faff\U00020000-\U0003ffff"
)
LETTERS = 32
"""A word's hash reads this many characters."""
_PRIME = 2**31 - 1
_FACTORS = np.array([pow(48271, 3 + place, _PRIME) for place in range(LETTERS)])
_WORD = re.compile(f"[{SINGLES}]|[^{SEPARATORS}{SINGLES}]+")


def split(text: str) -> list[str]:
    return _WORD.findall(spelling.fold(text))


def is_phrase(text: str) -> bool:
    """Whether this reads as several words, where an id would be one, or letters and digits."""
    return len(text.split()) > 1 or sum(not re.search(r"\d", word) for word in split(text)) > 1


def hashed(code_points: Tensor) -> Tensor:
    """Takes int64 shaped (words, LETTERS), padded with 0. Works on NumPy and TensorFlow."""
    return (code_points @ _FACTORS[:, None])[:, 0] % _PRIME


def hashes(texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """The hashes of all words, one after another, and the position of each one's text."""
    parts = [split(text) for text in texts]
    codes, distinct = pd.factorize(np.array(list(itertools.chain.from_iterable(parts)), object))
    code_points = distinct.astype(f"U{LETTERS}").view("uint32").reshape(-1, LETTERS)
    owners = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    return hashed(code_points.astype("int64"))[codes], owners

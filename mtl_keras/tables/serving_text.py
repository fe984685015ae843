"""`mtl_keras.spelling` in TensorFlow operations, which have no Unicode normalisation."""

import functools
import unicodedata
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from mtl_keras import spelling
from mtl_keras.types import Tensor

# No later character has a decomposition, a case or a combining class.
_CHARACTERS = range(0x30000)


class Normalizer:
    """Its functions take a vector of strings, and are traced once for all columns."""

    def __init__(self) -> None:
        changes = (_changed_by(spelling.decompose), _changed_by(str.casefold))
        self._parts, self._cases = (lookup_table(list(c), list(c.values()), "") for c in changes)
        marks = [code for code in _CHARACTERS if unicodedata.combining(chr(code))]
        classes = [unicodedata.combining(chr(code)) for code in marks]
        self._classes = lookup_table(marks, classes, 0)
        self.tables = [self._parts, self._cases, self._classes]
        traced = tf.function(input_signature=[tf.TensorSpec([None], "string")], autograph=False)
        self._decompose = traced(self._decomposed)
        self.fold = traced(functools.partial(_translate, self._cases))

    def tokens(self, texts: Tensor, is_lenient: bool) -> Tensor:
        """As `spelling.token`, but with accents decomposed, as `fold` needs them."""
        texts = rewrite(texts, spelling.SPACE_RULES) if is_lenient else texts
        return rewrite(self._decompose(texts), spelling.TOKEN_RULES)

    def _decomposed(self, texts: Tensor) -> Tensor:
        codes = tf.strings.unicode_decode(_translate(self._parts, texts), "UTF-8")
        classes = tf.cast(self._classes.lookup(codes.values), "int64")
        # The marks on one letter are sorted by their classes.
        letters = tf.cumsum(tf.cast(classes == 0, "int64")) + codes.value_rowids()
        order = tf.argsort(256 * letters + classes, stable=True)
        return tf.strings.unicode_encode(codes.with_values(tf.gather(codes.values, order)), "UTF-8")


def rewrite(texts: Tensor, rules: spelling.Rules) -> Tensor:
    for pattern, replacement in rules:
        texts = tf.strings.regex_replace(texts, pattern, replacement)
    return texts


def lookup_table(keys: Any, values: Any, default: Any) -> tf.lookup.StaticHashTable:
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), default)


def _translate(table: tf.lookup.StaticHashTable, texts: Tensor) -> Tensor:
    characters = tf.strings.unicode_split(texts, "UTF-8")
    found = table.lookup(characters.values)
    joined = tf.strings.unsorted_segment_join(
        tf.where(found == "", characters.values, found), characters.value_rowids(), tf.size(texts)
    )
    return tf.reshape(joined, [-1])


def _changed_by(change: Callable[[str], str]) -> dict[str, str]:
    return {old: new for old in map(chr, _CHARACTERS) if (new := change(old)) != old}

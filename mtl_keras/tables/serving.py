"""A SavedModel that takes a table's raw columns, built from the saved description."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from mtl_keras import spelling
from mtl_keras.tables import words
from mtl_keras.tables.cells import calendar
from mtl_keras.tables.encoding import LARGEST_EXACT, PADDING, Column
from mtl_keras.tables.serving_text import Normalizer, lookup_table, rewrite
from mtl_keras.types import Tensor

NULL_IDS = {"int64": -(2**63), "uint64": 2**64 - 1}
"""What stands for a null, or for padding, among integer ids."""


class RawColumns:
    """`Encoder.encode` in TensorFlow operations. A property test holds the two equal.

    Attributes:
        signature: What each column is passed as.
        outputs: The names of the model inputs that it makes.
        resources: The lookup tables, which the SavedModel must track.
    """

    def __init__(self, encoding: Any) -> None:
        self._encoding, self._encoder = encoding, encoding.encoder
        columns = self._encoder.columns
        self.signature = {str(c["name"]): _spec(c) for c in columns if not c.get("is_number")}
        self.outputs = [encoding.input_name(group) for group in self._encoder.shapes]
        self._lookups = {c["name"]: self._tables(c) for c in columns if "tokens" in c}
        self.resources = [table for tables in self._lookups.values() for table in tables]
        if any(spec.dtype == tf.string for spec in self.signature.values()):
            self._normalizer = Normalizer()
            self.resources += self._normalizer.tables

    def __call__(self, raw: Mapping[str, Tensor]) -> dict[str, Tensor]:
        encoder = self._encoder
        numbers = [_numbers(c, raw[str(c["name"])]) for c in encoder.numbers]
        categories = [self._ids(c, raw[str(c["name"])])[0] for c in encoder.categories]
        lists = [self._items(c, raw[str(c["name"])]) for c in encoder.lists]
        texts = [self._words(c, raw[str(c["name"])]) for c in encoder.texts]
        groups = [tf.concat(numbers, axis=1)] if numbers else []
        groups += [tf.stack(parts, axis=1) for parts in (categories, lists, texts) if parts]
        return dict(zip(self.outputs, groups, strict=True))

    def as_input(self, symbol: Tensor, values: Tensor) -> Tensor:
        """A column's raw tensor as a further input of the model, padded as `predict` pads it."""
        if values.dtype.name in NULL_IDS:
            null = tf.constant(NULL_IDS[values.dtype.name], values.dtype)
            values = tf.where(values == null, tf.zeros_like(values), values)
        if values.dtype != symbol.dtype:
            values = (
                tf.as_string(values) if symbol.dtype == "string" else tf.cast(values, symbol.dtype)
            )
        return values[:, None] if len(values.shape) < len(symbol.shape) else values

    def _tables(self, column: Column) -> list[tf.lookup.StaticHashTable]:
        """The exact spellings, and for text the loose ones. Ids count from 1, and 0 is unknown."""
        vocabulary, dtype = self._encoder.vocabularies[column["name"]], _id_dtype(column)
        if dtype == "string":
            exact = {spelling.decompose(token): i for token, i in vocabulary.exact.items()}
            return [
                lookup_table(list(ids), np.array(list(ids.values()), "int32") + 1, 0)
                for ids in (exact, vocabulary.loose)
                if ids
            ]
        ids = {int(token or NULL_IDS[dtype]): i + 1 for token, i in vocabulary.exact.items()}
        keys = np.array(list(ids), dtype).view("int64")
        return [lookup_table(keys, np.array(list(ids.values()), "int32"), 0)]

    def _ids(self, column: Column, values: Tensor) -> tuple[Tensor, Tensor]:
        """Takes a vector. Also returns which of its values are not null."""
        exact, *loose = self._lookups[column["name"]]
        if column.get("is_number"):
            is_whole = (values == tf.floor(values)) & (tf.abs(values) <= LARGEST_EXACT)
            whole = tf.cast(tf.where(is_whole, values, 2.0 * LARGEST_EXACT), "int64")
            values = tf.where(tf.math.is_nan(values), np.int64(NULL_IDS["int64"]), whole)
        if values.dtype == tf.string:
            tokens = self._normalizer.tokens(values, "is_lenient" in column)
            ids, is_present = exact.lookup(tokens), tokens != ""
            for table in loose:
                folded = rewrite(self._normalizer.fold(tokens), spelling.LOOSE_RULES)
                ids = tf.where(ids > 0, ids, table.lookup(folded))
        else:
            ids = exact.lookup(tf.bitcast(values, tf.int64))
            is_present = values != tf.constant(NULL_IDS[values.dtype.name], values.dtype)
        return ids + self._encoder.first_id[column["name"]], is_present

    def _items(self, column: Column, values: Tensor) -> Tensor:
        flat = self._ids(column, tf.reshape(values, [-1]))
        ids, is_present = (tf.reshape(part, tf.shape(values)) for part in flat)
        kept = tf.ragged.boolean_mask(ids, is_present)[:, -column["length"] :]
        return kept.to_tensor(PADDING, shape=[None, self._encoder.list_length])

    def _words(self, column: Column, values: Tensor) -> Tensor:
        texts = self._normalizer.fold(self._normalizer.tokens(values, True))
        rules = [(f"[{words.SEPARATORS}]", " "), (f"([{words.SINGLES}])", r" \1 ")]
        found = tf.strings.split(rewrite(texts, rules))[:, : column["length"]]
        letters = tf.strings.unicode_decode(found.values, "UTF-8")
        hashes = words.hashed(tf.cast(letters.to_tensor(shape=[None, words.LETTERS]), "int64"))
        ids = tf.cast(hashes % column["buckets"], "int32") + self._encoder.first_id[column["name"]]
        return found.with_values(ids).to_tensor(PADDING, shape=[None, self._encoder.text_length])


def _numbers(column: Column, values: Tensor) -> Tensor:
    if column["kind"] == "vector":
        return values
    parts = calendar(values) if column["kind"] == "datetime" else [values]
    return tf.cast(tf.stack(parts, axis=1), "float32")


def _id_dtype(column: Column) -> str:
    """The first type that holds every known id, and a null besides."""
    tokens = [token for token in column["tokens"] if token]
    if column["is_integer"] and all(re.fullmatch(r"-?\d+", token) for token in tokens):
        ids = set(map(int, tokens))
        for dtype, null in NULL_IDS.items():
            limits = np.iinfo(dtype)
            if null not in ids and all(limits.min <= value <= limits.max for value in ids):
                return dtype
    return "string"


def _spec(column: Column) -> tf.TensorSpec:
    kind = column["kind"]
    if kind == "vector":
        return tf.TensorSpec([None, len(column["bins"])], "float32")
    dtypes = {"number": "float32", "datetime": "float64", "text": "string"}
    shape = [None, None] if kind == "list" else [None]
    return tf.TensorSpec(shape, dtypes.get(kind) or _id_dtype(column))

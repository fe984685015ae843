"""A SavedModel that takes a table's raw columns, built from the saved description."""

import unicodedata
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from mtl_keras.naming import layer_name
from mtl_keras.tables.columns import SPELLING_RULES, calendar
from mtl_keras.tables.encoding import PADDING, Column
from mtl_keras.types import Tensor

NULL_ID = tf.int64.min
"""Stands for a null, or for padding, among integer ids."""


class RawColumns:
    """`Encoder.encode` in TensorFlow operations.

    Attributes:
        signature: What each column is passed as.
        outputs: The names of the model inputs that it makes.
        resources: The lookup tables, which the SavedModel must track.
    """

    def __init__(self, encoding: Any) -> None:
        self._encoding, self._encoder = encoding, encoding.encoder
        self.signature = {
            str(c["name"]): _spec(c) for c in self._encoder.columns if not c.get("is_number")
        }
        self._lookups = {
            c["name"]: _lookup(c["tokens"]) for c in self._encoder.columns if "tokens" in c
        }
        self.outputs = [encoding.input_name(group) for group in self._encoder.shapes]
        self.resources = list(self._lookups.values())

    def __call__(self, raw: Mapping[str, Tensor]) -> dict[str, Tensor]:
        def read(
            columns: Sequence[Column], one: Callable[[Column, Tensor], list[Tensor]]
        ) -> list[Tensor]:
            return [part for column in columns for part in one(column, raw[str(column["name"])])]

        parts = {
            "numbers": read(self._encoder.numbers, _numbers),
            "categories": read(self._encoder.categories, self._ids),
            "lists": read(self._encoder.lists, self._padded),
        }
        return {
            self._encoding.input_name(g): tf.stack(parts[g], axis=1) for g in self._encoder.shapes
        }

    def _ids(self, column: Column, values: Tensor) -> list[Tensor]:
        tokens = values
        if column.get("is_number"):
            tokens = tf.where(tf.math.is_nan(values), "", tf.strings.as_string(values))
        elif column["is_integer"]:
            tokens = tf.where(values == NULL_ID, "", tf.strings.as_string(values))
        for pattern, rewrite in SPELLING_RULES:
            tokens = tf.strings.regex_replace(tokens, pattern, rewrite)
        return [
            self._lookups[column["name"]].lookup(tokens) + self._encoder.unknown_id[column["name"]]
        ]

    def _padded(self, column: Column, values: Tensor) -> list[Tensor]:
        present = values != (NULL_ID if column["is_integer"] else "")
        ids = tf.ragged.boolean_mask(self._ids(column, values)[0], present)[:, -column["length"] :]
        return [ids.to_tensor(PADDING, shape=[None, self._encoder.list_length])]


def _lookup(tokens: Sequence[str]) -> tf.lookup.StaticHashTable:
    """Counts tokens from 1. TensorFlow cannot compose accents, so both spellings are listed."""
    ids = {
        unicodedata.normalize(form, token): i
        for i, token in enumerate(tokens, 1)
        for form in ("NFC", "NFD")
    }
    return tf.lookup.StaticHashTable(
        tf.lookup.KeyValueTensorInitializer(list(ids), list(ids.values())), 0
    )


def _numbers(column: Column, values: Tensor) -> list[Tensor]:
    parts = calendar(values) if column["kind"] == "datetime" else [values]
    return [tf.cast(part, "float32") for part in parts]


def _spec(column: Column) -> tf.TensorSpec:
    by_kind = {"number": "float32", "datetime": "float64"}
    dtype = by_kind.get(column["kind"]) or ("int64" if column["is_integer"] else "string")
    shape = [None, None] if column["kind"] == "list" else [None]
    return tf.TensorSpec(shape, dtype, name=layer_name(str(column["name"])))

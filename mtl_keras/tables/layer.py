"""The layer that holds a table's encoding inside the model."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import pandas as pd
from keras import ops

from mtl_keras import checks
from mtl_keras.layers.base import Layer
from mtl_keras.saving import register
from mtl_keras.tables.encoding import PADDING, Encoder, plain_name
from mtl_keras.types import Tensor

# A few unknown values are no sign of a mistake, nor are many where rare values are usual.
_FEWEST_UNKNOWN, _MOSTLY_UNKNOWN, _USUALLY_KNOWN = 10, 0.9, 0.5


@register
class TableEncoding(Layer):
    """Takes a list of the encoder's arrays, spreads the numbers over bins, and hands the ids on.

    A number becomes one value for each bin: 0 below the bin, 1 above it, and linear within, less
    its mean in training (Gorishniy et al. 2022, "On Embeddings for Numerical Features in Tabular
    Deep Learning"). So skew and outliers cannot swamp other columns. A null gives all zeros, and
    sets a flag if the column had nulls in training. The values are scaled by 2 / sqrt(bins), so
    that a number with many bins does not outweigh the rest.

    Args:
        description: The columns, as JSON; see `mtl_keras.tables.encoding`.
        summary: The rows of `model.columns`, as JSON. By default, what the description tells.
    """

    def __init__(self, description: str, summary: str = "", **kwargs: Any) -> None:
        kwargs.setdefault("dtype", "float32")
        super().__init__(**kwargs)
        self.description, self.summary = description, summary
        self.encoder = Encoder(json.loads(description))
        numbers = [bins for column in self.encoder.numbers for bins in column["bins"]]
        table = [
            (source, low, high - low, mean, _scale(bins))
            for source, bins in enumerate(numbers)
            for low, high, mean in zip(
                bins["edges"], bins["edges"][1:], bins["means"], strict=False
            )
        ]
        constants = np.array(table, "float32").reshape(-1, 5).T
        self._sources, self._bins = constants[0].astype("int32"), constants[1:].copy()
        self._flagged = np.flatnonzero([bins["had_nulls"] for bins in numbers]).astype("int32")
        self.built = True

    def input_name(self, group: str) -> str:
        return f"{self.name}_{group}"

    def make_inputs(self) -> list[Tensor]:
        return [
            keras.Input(
                shape,
                dtype="float32" if group == "numbers" else "int32",
                name=self.input_name(group),
            )
            for group, shape in self.encoder.shapes.items()
        ]

    def read_table(self, frame: pd.DataFrame) -> dict[str, np.ndarray]:
        """What `fit` and `predict` call to turn a table into the model's inputs."""
        encoded = self.encoder.encode(frame)
        self._warn_of_unknown({k: v[:: len(frame) // 1000 + 1] for k, v in encoded.items()})
        return {self.input_name(group): values for group, values in encoded.items()}

    def list_columns(self) -> list[dict[str, Any]]:
        """What became of each column of the table that the encoding was learned from."""
        if self.summary:
            return [{**row, "name": plain_name(row["name"])} for row in json.loads(self.summary)]
        columns = (column for column in self.encoder.columns if not column.get("is_number"))
        return [{"name": c["name"], "kind": c["kind"], "reason": ""} for c in columns]

    def fingerprints(self) -> dict[str, str]:
        """For each column, a digest of all that gives the weights their meaning."""
        digests: dict[str, str] = {}
        for column in self.encoder.columns:
            name = str(column["name"])
            meaning = [column.get(key) for key in ("kind", "bins", "tokens", "buckets")]
            text = digests.get(name, "") + json.dumps(meaning, sort_keys=True)
            digests[name] = hashlib.sha256(text.encode()).hexdigest()[:16]
        return digests

    def raw_columns(self) -> Any:
        """What `export` calls to get the same step in TensorFlow operations."""
        from mtl_keras.tables.serving import RawColumns  # Loads TensorFlow on any backend.

        return RawColumns(self)

    def call(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        if not self.encoder.numbers:
            return list(inputs)
        numbers, parts = inputs[0], []
        if self._sources.size:
            # With a row for each bin, whole rows are copied, which is several times as fast.
            spread = ops.take(ops.transpose(numbers), self._sources, axis=0)
            lows, widths, means, scales = map(ops.convert_to_tensor, self._bins[..., None])
            filled = ops.clip((spread - lows) / widths, 0.0, 1.0) - means
            parts.append(ops.transpose(ops.where(ops.isnan(spread), 0.0, filled * scales)))
        if self._flagged.size:
            parts.append(ops.cast(ops.isnan(ops.take(numbers, self._flagged, axis=1)), "float32"))
        return [ops.concatenate(parts, axis=1), *inputs[1:]]

    def compute_output_spec(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        outputs = [keras.KerasTensor(x.shape, x.dtype) for x in inputs]
        if self.encoder.numbers:
            outputs[0] = keras.KerasTensor((None, self._sources.size + self._flagged.size))
        return outputs

    def _warn_of_unknown(self, sample: dict[str, np.ndarray]) -> None:
        encoder, strange = self.encoder, []
        for group, columns in (("categories", encoder.categories), ("lists", encoder.lists)):
            for index, column in enumerate(columns):
                if "tokens" in column and not column.get("is_number"):
                    ids = sample[group][:, index]
                    ids = ids[ids != PADDING] if group == "lists" else ids
                    unknown = np.count_nonzero(ids == encoder.first_id[column["name"]])
                    if unknown >= max(_MOSTLY_UNKNOWN * len(ids), _FEWEST_UNKNOWN):
                        strange.append(column)
        rare = {row["name"]: row.get("rare", 0) for row in self.list_columns()} if strange else {}
        for column in (column for column in strange if rare[column["name"]] < _USUALLY_KNOWN):
            name = column["name"]
            checks.warn(
                f"Column {name!r} is almost wholly unknown to the model, which knows values such "
                f"as {column['tokens'][:3]}. Unless its values are new, spell them as in training."
            )


@register
class ListMean(Layer):
    """Takes `[vectors, ids]` and averages each list's vectors. An empty list gives zeros."""

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        total, count = _sum_and_count(*inputs)
        return total / count


@register
class WordSum(Layer):
    """Takes `[vectors, ids]` and sums each text's vectors, scaled as if it had nine words.

    Under a mean, one telling word among many moves the result too little to be learned soon.
    """

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        total, count = _sum_and_count(*inputs)
        return total * ops.sqrt(9 / count)


def _scale(bins: dict[str, Any]) -> float:
    return bins.get("scale", min(1, 2 / len(bins["means"]) ** 0.5))


def _sum_and_count(vectors: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    present = ops.cast(ops.not_equal(ids, PADDING), vectors.dtype)[..., None]
    return ops.sum(vectors * present, axis=2), ops.maximum(ops.sum(present, axis=2), 1)

"""The layer that holds a table's encoding inside the model."""

import json
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import pandas as pd
from keras import ops

from mtl_keras.layers.base import Layer
from mtl_keras.saving import register
from mtl_keras.tables.encoding import PADDING, Encoder
from mtl_keras.types import Tensor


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
    """

    def __init__(self, description: str, **kwargs: Any) -> None:
        kwargs.setdefault("dtype", "float32")
        super().__init__(**kwargs)
        self.description = description
        self.encoder = Encoder(json.loads(description))
        numbers = [bins for column in self.encoder.numbers for bins in column["bins"]]
        table = [
            (source, low, high - low, mean, min(1, 2 / len(bins["means"]) ** 0.5))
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
        return {self.input_name(group): v for group, v in self.encoder.encode(frame).items()}

    def raw_columns(self) -> Any:
        """What `export` calls to get the same step in TensorFlow operations."""
        from mtl_keras.tables.serving import RawColumns  # Loads TensorFlow on any backend.

        return RawColumns(self)

    def call(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        if not self.encoder.numbers:
            return list(inputs)
        numbers, parts = inputs[0], []
        if self._sources.size:
            spread = ops.take(numbers, self._sources, axis=1)
            lows, widths, means, scales = map(ops.convert_to_tensor, self._bins)
            filled = ops.clip((spread - lows) / widths, 0.0, 1.0) - means
            parts.append(ops.where(ops.isnan(spread), 0.0, filled * scales))
        if self._flagged.size:
            parts.append(ops.cast(ops.isnan(ops.take(numbers, self._flagged, axis=1)), "float32"))
        return [ops.concatenate(parts, axis=1), *inputs[1:]]

    def compute_output_spec(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        outputs = [keras.KerasTensor(x.shape, x.dtype) for x in inputs]
        if self.encoder.numbers:
            outputs[0] = keras.KerasTensor((None, self._sources.size + self._flagged.size))
        return outputs


@register
class ListMean(Layer):
    """Takes `[vectors, ids]` and averages each list's vectors. An empty list gives zeros."""

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        vectors, ids = inputs
        present = ops.cast(ops.not_equal(ids, PADDING), vectors.dtype)[..., None]
        return ops.sum(vectors * present, axis=2) / ops.maximum(ops.sum(present, axis=2), 1)

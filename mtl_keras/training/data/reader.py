"""Turns what a user passes for some rows into what the step takes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras

from mtl_keras import frames
from mtl_keras.training.data.columns import read_weights
from mtl_keras.training.data.inputs import by_input, count_rows
from mtl_keras.training.data.label_values import as_array
from mtl_keras.training.data.labels import ByTask, LabelReader
from mtl_keras.training.graph.graph import Value
from mtl_keras.training.structure import Structure

Check = Callable[[ByTask, ByTask | None, Mapping[Value, Any]], None]
"""Takes labels, weights and the inputs that mark padding, and raises if they cannot be used."""


class Reader:
    """Reads tables and labels, and checks them.

    Attributes:
        checks: They run on all labels that are read.
        error: What went wrong in a stream. Backends wrap such errors past recognition.
    """

    def __init__(
        self,
        structure: Structure,
        labels: LabelReader,
        padding_inputs: Sequence[Value] = (),
        checks: Sequence[Check] = (),
    ) -> None:
        self.structure, self.labels, self._padding_inputs = structure, labels, padding_inputs
        self.checks = list(checks)
        self.error: Exception | None = None

    def read(self, batch: Any) -> tuple[Any, ...]:
        """Maps `x`, `(x, y)` or `(x, y, sample_weight)` to `(x, y)` or `(x, y, sample_weight)`."""
        return self.add_labels(*self.read_inputs(batch))

    def read_inputs(self, batch: Any) -> tuple[Any, Any, Any]:
        """`x` as the network takes it, with the labels and weights still to be read."""
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        try:
            x = frames.to_pandas(x)
            sample_weight = read_weights(sample_weight, x)
            x, y = self.structure.read_inputs(x, y)
        except ValueError as error:
            self.error = error
            raise
        return x, y, sample_weight

    def add_labels(self, x: Any, y: Any, sample_weight: Any) -> tuple[Any, ...]:
        return x, *self.read_labels(y, sample_weight, self.padding(x), count_rows(x))

    def padding(self, x: Any) -> list[Any]:
        """The part of `x` that `read_labels` needs."""
        arrays = by_input(self.structure.graph, x) if self._padding_inputs else {}
        return [arrays.get(value) for value in self._padding_inputs]

    def read_labels(
        self, y: Any, sample_weight: Any, padding: Sequence[Any], rows: int | None = None
    ) -> tuple[ByTask, ...]:
        """The labels, and then the weights if there are any."""
        try:
            labels, weights = self.labels.read(y, sample_weight, rows)
            marks = dict(zip(self._padding_inputs, map(as_array, padding), strict=True))
            for check in self.checks:
                check(labels, weights, marks)
        except ValueError as error:
            self.error = error
            raise
        return (labels,) if weights is None else (labels, weights)

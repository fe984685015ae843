"""Names for the types that Keras leaves open."""

from typing import Any

type Tensor = Any
"""A tensor of the active backend, or a symbolic `keras.KerasTensor`."""

type Shape = tuple[int | None, ...]

type Logs = dict[str, Tensor]

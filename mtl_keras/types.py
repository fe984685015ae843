"""Names for the types that Keras leaves open."""

from typing import Any, TypeAlias

Tensor: TypeAlias = Any
"""A tensor of the active backend, or a symbolic `keras.KerasTensor`."""

Shape: TypeAlias = tuple[int | None, ...]

Logs: TypeAlias = dict[str, Tensor]

"""A table's gradient that holds only some rows: TensorFlow's `IndexedSlices`, or `Rows` on JAX."""

from typing import Any, NamedTuple

from keras import ops

from mtl_keras.types import Shape, Tensor


class Rows(NamedTuple):
    """It has the fields of `IndexedSlices`. A row may come more than once."""

    values: Tensor
    indices: Tensor
    dense_shape: Shape


def is_sparse(gradient: Any) -> bool:
    return hasattr(gradient, "dense_shape")


def with_rows(table: Any, gradient: Any, values: Tensor) -> Any:
    """What an optimizer assigns to a table, so that the rows of `gradient` get these values."""
    if isinstance(gradient, Rows):
        return ops.scatter_update(table.value, gradient.indices[:, None], values)
    return type(gradient)(values, gradient.indices)

"""Which calls are known to treat each row of a batch alone."""

import math
from collections.abc import Sequence
from typing import Any

import keras

from mtl_keras import keras_internals
from mtl_keras.layers.head import LinkedHead
from mtl_keras.saving import is_known
from mtl_keras.training.graph.graph import Call, Value

_ELEMENTWISE_OPERATIONS = (
    *("Add", "Subtract", "Multiply", "Divide", "TrueDivide", "Abs", "Absolute"),
    *("Cast", "Sigmoid", "StopGradient"),
)
_OPERATIONS_ON_AXES = ("Stack", "Concatenate", "Mean", "Sum")


def entries(tensor: Any, rows: int | None = None) -> int:
    """Its size. An axis of unknown length counts as 256, or the first as `rows`."""
    shape = tuple(tensor.shape)
    return math.prod(n or (axis == 0 and rows) or 256 for axis, n in enumerate(shape))


def keeps_rows(call: Call) -> bool:
    """Whether each output has a row for each row of the inputs."""
    operation, name = call.operation, type(call.operation).__name__
    if not all(map(_runs_known_code, keras_internals.parts(operation))):
        return False
    ranks = [len(value.symbol.shape) for value in (*call.inputs, *call.outputs)]
    axes = keras.tree.flatten(getattr(operation, "axis", -1))
    on_rows = any(axis in (0, None, -max(ranks)) for axis in axes)
    if isinstance(operation, keras.Layer):
        return not on_rows
    if name in _ELEMENTWISE_OPERATIONS:
        return len(set(ranks)) == 1
    return name in _OPERATIONS_ON_AXES and not on_rows


def row_origins(calls: Sequence[Call]) -> dict[Value, frozenset[Value]]:
    """For each output, the values at which its number of rows was last set.

    Two values with the same ones have equally many rows. A model input is its own origin.
    """
    origins: dict[Value, frozenset[Value]] = {}
    for call in calls:
        origins |= {value: frozenset([value]) for value in call.inputs if value not in origins}
        inherited = frozenset[Value]().union(*(origins[value] for value in call.inputs))
        keeps = keeps_rows(call)
        origins |= {value: inherited if keeps else frozenset([value]) for value in call.outputs}
    return origins


def _runs_known_code(part: Any) -> bool:
    if not isinstance(part, keras.Layer):
        return is_known(part)
    # Keras's other layers are models, and wrappers of code from JAX and PyTorch.
    is_plain = part.__module__.startswith("mtl_keras.") or ".layers." in part.__module__
    code = part.task if isinstance(part, LinkedHead) else getattr(part, "activation", None)
    has_own_code = not (code is None or isinstance(code, str) or is_known(code))
    return (
        is_known(part) and is_plain and not (has_own_code or isinstance(part, keras.layers.Lambda))
    )

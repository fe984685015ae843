"""Builds a graph again, with some of its layers replaced."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras

from mtl_keras.training.graph.graph import Call, Value
from mtl_keras.types import Tensor


def replay(
    calls: Iterable[Call],
    symbols: dict[Value, Tensor],
    rebuild: Callable[[Call, dict[Value, Tensor]], Any],
) -> dict[Value, Tensor]:
    """Adds what `rebuild` makes of each call to `symbols`, the new tensor for each value."""
    for call in calls:
        symbols.update(zip(call.outputs, keras.tree.flatten(rebuild(call, symbols)), strict=True))
    return symbols


def call_like(call: Call, operation: Any, inputs: Sequence[Tensor]) -> Any:
    """Calls `operation` with the call's arguments, on other tensors."""
    args, kwargs = call.node.arguments_with(inputs)
    return operation(*args, **kwargs)

"""Builds a graph again, with some of its layers replaced."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras

from mtl_keras.training.graph import Step, Value
from mtl_keras.types import Tensor


def replay(
    steps: Iterable[Step],
    symbols: dict[Value, Tensor],
    rebuild: Callable[[Step, dict[Value, Tensor]], Any],
) -> dict[Value, Tensor]:
    """Adds what `rebuild` makes of each step to `symbols`, the new tensor for each value."""
    for step in steps:
        symbols.update(zip(step.outputs, keras.tree.flatten(rebuild(step, symbols)), strict=True))
    return symbols


def call_like(step: Step, operation: Any, inputs: Sequence[Tensor]) -> Any:
    """Calls `operation` with the step's arguments, on other tensors."""
    originals = map(id, step.arguments.keras_tensors)
    args, kwargs = step.arguments.fill_in(dict(zip(originals, inputs, strict=True)))
    return operation(*args, **kwargs)

"""Argument checks. Each returns the value, or raises an error naming it and the fix."""

import inspect
import math
import numbers
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

# Far above real use, and low enough that a mistyped size is refused before it runs for hours.
MOST_COPIES = 1024  # Experts, blocks, agents or seeds.
MOST_LEVELS = 128  # Also sub-networks, whose connections grow with the square of their number.
MOST_UNITS = 100_000
MOST_CLASSES = 10_000_000
MOST_ROWS = 100_000_000  # Also steps.


def warn(message: str) -> None:
    """Warns at the user's own line, however deep in this package or in Keras the cause lies."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(("mtl_keras.", "keras.")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)


def whole_number(argument: str, value: Any, minimum: int = 1, maximum: float = math.inf) -> int:
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_whole or value < minimum:
        raise ValueError(
            f"`{argument}` must be a whole number, {minimum} or more. Received: {value!r}."
        )
    if value > maximum:
        raise ValueError(f"`{argument}` must be at most {maximum:,}. Received: {value!r}.")
    return int(value)


def number(
    argument: str, value: Any, minimum: float = -math.inf, maximum: float = math.inf
) -> float:
    is_number = isinstance(value, numbers.Real) and math.isfinite(value)
    if not (is_number and minimum <= value <= maximum):
        rule = "a finite number"
        if math.isfinite(maximum):
            rule = f"a number from {minimum:g} to {maximum:g}"
        elif math.isfinite(minimum):
            rule += f", {minimum:g} or more"
        raise ValueError(f"`{argument}` must be {rule}. Received: {value!r}.")
    return float(value)


def positive(argument: str, value: Any) -> float:
    if number(argument, value) <= 0:
        raise ValueError(f"`{argument}` must be above 0. Received: {value!r}.")
    return float(value)


def one_of[T](argument: str, value: T, options: Iterable[Any]) -> T:
    options = list(options)
    if value not in options:
        raise ValueError(f"`{argument}` must be one of {options}. Received: {value!r}.")
    return value


def task_names(argument: str, given: Iterable[Any], names: Sequence[str]) -> None:
    unknown = [name for name in given if name not in names]
    if unknown:
        raise ValueError(
            f"`{argument}` names {unknown}, but there is no such task. Use one of {list(names)}."
        )


def by_task(argument: str, value: Any, names: Sequence[str]) -> dict[str, Any]:
    """Reads a dict by task, a list in the tasks' order, or one value for all of them."""
    if value is None:
        return {}
    if isinstance(value, Mapping):
        task_names(argument, value, names)
        return {name: value[name] for name in names if name in value}
    if isinstance(value, list | tuple):
        if len(value) != len(names):
            raise ValueError(
                f"`{argument}` is a list of {len(value)}, but the tasks are {list(names)}. "
                "Give one entry for each task in that order, or a dict by task name."
            )
        return dict(zip(names, value, strict=True))
    return dict.fromkeys(names, value)

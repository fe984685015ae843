"""Schedules: train one task a step instead of all of them jointly."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

from keras import ops

from mtl_keras import checks
from mtl_keras.saving import constructor_arguments, register
from mtl_keras.types import Tensor

_MOST_ROUNDS = 100_000


class Schedule:
    """Repeats a cycle of turns for ever. A subclass writes `turns`."""

    def turns(self, names: Sequence[str]) -> list[tuple[str, int]]:
        """One cycle, as (task name, number of steps) pairs."""
        raise NotImplementedError

    def turn_at(self, step: Tensor, names: Sequence[str]) -> tuple[Tensor, Tensor]:
        """The position in `names` of the task whose turn it is at `step`, and the turn's length."""
        turns = self.turns(names)
        tasks = ops.convert_to_tensor([names.index(name) for name, _ in turns], "int32")
        lengths = ops.cast(ops.convert_to_tensor([length for _, length in turns]), step.dtype)
        ends = ops.cumsum(lengths)
        turn = ops.sum(ops.cast(ops.mod(step, ends[-1]) >= ends, "int32"))
        return ops.take(tasks, turn), ops.take(lengths, turn)

    def get_config(self) -> dict[str, Any]:
        return constructor_arguments(self)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config)


@register
class Alternating(Schedule):
    """Tasks take one step each in rounds, in their declared order.

    Args:
        every: For a task that should train less often, the number of rounds between its
            steps. `{"aux": 3}` gives main, aux, main, main, main, aux, and so on.
    """

    def __init__(self, every: Mapping[str, int] | None = None) -> None:
        if not isinstance(every, Mapping | None):
            raise ValueError(f"`every` must be a dict by task name. Received: {every!r}.")
        self.every = {k: checks.whole_number(f"every[{k!r}]", v) for k, v in (every or {}).items()}
        if math.lcm(*self.every.values()) > _MOST_ROUNDS:
            raise ValueError(
                f"`every` must repeat within {_MOST_ROUNDS:,} rounds. Received: {every!r}. Choose "
                "smaller numbers, or numbers with common factors."
            )

    def turns(self, names: Sequence[str]) -> list[tuple[str, int]]:
        checks.task_names("every", self.every, names)
        rounds = range(math.lcm(*self.every.values()))
        return [(name, 1) for r in rounds for name in names if r % self.every.get(name, 1) == 0]


@register
class Sequential(Schedule):
    """Tasks train one after another in their declared order, then the first starts again.

    Args:
        steps: Steps in each task's turn: one number, or a dict with every task.
    """

    def __init__(self, steps: int | Mapping[str, int]) -> None:
        self.steps = (
            {
                k: checks.whole_number(f"steps[{k!r}]", v, 1, checks.MOST_ROWS)
                for k, v in steps.items()
            }
            if isinstance(steps, Mapping)
            else checks.whole_number("steps", steps, 1, checks.MOST_ROWS)
        )

    def turns(self, names: Sequence[str]) -> list[tuple[str, int]]:
        steps = checks.by_task("steps", self.steps, names)
        if missing := [name for name in names if name not in steps]:
            raise ValueError(f"`steps` has no entry for {missing}. Give one for every task.")
        return list(steps.items())

"""Progressive layered extraction."""

from collections.abc import Sequence
from typing import Any

from mtl_keras import checks, layers
from mtl_keras.layers.copies import DenseBlocks, TaskUnits, Units
from mtl_keras.models.blocks import (
    TOWER,
    assemble,
    check,
    heads,
    mix,
    names_for,
    parallel,
    stack_experts,
    towers,
)
from mtl_keras.tasks import Task
from mtl_keras.training.model import MultiTaskModel
from mtl_keras.types import Tensor


def ple(
    x: Tensor,
    tasks: Sequence[Task],
    *,
    num_levels: int = 2,
    num_shared_experts: int = 2,
    num_task_experts: int = 1,
    expert_units: Units = (64,),
    tower_units: TaskUnits = TOWER,
    activation: Any = "relu",
    dropout: float = 0.0,
    normalization: str | None = None,
) -> MultiTaskModel:
    """Levels of shared and private experts. With `num_levels=1` it is CGC.

    At each level a task's gate mixes its own and the shared experts, and a shared gate mixes all
    of them for the next level's shared experts. Tang et al. 2020, "Progressive Layered Extraction".

    Args:
        num_shared_experts: At each level.
        num_task_experts: For each task at each level.
    """
    check(x, tasks)
    dense = DenseBlocks(activation, dropout, normalization)
    checks.whole_number("num_levels", num_levels, maximum=checks.MOST_LEVELS)
    checks.whole_number("num_shared_experts", num_shared_experts, maximum=checks.MOST_COPIES)
    checks.whole_number("num_task_experts", num_task_experts, minimum=0, maximum=checks.MOST_COPIES)
    streams, shared_stream = [x] * len(tasks), x
    for level in range(1, num_levels + 1):
        prefixes = names_for(tasks, f"level_{level}")
        groups = [(f"level_{level}", shared_stream, num_shared_experts)]
        groups += [(p, s, num_task_experts) for p, s in zip(prefixes, streams, strict=True)]
        shared, *private = _experts(groups, expert_units, dense)
        streams = [
            _gated(s, own + shared, p) for s, own, p in zip(streams, private, prefixes, strict=True)
        ]
        if level < num_levels:
            everyone = [expert for own in private for expert in own] + shared
            shared_stream = _gated(shared_stream, everyone, f"level_{level}")
    outputs = heads(towers(streams, tasks, tower_units, dense), tasks)
    return assemble(x, outputs, tasks, "ple" if num_levels > 1 else "cgc", representation=shared)


def _experts(
    groups: Sequence[tuple[str, Tensor, int]], units: Units, dense: DenseBlocks
) -> list[list[Tensor]]:
    """For each (name, input, count), that many experts. Made together, so that all differ."""
    names = [f"{name}_expert_{e + 1}" for name, _, count in groups for e in range(count)]
    inputs = [x for _, x, count in groups for _ in range(count)]
    experts = iter(parallel(inputs, "expert_units", units, names, dense))
    return [[next(experts) for _ in range(count)] for _, _, count in groups]


def _gated(x: Tensor, experts: Sequence[Tensor], prefix: str) -> Tensor:
    return mix(x, stack_experts(experts), layers.Gate(len(experts), name=f"{prefix}_gate"))

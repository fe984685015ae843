"""Mixtures of experts, with one gate or a gate for each task."""

from collections.abc import Sequence
from typing import Any

import keras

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


def moe(
    x: Tensor,
    tasks: Sequence[Task],
    *,
    num_experts: int = 4,
    expert_units: Units = (64, 32),
    tower_units: TaskUnits = TOWER,
    gate: str = "softmax",
    k: int = 2,
    activation: Any = "relu",
    dropout: float = 0.0,
    normalization: str | None = None,
    kernel_initializer: Any = "glorot_uniform",
) -> MultiTaskModel:
    """One gate mixes the experts for all tasks. Arguments are as for `mmoe`."""
    check(x, tasks)
    dense = DenseBlocks(activation, dropout, normalization)
    experts = _experts(x, num_experts, expert_units, dense, kernel_initializer)
    shared = mix(x, experts, _gate(gate, num_experts, k, "gate"))
    outputs = heads(towers([shared] * len(tasks), tasks, tower_units, dense), tasks)
    return assemble(x, outputs, tasks, "moe", representation=shared)


def mmoe(
    x: Tensor,
    tasks: Sequence[Task],
    *,
    num_experts: int = 4,
    expert_units: Units = (64, 32),
    tower_units: TaskUnits = TOWER,
    gate: str = "softmax",
    k: int = 2,
    activation: Any = "relu",
    dropout: float = 0.0,
    normalization: str | None = None,
    kernel_initializer: Any = "glorot_uniform",
) -> MultiTaskModel:
    """Shared experts, which each task mixes with its own gate.

    y_k = tower_k(sum_e softmax(W_k x)_e f_e(x)). Ma et al. 2018, "Modeling Task Relationships in
    Multi-task Learning with Multi-gate Mixture-of-Experts", equations 6 to 8.

    Args:
        expert_units: One expert's layers.
        gate: "softmax", or "dselect_k" for a sparse gate that settles on at most `k` experts.
        kernel_initializer: For the experts' dense layers. Each expert gets its own draw.

    Example:
        >>> tasks = [mtl.Task.binary("click"), mtl.Task.regression("spend")]
        >>> model = mtl.models.mmoe(keras.Input((10,)), tasks, num_experts=8)
        >>> model.gates(np.ones((5, 10)))["spend"].shape
        (5, 8)
    """
    check(x, tasks)
    dense = DenseBlocks(activation, dropout, normalization)
    experts = _experts(x, num_experts, expert_units, dense, kernel_initializer)
    mixtures = [mix(x, experts, _gate(gate, num_experts, k, n)) for n in names_for(tasks, "gate")]
    outputs = heads(towers(mixtures, tasks, tower_units, dense), tasks)
    return assemble(x, outputs, tasks, "mmoe", representation=experts)


def _experts(x: Tensor, count: int, units: Units, dense: DenseBlocks, initializer: Any) -> Tensor:
    names = [
        f"expert_{e + 1}"
        for e in range(checks.whole_number("num_experts", count, maximum=checks.MOST_COPIES))
    ]
    return stack_experts(
        parallel([x] * count, "expert_units", units, names, dense, kernel_initializer=initializer)
    )


def _gate(kind: str, num_experts: int, k: int, name: str) -> keras.Layer:
    if checks.one_of("gate", kind, ["softmax", "dselect_k"]) == "dselect_k":
        return layers.DSelectKGate(num_experts, k=k, name=name)
    return layers.Gate(num_experts, name=name)

"""Routing networks."""

from collections.abc import Sequence
from typing import Any

import keras

from mtl_keras import layers
from mtl_keras.layers.copies import DenseBlocks, TaskUnits, Units, blocks_of, make
from mtl_keras.models.blocks import assemble, check, heads, names_for, towers
from mtl_keras.tasks import Task
from mtl_keras.training.model import MultiTaskModel
from mtl_keras.types import Tensor


def routing(
    x: Tensor,
    tasks: Sequence[Task],
    task_ids: Tensor | None = None,
    *,
    block_units: Units = (64, 64, 64),
    num_blocks: int | None = None,
    repeats: int = 1,
    allow_pass: bool | None = None,
    tower_units: TaskUnits = (),
    activation: Any = "relu",
    dropout: float = 0.0,
    normalization: str | None = None,
    learner: str = "wpl",
    agents: str = "per_task",
    policy: str = "tabular",
    num_agents: int | None = None,
    rho: float = 0.0,
    gamma: float = 1.0,
    epsilon: float = 0.1,
    router_learning_rate: float | None = None,
) -> MultiTaskModel:
    """A router picks one block at each depth for each example, and learns from rewards.

    The reward is +1 or -1 for a class, and minus the loss for regression. Rosenbaum, Klinger and
    Riemer 2018, "Routing Networks: Adaptive Selection of Non-linear Functions for Multi-Task
    Learning".

    Args:
        task_ids: A symbolic integer tensor with each row's position in `tasks`. Each row then
            runs its own task's route only, and the other tasks' predictions for it are NaN.
        block_units: One block for each depth. Built layers are copied with their weights, so
            `block_units=stack.layers` turns an existing stack into a routed one.
        num_blocks: At each depth; by default as many as there are tasks.
        repeats: Passes through `block_units`. Above 1, depths share their blocks.
        allow_pass: Whether a row may skip a depth; by default wherever the widths allow.
        learner: "wpl", "reinforce", "q_learning" or "actor_critic".
        agents: "per_task", "single", or "dispatcher" for one more agent that picks among
            `num_agents` others (by default as many as there are tasks).
        policy: "tabular" learns one route for each agent; "approximator" reads the example.
        rho: The size of the reward for choosing a block that others use, from 0 to 1.
        gamma: The discount on later rewards.
        epsilon: How often Q-learning explores.
        router_learning_rate: 0.05 for WPL, and 0.01 with Adam for the others.
    """
    check(x, tasks)
    dense = DenseBlocks(activation, dropout, normalization)
    if task_ids is not None and not (
        isinstance(task_ids, keras.KerasTensor)
        and "int" in task_ids.dtype
        and task_ids.shape[1:] in ((), (1,))
    ):
        raise ValueError(
            "`task_ids` must be a symbolic tensor with one integer a row, such as "
            f"keras.Input((), dtype='int32', name='task_id'). Received: {task_ids!r}."
        )
    router = layers.Router(
        learner=learner,
        agents=agents,
        policy=policy,
        num_agents=num_agents,
        learning_rate=router_learning_rate,
        rho=rho,
        gamma=gamma,
        epsilon=epsilon,
    )
    blocks = _blocks(x, block_units, dense)
    routed = layers.Routing(
        [task.name for task in tasks],
        blocks,
        num_blocks=num_blocks,
        repeats=repeats,
        allow_pass=allow_pass,
        router=router,
        name="routed_blocks",
    )
    if task_ids is None:
        features = routed(x)
        outputs = heads(towers(features, tasks, tower_units, dense, ()), tasks)
        return assemble(x, outputs, tasks, "routing", representation=features)
    features = routed([x, task_ids])
    outputs = heads(towers([features] * len(tasks), tasks, tower_units, dense, ()), tasks)
    for index, (task, name) in enumerate(zip(tasks, names_for(tasks, "rows"), strict=True)):
        outputs[task.name] = layers.OwnRows(index, name=name)([outputs[task.name], task_ids])
    return assemble([x, task_ids], outputs, tasks, "routing", representation=features)


def _blocks(x: Tensor, units: Units, dense: DenseBlocks) -> list[keras.Layer]:
    """A dense block that keeps its width starts as the identity, so that it and PASS agree."""
    blocks = blocks_of("block_units", units)
    return [
        make(
            block,
            ["block"],
            dense,
            kernel_initializer="identity" if block == before else "glorot_uniform",
        )[0]
        for before, block in zip([x.shape[-1], *blocks], blocks, strict=False)
    ]

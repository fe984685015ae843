"""Models for binary tasks that happen in order, such as click, then purchase."""

import dataclasses
from collections.abc import Sequence
from typing import Any, cast

import keras

from mtl_keras import checks, layers
from mtl_keras.layers.copies import DenseBlocks, TaskUnits, Units
from mtl_keras.models.blocks import (
    apply,
    assemble,
    check,
    encoder_unless_trained,
    heads,
    towers,
)
from mtl_keras.naming import layer_name
from mtl_keras.tasks import Task
from mtl_keras.tasks.binary import Binary
from mtl_keras.training.model import MultiTaskModel
from mtl_keras.types import Tensor

_ESMM_TOWER, _AITM_TOWER = (64, 32), (128, 64, 32)


def esmm(
    x: Tensor,
    tasks: Sequence[Task],
    *,
    bottom_units: Units | None = None,
    tower_units: TaskUnits = _ESMM_TOWER,
    activation: Any = "relu",
    dropout: float = 0.0,
    normalization: str | None = None,
) -> MultiTaskModel:
    """Learns a conversion rate from all rows, not only from the clicked ones.

    Each task after the first predicts its probability given the task before, and trains through
    the product of the probabilities so far. That product is a further output, named like
    "click_and_conversion". Ma et al. 2018, "Entire Space Multi-Task Model".

    Args:
        tasks: Two or more binary tasks, in the order in which they happen.
        bottom_units: Shared layers after `x`. By default there are none if layers with weights
            come before `x`, and otherwise one of 64.
    """
    _check_funnel("esmm", x, tasks)
    dense = DenseBlocks(activation, dropout, normalization)
    chained = [tasks[0]]
    for task in cast(Sequence[Binary], tasks[1:]):
        if task.given not in (None, chained[-1].name):
            raise ValueError(
                f"In esmm, task {task.name!r} follows {chained[-1].name!r}, but it has "
                f"given={task.given!r}. Reorder `tasks`, or leave `given` out."
            )
        chained.append(dataclasses.replace(task, given=chained[-1].name, entire_space=True))
    shared = apply(x, "bottom_units", encoder_unless_trained(x, bottom_units), "bottom", dense)
    outputs = heads(towers([shared] * len(tasks), tasks, tower_units, dense, _ESMM_TOWER), tasks)
    joint = tasks[0].name
    for name in (task.name for task in tasks[1:]):
        factors, joint = [outputs[joint], outputs[name]], f"{joint}_and_{name}"
        if joint in outputs:
            raise ValueError(f"esmm has an output named {joint!r} of its own. Rename that task.")
        outputs[joint] = keras.layers.Multiply(name=layer_name(joint), dtype="float32")(factors)
    return assemble(x, outputs, chained, "esmm", representation=shared)


def aitm(
    x: Tensor,
    tasks: Sequence[Task],
    *,
    bottom_units: Units = (),
    tower_units: TaskUnits = _AITM_TOWER,
    order_penalty: float = 0.6,
    activation: Any = "relu",
    dropout: float = 0.0,
    normalization: str | None = None,
) -> MultiTaskModel:
    """Each task attends to what the task before it has learned.

    Every output is the probability of getting that far, over all rows. Xi et al. 2021, "Modeling
    the Sequential Dependence among Audience Multi-step Conversions with Multi-task Learning".

    Args:
        tasks: Two or more binary tasks, in the order in which they happen.
        order_penalty: The weight of the penalty for a step being likelier than the one before.
            It is left out for a task with `given`, whose probability is a conditional one.
    """
    _check_funnel("aitm", x, tasks)
    dense = DenseBlocks(activation, dropout, normalization)
    checks.number("order_penalty", order_penalty, minimum=0)
    shared = apply(x, "bottom_units", bottom_units, "bottom", dense)
    state, *later = towers([shared] * len(tasks), tasks, tower_units, dense, _AITM_TOWER)
    earlier = tasks[0].head(state)
    outputs = {tasks[0].name: earlier}
    for task, own in zip(tasks[1:], later, strict=True):
        state = layers.InformationTransfer(name=layer_name(task.name, "transfer"))([state, own])
        outputs[task.name] = probability = task.head(state)
        if order_penalty and task.given is None:
            penalty = layers.OrderPenalty(
                strength=order_penalty, name=layer_name(task.name, "order")
            )
            outputs[task.name] = penalty([probability, earlier])
        earlier = probability
    return assemble(x, outputs, tasks, "aitm", representation=shared)


def _check_funnel(builder: str, x: Tensor, tasks: Sequence[Task]) -> None:
    check(x, tasks)
    if len(tasks) < 2 or any(not isinstance(task, Binary) for task in tasks):
        raise ValueError(
            f"`tasks` for {builder} must be two or more binary tasks that happen in order. "
            f"Received: { {task.name: task.kind for task in tasks} }. For other tasks, use "
            "mtl.models.mmoe or cascade, with `given=` on the conditional ones."
        )

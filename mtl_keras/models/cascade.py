"""Tasks that read earlier tasks' estimates."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from mtl_keras.layers.copies import DenseBlocks, TaskUnits, Units
from mtl_keras.models.blocks import (
    TOWER,
    apply,
    assemble,
    check,
    run_stack,
    tower_layers,
)
from mtl_keras.naming import layer_name
from mtl_keras.tasks import Task
from mtl_keras.training.model import MultiTaskModel
from mtl_keras.types import Tensor


def cascade(
    x: Tensor,
    tasks: Sequence[Task],
    *,
    bottom_units: Units = (128, 64),
    tower_units: TaskUnits = TOWER,
    stop_gradient: bool = False,
    activation: Any = "relu",
    dropout: float = 0.0,
    normalization: str | None = None,
) -> MultiTaskModel:
    """A shared bottom, where each task's tower also reads the predictions of all earlier tasks.

    Towers read predictions, never labels, so training matches serving. A standardised target is
    passed on in standard units, and a kind with a link, such as a count, as its head's parameters.

    Args:
        stop_gradient: Keep later tasks' losses from changing the earlier towers.
    """
    check(x, tasks)
    dense = DenseBlocks(activation, dropout, normalization)
    shared = apply(x, "bottom_units", bottom_units, "bottom", dense)
    own_layers = tower_layers(tasks, tower_units, dense)
    known = [shared]
    outputs: dict[str, Tensor] = {}
    for task, layers in zip(tasks, own_layers, strict=True):
        features = (
            keras.layers.Concatenate(name=layer_name(task.name, "evidence"))(list(known))
            if outputs
            else shared
        )
        outputs[task.name], estimate = task.head(run_stack(layers, features), return_standard=True)
        known.append(ops.stop_gradient(estimate) if stop_gradient else estimate)
    return assemble(x, outputs, tasks, "cascade", representation=shared)

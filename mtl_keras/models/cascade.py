"""Tasks that read earlier tasks' estimates."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from mtl_keras.layers.copies import Units
from mtl_keras.models.blocks import apply, assemble, check, names_for, run_stack, stacks
from mtl_keras.naming import layer_name
from mtl_keras.tasks import Task
from mtl_keras.training.model import MultiTaskModel
from mtl_keras.types import Tensor


def cascade(
    x: Tensor,
    tasks: Sequence[Task],
    *,
    bottom_units: Units = (128, 64),
    tower_units: Units = (32,),
    stop_gradient: bool = False,
    activation: Any = "relu",
) -> MultiTaskModel:
    """A shared bottom, where each task's tower also reads the predictions of all earlier tasks.

    Towers read predictions, never labels, so training matches serving. A standardised target is
    passed on in standard units.

    Args:
        stop_gradient: Keep later tasks' losses from changing the earlier towers.
    """
    check(x, tasks)
    shared = apply(x, "bottom_units", bottom_units, "bottom", activation=activation)
    own_layers = stacks(
        "tower_units", tower_units, names_for(tasks, "tower"), activation=activation
    )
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

"""Hard parameter sharing."""

from collections.abc import Sequence
from typing import Any

from mtl_keras.layers.copies import DenseBlocks, TaskUnits, Units
from mtl_keras.models.blocks import (
    TOWER,
    apply,
    assemble,
    check,
    heads,
    towers,
)
from mtl_keras.tasks import Task
from mtl_keras.training.model import MultiTaskModel
from mtl_keras.types import Tensor


def shared_bottom(
    x: Tensor,
    tasks: Sequence[Task],
    *,
    bottom_units: Units = (128, 64),
    tower_units: TaskUnits = TOWER,
    activation: Any = "relu",
    dropout: float = 0.0,
    normalization: str | None = None,
) -> MultiTaskModel:
    """One shared network, then a tower for each task. Caruana 1997, "Multitask Learning".

    Args:
        x: Any symbolic tensor. The model's inputs are those that it descends from.
        tasks: One or more `mtl.Task`s.
        bottom_units: The shared layers. Like every `*_units`, it lists widths of dense layers,
            layers or models, or functions that return one. An empty tuple means none.
        tower_units: Each task's own layers, before its head. In every builder it may be a dict by
            task, where a task that is left out gets the default.
        activation: That of the dense blocks, which are those that are given as widths.
        dropout: The rate of a `Dropout` at the end of each dense block.
        normalization: "batch" or "layer", to normalise each dense block before its activation.

    Example:
        >>> tasks = [mtl.Task.binary("click"), mtl.Task.regression("spend")]
        >>> model = mtl.models.shared_bottom(keras.Input((10,)), tasks, bottom_units=(16,))
        >>> [tuple(weight.shape) for weight in model.shared_weights]
        [(10, 16), (16,)]
    """
    check(x, tasks)
    dense = DenseBlocks(activation, dropout, normalization)
    shared = apply(x, "bottom_units", bottom_units, "bottom", dense)
    outputs = heads(towers([shared] * len(tasks), tasks, tower_units, dense), tasks)
    return assemble(x, outputs, tasks, "shared_bottom", representation=shared)

"""A main task helped by auxiliary ones."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras

from mtl_keras.layers.copies import DenseBlocks, TaskUnits, Units
from mtl_keras.models.blocks import (
    apply,
    assemble,
    check,
    encoder_unless_trained,
    heads,
    towers,
)
from mtl_keras.tasks import Task
from mtl_keras.training.model import MultiTaskModel
from mtl_keras.types import Tensor

_MAIN_TOWER = (64, 64, 64)


def main_auxiliary(
    x: Tensor,
    tasks: Sequence[Task],
    *,
    auxiliary_input: Tensor | None = None,
    encoder_units: Units | None = None,
    tower_units: TaskUnits = _MAIN_TOWER,
    activation: Any = "relu",
    dropout: float = 0.0,
    normalization: str | None = None,
) -> MultiTaskModel:
    """The first task gets a deep tower. The others read the encoder directly, and so train it.

    Args:
        auxiliary_input: A tensor that is joined to the encoding for the main task only.
        encoder_units: Shared layers after `x`. By default there are none if layers with weights
            come before `x`, and otherwise one of 64.
        tower_units: The main task's layers. A dict by task can give the others towers too.

    Example:
        >>> words = keras.Input((100,), dtype="int32", name="main_input")
        >>> encoded = keras.layers.LSTM(32)(keras.layers.Embedding(10000, 512)(words))
        >>> tasks = [mtl.Task.binary("main_output"), mtl.Task.binary("aux_output")]
        >>> extra = keras.Input((5,), name="aux_input")
        >>> mtl.models.main_auxiliary(encoded, tasks, auxiliary_input=extra).count_params()
        5200610
    """
    check(x, tasks)
    dense = DenseBlocks(activation, dropout, normalization)
    units = encoder_unless_trained(x, encoder_units)
    encoded = main = apply(x, "encoder_units", units, "encoder", dense)
    if auxiliary_input is not None:
        check(auxiliary_input, tasks, "auxiliary_input")
        main = keras.layers.Concatenate(name="joined")([encoded, auxiliary_input])
    own = tower_units if isinstance(tower_units, Mapping) else {tasks[0].name: tower_units}
    inputs = [main] + [encoded] * (len(tasks) - 1)
    features = towers(inputs, tasks, {tasks[0].name: _MAIN_TOWER, **own}, dense, default=())
    return assemble(main, heads(features, tasks), tasks, "main_auxiliary", representation=encoded)

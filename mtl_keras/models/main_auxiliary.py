"""A main task helped by auxiliary ones."""

from collections.abc import Sequence
from typing import Any

import keras

from mtl_keras.layers.copies import Units
from mtl_keras.models.blocks import apply, assemble, check, encoder_unless_trained, heads, towers
from mtl_keras.tasks import Task
from mtl_keras.training.model import MultiTaskModel
from mtl_keras.types import Tensor


def main_auxiliary(
    x: Tensor,
    tasks: Sequence[Task],
    *,
    auxiliary_input: Tensor | None = None,
    encoder_units: Units | None = None,
    tower_units: Units = (64, 64, 64),
    activation: Any = "relu",
) -> MultiTaskModel:
    """The first task gets a deep tower. The others read the encoder directly, and so train it.

    Args:
        auxiliary_input: A tensor that is joined to the encoding for the main task only.
        encoder_units: Shared layers after `x`. By default there are none if layers with weights
            come before `x`, and otherwise one of 64.
        tower_units: The main task's layers.

    Example:
        >>> words = keras.Input((100,), dtype="int32", name="main_input")
        >>> encoded = keras.layers.LSTM(32)(keras.layers.Embedding(10000, 512)(words))
        >>> tasks = [mtl.Task.binary("main_output"), mtl.Task.binary("aux_output")]
        >>> extra = keras.Input((5,), name="aux_input")
        >>> mtl.models.main_auxiliary(encoded, tasks, auxiliary_input=extra).count_params()
        5200610
    """
    check(x, tasks)
    units = encoder_unless_trained(x, encoder_units)
    encoded = main = apply(x, "encoder_units", units, "encoder", activation=activation)
    if auxiliary_input is not None:
        check(auxiliary_input, tasks, "auxiliary_input")
        main = keras.layers.Concatenate(name="joined")([encoded, auxiliary_input])
    features = towers([main], tasks[:1], tower_units, activation) + [encoded] * (len(tasks) - 1)
    return assemble(main, heads(features, tasks), tasks, "main_auxiliary", representation=encoded)

"""Soft parameter sharing."""

from collections.abc import Sequence
from typing import Any

from mtl_keras import checks
from mtl_keras.layers.copies import Units, blocks_of, make
from mtl_keras.models.blocks import assemble, check, heads, names_for, towers
from mtl_keras.tasks import Task
from mtl_keras.ties import Tie
from mtl_keras.training.model import MultiTaskModel
from mtl_keras.types import Tensor


def soft_sharing(
    x: Tensor,
    tasks: Sequence[Task],
    *,
    column_units: Units = (128, 64),
    tower_units: Units = (32,),
    penalty: str = "l2",
    strength: float = 1e-3,
    activation: Any = "relu",
) -> MultiTaskModel:
    """A column of layers for each task, with a penalty that keeps the columns alike.

    Duong et al. 2015; Yang and Hospedales 2017. See `mtl.Tie` for the formulas.

    Args:
        column_units: The tied layers. A built model is copied for each task, with its weights.
        tower_units: Each task's free layers.
        penalty: "l2" or "trace_norm".
        strength: The penalty's weight. Tune it: the right value varies widely.
    """
    check(x, tasks)
    checks.one_of("penalty", penalty, ["l2", "trace_norm"])
    columns, ties = [x] * len(tasks), []
    for level, block in enumerate(blocks_of("column_units", column_units), start=1):
        tied = make(block, names_for(tasks, f"column_{level}"), activation=activation)
        columns = [layer(column) for layer, column in zip(tied, columns, strict=True)]
        ties.append(Tie(tied, penalty, strength))
    outputs = heads(towers(columns, tasks, tower_units, activation), tasks)
    return assemble(x, outputs, tasks, "soft_sharing", ties=ties, representation=columns)

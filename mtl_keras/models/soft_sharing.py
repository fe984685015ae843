"""Soft parameter sharing."""

from collections.abc import Sequence
from typing import Any

from mtl_keras import checks
from mtl_keras.layers.copies import DenseBlocks, TaskUnits
from mtl_keras.models.blocks import (
    TOWER,
    assemble,
    check,
    heads,
    levels_of,
    make_each,
    names_for,
    towers,
)
from mtl_keras.tasks import Task
from mtl_keras.ties import Tie
from mtl_keras.training.model import MultiTaskModel
from mtl_keras.types import Tensor

_COLUMN = (128, 64)


def soft_sharing(
    x: Tensor,
    tasks: Sequence[Task],
    *,
    column_units: TaskUnits = _COLUMN,
    tower_units: TaskUnits = TOWER,
    penalty: str = "l2",
    strength: float = 1e-3,
    activation: Any = "relu",
    dropout: float = 0.0,
    normalization: str | None = None,
) -> MultiTaskModel:
    """A column of layers for each task, with a penalty that keeps the columns alike.

    Duong et al. 2015; Yang and Hospedales 2017. See `mtl.Tie` for the formulas.

    Args:
        column_units: The tied layers. A built model is copied for each task, with its weights.
            In a dict by task, kernels must match; "trace_norm" admits unequal last widths.
        tower_units: Each task's free layers.
        penalty: "l2" or "trace_norm".
        strength: The penalty's weight. Tune it: the right value varies widely.
    """
    check(x, tasks)
    dense = DenseBlocks(activation, dropout, normalization)
    checks.one_of("penalty", penalty, ["l2", "trace_norm"])
    columns, ties = [x] * len(tasks), []
    for level, blocks in enumerate(
        levels_of("column_units", column_units, tasks, _COLUMN), start=1
    ):
        tied = make_each(blocks, names_for(tasks, f"column_{level}"), dense)
        columns = [layer(column) for layer, column in zip(tied, columns, strict=True)]
        ties.append(Tie(tied, penalty, strength))
    outputs = heads(towers(columns, tasks, tower_units, dense), tasks)
    return assemble(x, outputs, tasks, "soft_sharing", ties=ties, representation=columns)

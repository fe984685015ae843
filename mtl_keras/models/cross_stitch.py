"""Cross-stitch networks."""

from collections.abc import Sequence
from typing import Any

from mtl_keras import layers
from mtl_keras.layers.copies import DenseBlocks, TaskUnits
from mtl_keras.models.blocks import (
    TOWER,
    assemble,
    check,
    convolutional,
    heads,
    is_image,
    levels_of,
    make_each,
    names_for,
    pooled,
    towers,
)
from mtl_keras.tasks import Task
from mtl_keras.training.model import MultiTaskModel
from mtl_keras.types import Tensor

_BLOCKS = (64, 32)


def cross_stitch(
    x: Tensor,
    tasks: Sequence[Task],
    *,
    block_units: TaskUnits = _BLOCKS,
    tower_units: TaskUnits = TOWER,
    per_channel: bool = False,
    pooling: str | None = "avg",
    activation: Any = "relu",
    dropout: float = 0.0,
    normalization: str | None = None,
) -> MultiTaskModel:
    """A network for each task. After each block, each takes a learned mix of all their outputs.

    Misra et al. 2016, "Cross-stitch Networks for Multi-task Learning".

    Args:
        block_units: The blocks between stitches. On an image, a number is a 3x3 convolution of
            that many filters, then pooling. A built model is copied for each task, weights too.
            In a dict by task, the blocks of one level must end in one shape.
        per_channel: Learn the mix for each channel separately.
        pooling: "avg" averages an image over its positions before the towers; None keeps them.
    """
    check(x, tasks)
    dense = DenseBlocks(activation, dropout, normalization)
    columns = [x] * len(tasks)
    for level, blocks in enumerate(levels_of("block_units", block_units, tasks, _BLOCKS), start=1):
        if is_image(columns[0]):
            made = {b: convolutional(b, pooling is not None) for b in blocks if isinstance(b, int)}
            blocks = [made.get(block, block) for block in blocks]  # type: ignore[arg-type]
        own = make_each(blocks, names_for(tasks, f"block_{level}"), dense)
        columns = [layer(column) for layer, column in zip(own, columns, strict=True)]
        if len({column.shape for column in columns}) > 1:
            raise ValueError(
                f"`block_units` gives level {level} the shapes {[c.shape for c in columns]}, but a "
                "stitch mixes outputs of one shape. Let the tasks differ in `tower_units`."
            )
        columns = layers.CrossStitch(per_channel=per_channel, name=f"stitch_{level}")(columns)
    outputs = heads(towers(pooled(columns, pooling), tasks, tower_units, dense), tasks)
    return assemble(x, outputs, tasks, "cross_stitch", representation=columns)

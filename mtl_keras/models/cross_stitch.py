"""Cross-stitch networks."""

from collections.abc import Sequence
from typing import Any

from mtl_keras import layers
from mtl_keras.layers.copies import Units, blocks_of
from mtl_keras.models.blocks import (
    assemble,
    check,
    convolutional,
    heads,
    is_image,
    names_for,
    parallel,
    pooled,
    towers,
)
from mtl_keras.tasks import Task
from mtl_keras.training.model import MultiTaskModel
from mtl_keras.types import Tensor


def cross_stitch(
    x: Tensor,
    tasks: Sequence[Task],
    *,
    block_units: Units = (64, 32),
    tower_units: Units = (32,),
    per_channel: bool = False,
    pooling: str | None = "avg",
    activation: Any = "relu",
) -> MultiTaskModel:
    """A network for each task. After each block, each takes a learned mix of all their outputs.

    Misra et al. 2016, "Cross-stitch Networks for Multi-task Learning".

    Args:
        block_units: The blocks between stitches. On an image, a number is a 3x3 convolution of
            that many filters, then pooling. A built model is copied for each task, weights too.
        per_channel: Learn the mix for each channel separately.
        pooling: "avg" averages an image over its positions before the towers; None keeps them.
    """
    check(x, tasks)
    columns = [x] * len(tasks)
    for level, block in enumerate(blocks_of("block_units", block_units), start=1):
        if isinstance(block, int) and is_image(columns[0]):
            block = convolutional(block, pool=pooling is not None)
        names = names_for(tasks, f"block_{level}")
        blocks = parallel(columns, "block_units", block, names, activation=activation)
        columns = layers.CrossStitch(per_channel=per_channel, name=f"stitch_{level}")(blocks)
    outputs = heads(towers(pooled(columns, pooling), tasks, tower_units, activation), tasks)
    return assemble(x, outputs, tasks, "cross_stitch", representation=columns)

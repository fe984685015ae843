"""The multi-task attention network."""

from collections.abc import Sequence
from typing import Any

import keras

from mtl_keras.layers.copies import Block, DenseBlocks, TaskUnits, Units, blocks_of, make
from mtl_keras.models.blocks import (
    TOWER,
    assemble,
    check,
    convolutional,
    heads,
    is_image,
    names_for,
    pooled,
    towers,
)
from mtl_keras.tasks import Task
from mtl_keras.training.model import MultiTaskModel
from mtl_keras.types import Tensor


def mtan(
    x: Tensor,
    tasks: Sequence[Task],
    *,
    block_units: Units = (64, 32),
    tower_units: TaskUnits = TOWER,
    pooling: str | None = "avg",
    activation: Any = "relu",
    dropout: float = 0.0,
    normalization: str | None = None,
) -> MultiTaskModel:
    """One shared network, from each block of which a task picks features with its own soft mask.

    Liu, Johns and Davison 2019, "End-to-End Multi-Task Learning with Attention". As in the
    authors' code, the layer that carries masked features on is shared by all tasks.

    Args:
        block_units: A number is a block of two layers of that width: 3x3 convolutions and
            pooling on an image, dense layers otherwise. The mask is made from the first and
            applied to the second. A block of your own gives its output for both.
        pooling: "avg" pools an image between blocks and at the end; None keeps every position.
    """
    check(x, tasks)
    dense = DenseBlocks(activation, dropout, normalization)
    blocks = blocks_of("block_units", block_units)
    if not blocks:
        raise ValueError("`block_units` needs at least one block, such as (64, 32).")

    def layer_of(block: Block, like: Tensor, name: str) -> keras.Layer:
        if isinstance(block, int) and is_image(like):
            return convolutional(block)(name)
        return make(block, [name], dense)[0]

    shared, attended = x, [None] * len(tasks)
    for level, block in enumerate(blocks, start=1):
        if level > 1 and pooling and is_image(shared) and isinstance(block, int):
            shared = keras.layers.MaxPooling2D(padding="same", name=f"pool_{level}")(shared)
        first = shared = layer_of(block, shared, f"block_{level}_first")(shared)
        if isinstance(block, int):
            shared = layer_of(block, first, f"block_{level}_last")(first)
        carry = layer_of(shared.shape[-1], shared, f"block_{level}_carry")
        attended = [
            carry(_attend(first, shared, earlier, name))
            for earlier, name in zip(attended, names_for(tasks, f"mask_{level}"), strict=True)
        ]
    outputs = heads(towers(pooled(attended, pooling), tasks, tower_units, dense), tasks)
    return assemble(x, outputs, tasks, "mtan", representation=shared)


def _attend(first: Tensor, last: Tensor, earlier: Tensor | None, name: str) -> Tensor:
    if earlier is not None:
        first = keras.layers.Concatenate(name=f"{name}_input")([_shrunk(earlier, first), first])
    # Dense layers act on the last axis, so on an image they are 1x1 convolutions.
    layers = [
        layer
        for activation in ("relu", "sigmoid")
        for layer in (
            keras.layers.Dense(last.shape[-1], use_bias=False),
            keras.layers.BatchNormalization(momentum=0.9),
            keras.layers.Activation(activation),
        )
    ]
    mask = keras.Sequential(layers, name=name)(first)
    return keras.layers.Multiply(name=f"{name}_applied")([mask, last])


def _shrunk(x: Tensor, like: Tensor) -> Tensor:
    """Pools an image to the positions that the next block has left."""
    if not is_image(x) or x.shape[:-1] == like.shape[:-1]:
        return x
    if not is_image(like):
        return keras.layers.GlobalAveragePooling2D()(x)
    halved = keras.layers.MaxPooling2D(padding="same")(x)
    return (
        halved
        if halved.shape[:-1] == like.shape[:-1]
        else keras.layers.Resizing(*like.shape[1:3])(x)
    )

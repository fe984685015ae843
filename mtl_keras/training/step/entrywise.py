"""The direction of a method such as GradDrop, found for a part of one weight at a time."""

import math
from collections.abc import Sequence
from typing import TypeGuard

import keras
from keras import ops

from mtl_keras import draws
from mtl_keras.balancers import Batch, GradientBalancer
from mtl_keras.balancers.gradient import EntrywiseBalancer
from mtl_keras.balancers.jacobian import Block
from mtl_keras.training.step.passes import StagedPass
from mtl_keras.types import Tensor

_ENTRIES_A_PIECE = 2**23
_MOST_PIECES = 16  # Each is traced on its own.


def suits(balancer: GradientBalancer) -> TypeGuard[EntrywiseBalancer]:
    """A subclass with a `direction` of its own must see the whole of each gradient."""
    return type(balancer).direction is EntrywiseBalancer.direction


def direction(
    balancer: EntrywiseBalancer,
    staged: StagedPass,
    weights: Sequence[keras.Variable],
    factors: Tensor,
    batch: Batch,
) -> list[Tensor]:
    """What `balancer.direction` gives for the gradients of these weights, times `factors`."""
    # The blocks come last first, but draw their numbers in the weights' order.
    seeds = {id(weight): draws.Reserved(balancer.generator) for weight in weights}

    def piece_by_piece(weight: keras.Variable, block: Block) -> Tensor:
        uniform = draws.uniform((block.width,), seeds[id(weight)])
        done: list[Tensor] = []
        for start, stop in _pieces(weight, block.width, balancer.num_tasks):
            # Reading the last piece makes this one wait, so that they do not all take memory.
            own = ops.where(ops.isnan(done[-1][0]), math.nan, factors) if done else factors
            done.append(
                balancer.entries(block.columns(own, start, stop), uniform[start:stop], batch)
            )
        return ops.concatenate(done)

    return staged.map_blocks(piece_by_piece, weights)


def _pieces(
    weight: keras.Variable, width: int | Tensor, tasks: int
) -> list[tuple[int, int | None]]:
    """Ranges of a block's columns, cut between the weight's rows."""
    count = math.ceil(tasks * width / _ENTRIES_A_PIECE) if isinstance(width, int) else 1
    if count < 2:
        return [(0, None)]
    size = math.ceil(width / weight.shape[-1] / min(count, _MOST_PIECES)) * weight.shape[-1]
    return [(start, start + size) for start in range(0, width, size)]

"""Blocks of one shape, of which each row runs one."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from mtl_keras import checks
from mtl_keras.layers.base import Layer
from mtl_keras.layers.copies import make
from mtl_keras.saving import register
from mtl_keras.transaction import Transaction
from mtl_keras.types import Shape, Tensor

_TILE = 16


@register
class BlockBank(Layer):
    """Takes `[x, choices]`, and runs row i through block `choices[i]` only.

    The blocks' weights are stacked. Rows are sorted into tiles that each use one block, so
    shapes stay fixed and the work is that of the rows, plus less than a tile for each block. A
    choice of `num_blocks` is PASS, which returns the row as it is.

    Args:
        block: The layer or model to copy. If it is built, every block starts from its weights.
            In training, batch normalisation inside it sees one tile at a time.
    """

    def __init__(self, block: keras.Layer, num_blocks: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_blocks = checks.whole_number("num_blocks", num_blocks, maximum=checks.MOST_COPIES)
        # In a function, so that Keras does not count the pattern's weights as the bank's.
        self._pattern = lambda: block

    @property
    def block(self) -> keras.Layer:
        return self._pattern()

    def build(self, input_shape: Sequence[Shape]) -> None:
        symbol = keras.KerasTensor(input_shape[0], self.compute_dtype)
        runner, *draws = make(self.block, ["block"] * (self.num_blocks + 1))
        self._output_shape = tuple(runner(symbol).shape)
        self.can_pass = self._output_shape[1:] == tuple(input_shape[0][1:])
        self._runner = lambda: runner
        for block in draws:
            block(symbol)
        by_variable = zip(runner.variables, *(block.variables for block in draws), strict=True)
        self.stacks = [self._stack(first, others) for first, *others in by_variable]

    def call(self, inputs: Sequence[Tensor], training: bool | None = None) -> Tensor:
        x, choices = inputs
        rows, owners, in_use, places = self._tiles(choices)
        # The reshape makes TensorFlow's gradient dense. Optimizers would square its slices apart.
        values = [ops.take(ops.reshape(s.value, s.shape), owners, axis=0) for s in self.stacks]
        tiles = ops.take(x, rows, axis=0)
        outputs, updates, penalties = self._run_tiles(tiles, values, training)
        if training:
            self._keep(updates, owners, in_use)
        for penalty in penalties:
            self.add_loss(ops.divide_no_nan(ops.sum(penalty * in_use), ops.sum(in_use)))
        flat = ops.reshape(outputs, (-1, *ops.shape(outputs)[2:]))
        routed = ops.take(flat, ops.minimum(places, ops.shape(flat)[0] - 1), axis=0)
        if not self.can_pass:
            return routed
        passes = ops.reshape(choices >= self.num_blocks, (-1,) + (1,) * (len(x.shape) - 1))
        return ops.where(passes, x, routed)

    def compute_output_shape(self, input_shape: Sequence[Shape]) -> Shape:
        return (input_shape[0][0], *self._output_shape[1:])

    def _stack(self, first: keras.Variable, draws: Sequence[keras.Variable]) -> keras.Variable:
        values = np.stack([draw.numpy() for draw in draws])
        stack = self.add_weight(
            tuple(values.shape),
            lambda shape, dtype: values,
            dtype=first.dtype,
            trainable=first.trainable,
            autocast=False,
            aggregation=first.aggregation,
            name=first.name,
        )
        if first.regularizer:
            stack.regularizer = _Each(first.regularizer)
        if first.constraint:
            stack.constraint = _Each(first.constraint)
        return stack

    def _tiles(self, choices: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Each tile's rows, its block and whether it is in use; and each row's place in them."""
        count = ops.shape(choices)[0]
        chosen = ops.one_hot(choices, self.num_blocks + 1, dtype="int32")
        sizes = ops.sum(chosen, axis=0)
        tiles = (sizes[:-1] + _TILE - 1) // _TILE
        tile_ends = ops.cumsum(tiles)
        first_tiles, first_rows = tile_ends - tiles, ops.cumsum(sizes) - sizes
        smaller = min if isinstance(count, int) else ops.minimum
        tile = ops.arange(smaller(count, count // _TILE + self.num_blocks), dtype="int32")
        owners = ops.sum(ops.cast(tile[:, None] >= tile_ends[:-1], "int32"), axis=1)

        rank = ops.sum((ops.cumsum(chosen, axis=0) - 1) * chosen, axis=1)
        places = ops.take(first_tiles, ops.minimum(choices, self.num_blocks - 1)) * _TILE + rank
        in_order = ops.segment_sum(
            ops.arange(count, dtype="int32"), ops.take(first_rows, choices) + rank, count
        )
        slots = (tile - ops.take(first_tiles, owners))[:, None] * _TILE + ops.arange(
            _TILE, dtype="int32"
        )
        # A tile is filled up by repeating its own block's rows, which keeps its statistics fair.
        slots = (
            ops.take(first_rows, owners)[:, None]
            + slots % ops.maximum(ops.take(sizes, owners), 1)[:, None]
        )
        rows = ops.take(in_order, ops.minimum(slots, count - 1))
        return rows, owners, ops.cast(tile < tile_ends[-1], "float32"), places

    def _run_tiles(self, tiles: Tensor, values: Sequence[Tensor], training: bool | None) -> Any:
        runner = self._runner()
        is_dense = type(runner) is keras.layers.Dense and not runner.activity_regularizer
        if is_dense and len(tiles.shape) == 3 and len(values) == 1 + runner.use_bias:
            # One batched product traces far faster than a map.
            kernels, *biases = (ops.cast(value, tiles.dtype) for value in values)
            outputs = sum((bias[:, None] for bias in biases), ops.matmul(tiles, kernels))
            return runner.activation(outputs), {}, []
        # PyTorch's vectorised map admits no dropout.
        mapping = ops.map if keras.backend.backend() == "torch" else ops.vectorized_map
        return mapping(partial(self._run, training), (tiles, values))

    def _run(self, training: bool | None, tile: tuple[Tensor, Sequence[Tensor]]) -> Any:
        runner, (x, values) = self._runner(), tile
        with Transaction(zip(runner.variables, values, strict=True)) as scope:
            outputs = runner(x, training=training)
            changed = {i: v.value for i, v in enumerate(runner.variables) if id(v) in scope.changed}
        return outputs, changed, [ops.cast(ops.sum(loss), "float32") for loss in scope.losses]

    def _keep(self, updates: Mapping[int, Tensor], owners: Tensor, in_use: Tensor) -> None:
        """Stores what the tiles did to moving statistics and seeds."""
        for index, values in updates.items():
            stack = self.stacks[index]
            if "float" not in stack.dtype:
                # Every seed moves on by as much as the first tile's did.
                stack.assign(stack.value + (values[0] - ops.take(stack.value, owners[0], axis=0)))
                continue
            weights = ops.reshape(in_use, (-1,) + (1,) * (len(stack.shape) - 1))
            moves = (values - ops.take(stack.value, owners, axis=0)) * weights
            total, tiles = (ops.segment_sum(v, owners, self.num_blocks) for v in (moves, weights))
            stack.assign_add(total / ops.maximum(tiles, 1.0))


class _Each(keras.Regularizer, keras.constraints.Constraint):
    """Applies a block's regularizer or constraint to each block of a stack."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self._function = function

    def __call__(self, stack: Tensor) -> Tensor:
        weights = ops.unstack(ops.convert_to_tensor(stack))
        results = ops.stack([self._function(weight) for weight in weights])
        return (
            results
            if isinstance(self._function, keras.constraints.Constraint)
            else ops.sum(results)
        )

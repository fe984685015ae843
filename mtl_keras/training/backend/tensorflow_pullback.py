"""Backward passes on TensorFlow, from one recorded forward pass."""

from collections.abc import Sequence

import tensorflow as tf

from mtl_keras import devices, keras_internals
from mtl_keras.training.backend.base import ByTask, Cotangents, any_entry, of_task, stack_cotangents
from mtl_keras.types import Tensor

_MOST_TASKS_UNROLLED = 3  # A loop is traced once for all tasks, but costs as much as a few.
_TASKS_AT_ONCE = 2  # Small operations overlap, at the price of a row in the making for each.


class TapePullback:
    def __init__(self, tape: tf.GradientTape, outputs: list[Tensor], sources: list[Tensor]) -> None:
        self._tape, self._outputs, self._sources = tape, outputs, sources

    def __call__(self, cotangents: Cotangents, wanted: Sequence[int]) -> list[Tensor | None]:
        pairs = [(o, c) for o, c in zip(self._outputs, cotangents, strict=True) if c is not None]
        if not pairs or not wanted:
            return [None] * len(wanted)
        outputs, seeds = zip(*pairs, strict=True)
        return self._tape.gradient(list(outputs), [self._sources[i] for i in wanted], list(seeds))

    def each(self, cotangents: Sequence[ByTask], tasks: int, wanted: Sequence[int]) -> list[Tensor]:
        """Each task writes its row in place; stacking rows would hold each twice."""
        sources = [self._sources[i] for i in wanted]
        shapes, in_xla = [(tasks, tf.size(s)) for s in sources], keras_internals.is_inside_xla()

        def write(task: Tensor, blocks: list[Tensor], seeds: Cotangents) -> list[Tensor]:
            index = tf.reshape(task, [1])
            rows = map(_as_row, self(seeds, wanted), sources, strict=True)
            pairs = zip(blocks, rows, strict=True)
            if in_xla:
                return [tf.tensor_scatter_nd_update(b, index[None], row) for b, row in pairs]
            return [tf.raw_ops.InplaceUpdate(x=b, i=index, v=row) for b, row in pairs]

        # XLA keeps to an order only in a loop, and devices cannot exchange values inside one.
        if not in_xla and (tasks <= _MOST_TASKS_UNROLLED or devices.replicas() > 1):
            written = [list(map(_empty, shapes, sources, strict=True))]
            for task in range(tasks):
                with tf.control_dependencies(written[-_TASKS_AT_ONCE:][0]):
                    written.append(write(task, written[-1], of_task(cotangents, task)))
            return written[-1]
        stacked = list(map(stack_cotangents, cotangents))
        blocks = [
            tf.fill(shape, any_entry(stacked, source.dtype)) if in_xla else _empty(shape, source)
            for shape, source in zip(shapes, sources, strict=True)
        ]

        def advance(task: Tensor, blocks: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
            seeds = [None if stack is None else tf.gather(stack, task) for stack in stacked]
            return task + 1, write(task, blocks, seeds)

        _, blocks = tf.while_loop(
            lambda task, _: task < tasks, advance, (0, blocks), parallel_iterations=_TASKS_AT_ONCE
        )
        return blocks


def _empty(shape: Sequence[Tensor], like: Tensor) -> Tensor:
    """Zeros would be folded into a constant, and kept."""
    return tf.raw_ops.Empty(shape=shape, dtype=like.dtype)


def _as_row(gradient: Tensor | None, source: Tensor) -> Tensor:
    return tf.reshape(tf.zeros_like(source) if gradient is None else gradient, [1, -1])

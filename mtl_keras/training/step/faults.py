"""Counts, inside the compiled step, the batches that had to be skipped, and explains them."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from mtl_keras import devices
from mtl_keras.training.data.inputs import id_limit
from mtl_keras.training.graph.executor import Values
from mtl_keras.training.graph.graph import Graph
from mtl_keras.types import Tensor

_STRAY_SHARE = 0.01  # One bad batch is a stray, and so is this share of many.


class Tally(NamedTuple):
    """For each task, how many steps it trained in, and how many of its turns had no label."""

    trained: np.ndarray
    missed: np.ndarray


class Faults:
    """A compiled step cannot raise on every backend, so it skips and counts; `fit` then reports."""

    def __init__(self, names: Sequence[str], graph: Graph) -> None:
        self._names = np.array(names, object)
        self._bounded = [call for call in graph.calls if id_limit(call.operation)]
        size = 4 * len(names) + len(self._bounded) + 2
        self.counts = keras.Variable("zeros", (size,), "int", trainable=False, name="faults")

    def take_out_bad_ids(self, values: Values) -> list[Tensor]:
        """For each layer that looks up ids, whether one was out of range on any device.

        Those become 0, so that the step can end and skip the batch: left alone, TensorFlow would
        raise without naming the layer, and XLA would clamp them.
        """
        flags, given = [], dict(values)
        for call in self._bounded:
            source = call.inputs[-1]
            ids = given.get(source, ops.zeros((1,), "int32"))
            is_valid = (ids >= 0) & (ids < id_limit(call.operation))
            flags.append(devices.all_sum(ops.cast(~ops.all(is_valid), "int32")) > 0)
            if source in values:
                values[source] = ops.where(is_valid, values[source], ops.zeros_like(ids))
        return flags

    def record(
        self,
        trained: Tensor,
        missed: Tensor,
        not_finite: Tensor,
        too_low: Tensor,
        bad_ids: Sequence[Tensor],
        skipped: Tensor,
    ) -> None:
        singles = ops.stack([*bad_ids, skipped, ops.ones_like(skipped)])
        flags = ops.concatenate([trained, missed, not_finite, too_low, singles])
        self.counts.assign_add(ops.cast(flags, self.counts.dtype))

    def clear(self) -> None:
        self.counts.assign(np.zeros(self.counts.shape, self.counts.dtype))

    def report(self, balancers: str) -> Tally:
        """Raises or warns about the batches since the last call."""
        by_task, (*bad_ids, skipped, steps) = np.split(
            self.counts.numpy().copy(), [4 * len(self._names)]
        )
        self.clear()
        trained, missed, not_finite, too_low = by_task.reshape(4, -1)
        kept = "Those batches were skipped, so the weights are sound."
        for call, count in zip(self._bounded, bad_ids, strict=True):
            if count:
                raise ValueError(
                    f"Layer {call.operation.name!r} takes ids from 0 to "
                    f"{id_limit(call.operation) - 1}, but {count} batches had others. {kept} "
                    "Correct the ids, or make the layer larger."
                )
        if too_low.any():
            raise ValueError(
                f"{balancers} needs losses of 0 or more, but that of "
                f"{list(self._names[too_low > 0])} went below. {kept} Use another loss, or a "
                "balancer that takes any sign, such as STCH, RLW or PCGrad."
            )
        if skipped:
            culprit = list(self._names[not_finite > 0]) or "the shared layers or a penalty"
            message = (
                f"In {skipped} of {steps} batches, the loss or gradient of {culprit} was NaN or "
                f"infinite. {kept} Check the inputs for NaN, or lower the learning rate."
            )
            if skipped == steps or skipped > max(1, _STRAY_SHARE * steps):
                raise FloatingPointError(message)
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return Tally(trained, missed)

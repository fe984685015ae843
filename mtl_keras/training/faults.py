"""Counts, inside the compiled step, the batches that had to be skipped, and explains them."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import pandas as pd
from keras import ops

from mtl_keras.training.graph import Graph, Value
from mtl_keras.types import Tensor


class Faults:
    """A compiled step cannot raise on every backend, so it skips and counts; `fit` then reports."""

    def __init__(self, names: Sequence[str], graph: Graph) -> None:
        self._names = np.array(names, object)
        self._bounded = [step for step in graph.steps if _id_limit(step.operation)]
        size = 3 * len(names) + len(self._bounded) + 2
        self.counts = keras.Variable("zeros", (size,), "int32", trainable=False, name="faults")

    def take_out_bad_ids(self, values: dict[Value, Tensor]) -> list[Tensor]:
        """For each layer that looks up ids, whether one was out of range.

        Those become 0, so that the step can end and skip the batch: left alone, TensorFlow would
        raise without naming the layer, and XLA would clamp them.
        """
        flags, given = [], dict(values)
        for step in self._bounded:
            source = step.inputs[-1]
            ids = given.get(source, ops.zeros((1,), "int32"))
            is_valid = (ids >= 0) & (ids < _id_limit(step.operation))
            flags.append(ops.logical_not(ops.all(is_valid)))
            if source in values:
                values[source] = ops.where(is_valid, values[source], ops.zeros_like(ids))
        return flags

    def record(
        self,
        trained: Tensor,
        not_finite: Tensor,
        too_low: Tensor,
        bad_ids: Sequence[Tensor],
        skipped: Tensor,
    ) -> None:
        singles = ops.stack([*bad_ids, skipped, ops.ones_like(skipped)])
        self.counts.assign_add(
            ops.cast(ops.concatenate([trained, not_finite, too_low, singles]), "int32")
        )

    def clear(self) -> None:
        self.counts.assign(np.zeros(self.counts.shape, "int32"))

    def report(self, balancers: str) -> np.ndarray:
        """Raises or warns about the batches since the last call. Returns which tasks trained."""
        counts = self.counts.numpy().copy()
        self.clear()
        trained, not_finite, too_low = counts[: 3 * len(self._names)].reshape(3, -1) > 0
        *bad_ids, skipped, steps = counts[3 * len(self._names) :]
        kept = "Those batches were skipped, so the weights are sound."
        for step, count in zip(self._bounded, bad_ids, strict=True):
            if count:
                raise ValueError(
                    f"Layer {step.operation.name!r} takes ids from 0 to "
                    f"{_id_limit(step.operation) - 1}, but {count} batches had others. {kept} "
                    "Correct the ids, or make the layer larger."
                )
        if too_low.any():
            raise ValueError(
                f"{balancers} needs losses of 0 or more, but that of {list(self._names[too_low])} "
                f"went below. {kept} Use another loss, or a balancer that takes any sign, such as "
                "STCH, RLW or PCGrad."
            )
        if skipped:
            culprit = list(self._names[not_finite]) or "the shared layers or a penalty"
            message = (
                f"In {skipped} of {steps} batches, the loss or gradient of {culprit} was NaN or "
                f"infinite. {kept} Check the inputs for NaN, or lower the learning rate."
            )
            if skipped == steps > 1:
                raise FloatingPointError(message)
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return trained


def check_ids(graph: Graph, x: Any) -> None:
    """Checks on the host the arrays that go straight into a layer that looks up ids."""
    names = [value.symbol.name for value in graph.inputs]
    by_name = isinstance(x, Mapping) and all(name in x for name in names)
    arrays = dict(
        zip(graph.inputs, [x[n] for n in names] if by_name else keras.tree.flatten(x), strict=False)
    )
    for step in graph.steps:
        limit = _id_limit(step.operation)
        ids = arrays.get(step.inputs[-1]) if limit else None
        if isinstance(ids, np.ndarray | pd.Series) and ids.dtype.kind in "iuf":
            ids = np.asarray(ids)
            if (bad := ids[~((ids >= 0) & (ids < limit))]).size:
                raise ValueError(
                    f"Layer {step.operation.name!r} takes ids from 0 to {limit - 1}, but the input "
                    f"{step.inputs[-1].symbol.name!r} has {bad[0]}. Correct the ids."
                )


def _id_limit(layer: keras.Layer) -> int:
    """The number of valid ids in the layer's last input, or 0 if that holds no ids."""
    if isinstance(layer, keras.layers.Embedding):
        return layer.input_dim
    return getattr(layer, "id_limit", 0)

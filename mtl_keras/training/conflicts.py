"""Measures how the tasks' gradients on the shared weights relate, without training."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from mtl_keras import checks
from mtl_keras.training import step
from mtl_keras.training.backend import backend
from mtl_keras.training.feeds import is_stream
from mtl_keras.training.labels import Packed
from mtl_keras.training.lookups import find_lookups
from mtl_keras.training.passes import StagedPass
from mtl_keras.training.supervisor import fit_scales
from mtl_keras.transaction import Transaction
from mtl_keras.types import Tensor


@dataclasses.dataclass(frozen=True)
class Conflicts:
    """Unweighted figures for each batch. NaN marks a task that had no label in it.

    Attributes:
        norms: Shaped (batches, tasks).
        cosines: Shaped (batches, tasks, tasks).
    """

    names: list[str]
    norms: np.ndarray
    cosines: np.ndarray


class ConflictMeter:
    """Measures the same random batches each time it is called."""

    def __init__(
        self, model: Any, x: Any, y: Any, batch_size: int, batches: int, seed: int = 0
    ) -> None:
        self._model, self._plan = model, model._ready("diagnose")
        if len(self._plan.names) < 2 or not self._plan.sharing.shared_weights:
            raise ValueError(
                "Conflicts arise on trainable weights that two or more tasks share, and this model "
                "has none. Use a builder such as shared_bottom or mmoe, and unfreeze its trunk."
            )
        if is_stream(x):
            raise ValueError(
                f"`x` must be arrays or a DataFrame, not a {type(x).__name__}. Pass a sample."
            )
        self._feed = model._feed(x, y, None)
        rows, rng = len(self._feed.y["labels"]), np.random.default_rng(seed)
        batches = checks.whole_number("batches", batches)
        # Batches share no rows, so that their spread is an honest measure of the noise.
        size = min(
            checks.whole_number("batch_size", batch_size), max(rows // batches, min(rows, 16))
        )
        chosen = rng.permutation(rows)[: min(batches, rows // size) * size].reshape(-1, size)
        data = keras.tree.map_structure(np.asarray, (self._feed.x, self._feed.y))
        self._batches = [keras.tree.map_structure(operator.itemgetter(r), data) for r in chosen]
        self._gram = backend.read_only(self._gram_of, model.variables)

    def __call__(self) -> Conflicts:
        self._model._sync()
        # An untrained model has no target statistics yet; lend it those that `fit` would take.
        lent = fit_scales(self._plan, self._feed)
        try:
            grams = np.stack([ops.convert_to_numpy(self._gram(*batch)) for batch in self._batches])
        finally:
            for scale in lent:
                scale.forget()
        norms = np.sqrt(np.diagonal(grams, axis1=1, axis2=2).astype("float64"))
        safe = np.where(norms > 0, norms, 1)
        return Conflicts(self._plan.names, norms, grams / safe[:, :, None] / safe[:, None, :])

    def _gram_of(self, x: Any, packed: Packed) -> Tensor:
        plan, packed = self._plan, keras.tree.map_structure(ops.convert_to_tensor, packed)
        with Transaction():
            inputs = step.start(plan, self._model._flat_inputs(x), packed, training=True)[0]
            inputs.reshape = None
            staged = StagedPass(
                inputs, find_lookups(plan.sharing, inputs.values), plan.structure.graph.has_masks
            )
            divisors = step.summarise(plan, staged.measures)[1]
            staged.backward_through_heads(ops.divide_no_nan(1.0, divisors))
            blocks: Sequence[Tensor] = staged.task_gradients(plan.sharing.shared_weights)
        gram = sum(ops.matmul(block, ops.transpose(block)) for block in blocks)
        return ops.where((divisors[:, None] > 0) & (divisors > 0), gram, np.nan)


def mean_over_batches(values: np.ndarray) -> np.ndarray:
    """Skips NaN, and gives NaN where there is nothing else."""
    return np.ma.filled(np.ma.masked_invalid(values).mean(axis=0), np.nan)

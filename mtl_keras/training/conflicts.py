"""Measures how the tasks' gradients on the shared weights relate, without training."""

import dataclasses
import operator
from typing import Any

import keras
import numpy as np
from keras import ops

from mtl_keras import checks
from mtl_keras.training.backend import backend
from mtl_keras.training.data.sources import Arrays, refuse_stream
from mtl_keras.training.starting import started
from mtl_keras.training.trainer import Trainer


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
        self, model: Trainer, x: Any, y: Any, batch_size: int, batches: int, seed: int = 0
    ) -> None:
        self._model = model
        self._compilation = compilation = model.prepare("diagnose")
        if len(compilation.names) < 2 or not compilation.sharing.shared_weights:
            raise ValueError(
                "Conflicts arise on trainable weights that two or more tasks share, and this model "
                "has none. Use a builder such as shared_bottom or mmoe, and unfreeze its trunk."
            )
        refuse_stream(x)
        self._source = Arrays(x, y, None, compilation.reader())
        rows, rng = len(self._source), np.random.default_rng(seed)
        batches = checks.whole_number("batches", batches)
        # Batches share no rows, so that their spread is an honest measure of the noise.
        size = min(
            checks.whole_number("batch_size", batch_size), max(rows // batches, min(rows, 16))
        )
        chosen = rng.permutation(rows)[: min(batches, rows // size) * size].reshape(-1, size)
        data = keras.tree.map_structure(np.asarray, self._source.rows)
        self._batches = [keras.tree.map_structure(operator.itemgetter(r), data) for r in chosen]
        self._gram = backend.read_only(
            lambda batch: compilation.step.gram_matrix(model.as_data(batch)), model.variables
        )

    def __call__(self) -> Conflicts:
        compilation = self._compilation
        backend.sync(self._model)
        with started(self._model, self._source, for_good=False):
            grams = np.stack([ops.convert_to_numpy(self._gram(batch)) for batch in self._batches])
        norms = np.sqrt(np.diagonal(grams, axis1=1, axis2=2).astype("float64"))
        safe = np.where(norms > 0, norms, 1)
        return Conflicts(compilation.names, norms, grams / safe[:, :, None] / safe[:, None, :])


def mean_over_batches(values: np.ndarray) -> np.ndarray:
    """Skips NaN, and gives NaN where there is nothing else."""
    return np.ma.filled(np.ma.masked_invalid(values).mean(axis=0), np.nan)

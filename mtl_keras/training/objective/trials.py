"""Made-up batches, for finding out how a user's own metric treats unlabelled rows."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from keras import ops

from mtl_keras.training.objective.measuring import TRIAL_ROWS, Measurement
from mtl_keras.training.objective.objective import Term

_LABELLED = 19
_MOST_ENTRIES = 2**20


def trial_batches(term: Term) -> Iterator[tuple[Measurement, Measurement]]:
    """For each form that the labels may have: some rows, and the same with unlabelled ones."""
    rng = np.random.default_rng(0)
    shape = (TRIAL_ROWS, *(size or 3 for size in term.shape[1:]))
    if math.prod(shape) > _MOST_ENTRIES:
        shape = (TRIAL_ROWS, *(min(size, 3) for size in shape[1:-1]), shape[-1])
    predictions = rng.uniform(0.1, 0.9, shape)
    # Predictions that are right in every other row, and in none of the unlabelled ones.
    is_right = (np.arange(TRIAL_ROWS) % 2 == 0) & (np.arange(TRIAL_ROWS) < _LABELLED)
    is_right = is_right.reshape(-1, *[1] * (len(shape) - 1))

    def batches(labels: np.ndarray, entries: Sequence[int]) -> tuple[Measurement, Measurement]:
        mask = np.ones(entries)
        mask[_LABELLED:] = 0
        arrays = (labels, predictions, mask)
        return _batch(*(array[:_LABELLED] for array in arrays)), _batch(*arrays)

    if term.task.label_units:
        yield batches(rng.uniform(0.1, 0.9, (*shape[:-1], term.task.label_units)), shape[:-1])
        return
    if not term.task.has_class_ids:
        yield batches((predictions > 0.5) == is_right, shape)
    if len(shape) > 1:
        ids = np.where(is_right, predictions, -predictions).argmax(axis=-1)
        yield batches(ids, ids.shape)
        if term.task.has_class_ids:
            yield batches(ids[..., None] == np.arange(shape[-1]), ids.shape)


def _batch(labels: np.ndarray, predictions: np.ndarray, mask: np.ndarray) -> Measurement:
    tensors = [ops.convert_to_tensor(a.astype("float32")) for a in (labels, predictions, mask)]
    return Measurement(None, None, None, None, tensors[0], tensors[1], tensors[2], None)

"""A task's training labels as a flat list of entries, or as many of them as are worth holding."""

import numpy as np

from mtl_keras.training.objective.objective import Term

_MOST_NUMBERS, _LEAST_SHARE = 2**24, 2**16
Entries = tuple[np.ndarray, np.ndarray]


def entries(term: Term, labels: np.ndarray, weights: np.ndarray | None = None) -> Entries:
    """The labelled rows or positions, and a weight for each label. Missing labels become 0."""
    task = term.task
    are_vectors = task.has_vectors(labels.shape, term.shape)
    counts = ~np.isnan(labels[..., 0] if are_vectors else labels)
    weights = counts.astype("float32") if weights is None else (counts.T * weights.T).T
    last = () if task.has_class_ids and not are_vectors else labels.shape[-1:]
    labels, weights = labels.reshape(-1, *last), weights.reshape(-1, *() if are_vectors else last)
    kept = weights > 0 if weights.ndim == 1 else weights.any(axis=1)
    return np.nan_to_num(labels[kept]), weights[kept]


class Sample:
    """Entries, each of which is kept with the same chance.

    Args:
        among: How many samples there are, which share a budget.
    """

    def __init__(self, among: int) -> None:
        self._most, self._size, self._chance = max(_MOST_NUMBERS // among, _LEAST_SHARE), 0, 1.0
        self._parts: list[Entries] = []
        self._rng = np.random.default_rng(0)

    def add(self, more: Entries) -> None:
        self._parts.append(self._thinned(more, self._chance))
        self._size += self._parts[-1][0].size
        if self._size > self._most:
            share = self._most / self._size / 2
            self._parts = [self._thinned(part, share) for part in self._parts]
            self._size, self._chance = self._most // 2, self._chance * share

    def joined(self) -> Entries:
        labels, weights = (
            np.concatenate(own, dtype=float) for own in zip(*self._parts, strict=True)
        )
        return labels, weights

    def _thinned(self, part: Entries, chance: float) -> Entries:
        kept = self._rng.random(len(part[0]), "float32") < chance
        return part[0][kept], part[1][kept]

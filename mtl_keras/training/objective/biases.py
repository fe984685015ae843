"""Starts each new head at the best constant for its training labels."""

from collections.abc import Mapping, Sequence

import keras
import numpy as np

from mtl_keras.layers.head import Head
from mtl_keras.training.data.labels import ByTask
from mtl_keras.training.objective.objective import Term
from mtl_keras.training.objective.scales import TargetScale

# Beyond its share of this many numbers, a task's labels are sampled.
_MOST_NUMBERS, _LEAST_SHARE = 2**24, 2**16
Entries = tuple[np.ndarray, np.ndarray]


class StartingBiases:
    """For the heads of these terms that nothing has trained, set or loaded.

    Attributes:
        samples: The labels so far, for the heads that will start from them.
    """

    def __init__(self, terms: Sequence[Term]) -> None:
        heads = {term: term.last_layer for term in terms if term.is_declared}
        self._heads = {t: h for t, h in heads.items() if isinstance(h, Head) and h.is_unset}
        self._started: list[tuple[keras.Variable, np.ndarray]] = []
        # A loss of the user's own may read a number as anything, such as a logarithm.
        self.samples = {
            term: _Sample(max(_MOST_NUMBERS // len(terms), _LEAST_SHARE))
            for term, head in self._heads.items()
            if all(bias.trainable for bias in head.biases)
            and (term.task.is_classification or term.task.is_linked or not term.loss.is_users)
        }

    def add(self, labels: ByTask, weights: ByTask | None = None) -> None:
        for term, sample in self.samples.items():
            name = term.task.name
            sample.add(entries(term, labels[name], weights[name] if weights else None))

    def finish(self, scales: Mapping[str, TargetScale], saw_all: bool) -> None:
        """`saw_all` is false if the labels were only a stream's first."""
        for term, head in self._heads.items():
            labels, weights = (
                self.samples[term].joined() if term in self.samples else np.ones((2, 0))
            )
            # A stream that begins with one value may be sorted by it.
            if weights.any() and (saw_all or np.ptp(labels, axis=0).any()) and head.is_unset:
                if head.rescale:
                    scale = scales[term.task.name]
                    labels = (labels - scale.mean.numpy()) / scale.std.numpy()
                _start(term, head, term.task.starting_bias(labels, weights))
            # From here on, the other layers learn to suit whatever bias it has.
            head.keep_biases()
            self._started += [(bias, bias.numpy().copy()) for bias in head.biases]

    def undo(self) -> None:
        for bias, start in self._started:
            if np.array_equal(bias.numpy(), start):  # Or else a callback has set it since.
                bias.assign(-np.zeros(bias.shape))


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


class _Sample:
    """Entries, each of which is kept with the same chance."""

    def __init__(self, most: int) -> None:
        self._most, self._size, self._chance = most, 0, 1.0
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


def _start(term: Term, head: Head, parameters: np.ndarray) -> None:
    size = head.units + term.task.num_constants
    if np.size(parameters) not in (1, size) or not np.isfinite(parameters).all():
        term.task.refuse(
            f"has the `starting_bias` {parameters!r}", f"Return {size} finite numbers."
        )
    values = np.ravel(parameters) + np.zeros(size)  # The sum has no negative zero.
    parts = np.split(values, [head.units])
    for bias, part in zip(head.biases, parts if head.use_bias else parts[1:], strict=False):
        bias.assign(part)

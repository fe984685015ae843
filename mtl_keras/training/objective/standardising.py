"""Takes the statistics of standardised targets from the training labels."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mtl_keras.training.data.labels import ByTask
from mtl_keras.training.objective.objective import Term
from mtl_keras.training.objective.samples import Sample, entries
from mtl_keras.training.objective.scales import Moments

# Chebyshev's bound: with the right statistics, at most 0.1% of labels lie this far out.
_FAR = 32
_FIX = "pass `mean=` and `std=` to Task.regression."


class Standardising:
    """Fits each scale that has no statistics yet."""

    def __init__(self, terms: Sequence[Term]) -> None:
        self.scales = {t: t.scale for t in terms if t.scale and not t.scale.is_fitted}
        self._moments = {t: Moments(t.task.label_units or t.task.units) for t in self.scales}
        self._samples = {term: Sample(len(terms)) for term in self.scales if term.task.is_linked}
        self._batches = 0

    def add(self, labels: ByTask) -> None:
        self._batches += 1
        for term, own in self._moments.items():
            own.add(labels[term.task.name])
        for term, sample in self._samples.items():
            sample.add(entries(term, labels[term.task.name]))

    def finish(self, trained: Sequence[Term]) -> None:
        """The `trained` terms must have had labels."""
        for term in [term for term, own in self._moments.items() if not own.count.any()]:
            if term in trained:
                term.task.refuse(
                    f"has no label in the first {self._batches} batches, so it cannot be "
                    "standardised",
                    f"If its labels come later, shuffle the stream or {_FIX}",
                )
            del self.scales[term]
        for term, scale in self.scales.items():
            mean, std = self._moments[term].mean, self._moments[term].std
            if term in self._samples:
                std = std * term.task.spreads((self._samples[term].joined()[0] - mean) / std)
            scale.fit(mean, std)

    def drift_check(self) -> _DriftCheck:
        return _DriftCheck({term: self._moments[term] for term in self.scales})

    def undo(self) -> None:
        for scale in self.scales.values():
            scale.forget()


class _DriftCheck:
    """Stops a stream whose first batches turn out to have been unlike the rest."""

    def __init__(self, moments: Mapping[Term, Moments]) -> None:
        self._moments = moments
        self._counts = {term: np.zeros(2, "int64") for term in moments}

    def __call__(self, labels: ByTask, *_: Any) -> None:
        for term, moments in self._moments.items():
            own, mean, std = labels[term.task.name], moments.mean, moments.std
            is_far = np.abs(own - mean) > _FAR * std
            self._counts[term] += (is_far.sum(), np.isfinite(own).sum())
            far, seen = self._counts[term]
            if far > max(100, 0.01 * seen):
                term.task.refuse(
                    f"was standardised on the stream's first batches, to a mean of {mean[0]:.3g} "
                    f"and a deviation of {std[0]:.3g}, but later labels such as "
                    f"{own[is_far][0]:.3g} lie far outside these",
                    f"Build the model again, and shuffle the stream or {_FIX}",
                )

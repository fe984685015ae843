"""Takes the statistics of standardised targets from the training data."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from mtl_keras.training.data.base import Source
from mtl_keras.training.data.label_values import refuse
from mtl_keras.training.data.labels import ByTask
from mtl_keras.training.objective.objective import Term
from mtl_keras.training.objective.scales import Moments, TargetScale

# Of a stream that cannot be read twice, at most this much is held back.
_MOST_BATCHES, _MOST_ENTRIES = 4096, 2**24
# Chebyshev's bound: with the right statistics, at most 0.1% of labels lie this far out.
_FAR = 32
_FIX = "pass `mean=` and `std=` to Task.regression."


def fit_scales(
    terms: Sequence[Term], trained: Sequence[Term], source: Source, steps: int | None = None
) -> list[TargetScale]:
    """Fits each scale that has no statistics yet, and returns those.

    Args:
        trained: The terms that must have labels.
        steps: How many batches training will take, if that is known.
    """
    waiting = {t: t.scale for t in terms if t.scale and not t.scale.is_fitted}
    if not waiting:
        return []
    moments = {term: Moments(term.task.units) for term in waiting}
    # Where training is limited to some steps, a source of unknown length may be endless.
    is_whole = source.can_preview_all and (source.num_batches is not None or steps is None)
    batches, count = source.preview() if is_whole else _first_batches(source, steps), 0
    for batch in batches:
        count += 1
        for term, own in moments.items():
            own.add(batch[1][term.task.name])
    found = {term: own for term, own in moments.items() if own.count.any()}
    for term in (term for term in trained if term in waiting and term not in found):
        problem = f"has no label in the first {count} batches, so it cannot be standardised"
        refuse(term.task, problem, f"If its labels come later, {_FIX}")
    for term, own in found.items():
        waiting[term].fit(own)
    if found and not is_whole:
        source.reader.checks.append(_DriftCheck({term: waiting[term] for term in found}))
    return [waiting[term] for term in found]


def _first_batches(source: Source, steps: int | None) -> Iterator[tuple[Any, ...]]:
    entries = 0
    for batch in itertools.islice(source.preview(), min(steps or _MOST_BATCHES, _MOST_BATCHES)):
        yield batch
        shapes = (getattr(leaf, "shape", ()) for leaf in keras.tree.flatten(batch))
        entries += sum(math.prod(size or 1 for size in shape) for shape in shapes)
        if entries > _MOST_ENTRIES:
            return


class _DriftCheck:
    """Stops a stream whose first batches turn out to have been unlike the rest."""

    def __init__(self, scales: Mapping[Term, TargetScale]) -> None:
        self._statistics = {
            t: (s.mean.numpy().copy(), s.std.numpy().copy()) for t, s in scales.items()
        }
        self._counts = {term: np.zeros(2, "int64") for term in scales}

    def __call__(self, labels: ByTask, *_: Any) -> None:
        for term, (mean, std) in self._statistics.items():
            own = labels[term.task.name]
            is_far = np.abs(own - mean) > _FAR * std
            self._counts[term] += (is_far.sum(), np.isfinite(own).sum())
            far, seen = self._counts[term]
            if far > max(100, 0.01 * seen):
                refuse(
                    term.task,
                    f"was standardised on the stream's first batches, to a mean of {mean[0]:.3g} "
                    f"and a deviation of {std[0]:.3g}, but later labels such as "
                    f"{own[is_far][0]:.3g} lie far outside these",
                    f"Build the model again, and shuffle the stream or {_FIX}",
                )

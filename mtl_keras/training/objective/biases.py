"""Starts each new head at the best constant for its training labels."""

from collections.abc import Mapping, Sequence

import keras
import numpy as np

from mtl_keras.layers.head import Head
from mtl_keras.training.data.labels import ByTask
from mtl_keras.training.objective.objective import Term
from mtl_keras.training.objective.samples import Sample, entries
from mtl_keras.training.objective.scales import TargetScale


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
            term: Sample(len(terms))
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

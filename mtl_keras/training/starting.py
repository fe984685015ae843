"""What training takes from its labels before the first step: statistics, biases, class weights."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras

from mtl_keras.training import counting
from mtl_keras.training.backend import backend
from mtl_keras.training.data.base import Source
from mtl_keras.training.data.labels import ByTask
from mtl_keras.training.data.sources import Arrays
from mtl_keras.training.objective.biases import StartingBiases
from mtl_keras.training.objective.objective import Term
from mtl_keras.training.objective.samples import entries
from mtl_keras.training.objective.standardising import Standardising
from mtl_keras.training.steps import Steps

# Of a stream that is not read to its end, at most this much is looked at first.
_MOST_BATCHES, _MOST_ENTRIES = 4096, 2**24
# A bias is only a start, and not worth holding much of a live stream back for.
_MOST_HELD_FOR_BIASES = 128


@contextlib.contextmanager
def started(
    model: Steps, source: Source, steps: int | None = None, for_good: bool = True
) -> Iterator[None]:
    """Prepares the model for these labels, and undoes that if training then never starts.

    Args:
        steps: How many batches training will take, if that is known.
        for_good: False undoes it in any case, for a look at the model as `fit` would start it.
    """
    compilation = model.compilation
    assert compilation
    _balance_classes(model, compilation.objective.terms, source, steps)
    trained, steps_before = compilation.trained_terms, int(compilation.steps.numpy())
    scales, biases = Standardising(compilation.objective.terms), StartingBiases(trained)
    keeps = for_good
    try:
        saw_all = False
        if scales.scales or biases.samples:
            preview = _Preview(source, steps, bool(scales.scales))
            for labels, *weights in _labels(model, [*scales.scales, *biases.samples], preview):
                scales.add(labels)
                biases.add(labels, *weights)
            saw_all = preview.saw_all
        scales.finish(trained)
        if scales.scales and not saw_all:
            source.reader.checks.append(scales.drift_check())
        biases.finish(compilation.structure.scales, saw_all)
        yield
    except Exception:
        backend.sync(model)
        keeps = compilation.steps.numpy() > steps_before
        raise
    finally:
        if not keeps:
            scales.undo()
            biases.undo()


def _balance_classes(
    model: Steps, terms: Sequence[Term], source: Source, steps: int | None
) -> None:
    class_weights = source.reader.labels.class_weights
    if not (terms := [term for term in terms if term.task in class_weights.balanced]):
        return
    if not _can_read_all(source, steps):
        raise ValueError(
            '`class_weight` is "balanced", which counts all the labels first, but `x` is a stream '
            "that may not end or start again. Pass one of known length, or the weights as numbers."
        )
    batches = (labels for labels, *_ in _labels(model, terms, source.preview()))
    class_weights.balance({t.task: entries(t, own[t.task.name]) for t in terms} for own in batches)
    if isinstance(source, Arrays):
        source.read_again()


def _can_read_all(source: Source, steps: int | None) -> bool:
    # Where training is limited to some steps, a source of unknown length may be endless.
    return source.can_preview_all and (source.num_batches is not None or steps is None)


def _labels(
    model: Steps, terms: Sequence[Term], batches: Iterable[tuple[Any, ...]]
) -> Iterator[tuple[ByTask, ...]]:
    """Each batch's labels and any weights, with no labels for padding or other tasks' rows."""
    outputs = {term.task.name: term.output for term in terms}
    for x, labels, *weights in batches:
        yield counting.only_counted(model, outputs, x, labels, roughly=True), *weights


class _Preview:
    """The batches to look at.

    Args:
        wants_all: Whether a whole pass is worth its time, if it can be had.

    Attributes:
        saw_all: Whether they have run to the source's end.
    """

    def __init__(self, source: Source, steps: int | None, wants_all: bool) -> None:
        self._source, self.saw_all = source, False
        self._reads_all = isinstance(source, Arrays) or (wants_all and _can_read_all(source, steps))
        most = _MOST_BATCHES if wants_all or source.can_preview_all else _MOST_HELD_FOR_BIASES
        self._most = min(steps or most, most)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        numbers = 0
        for count, batch in enumerate(self._source.preview(), start=1):
            yield batch
            shapes = (getattr(leaf, "shape", ()) for leaf in keras.tree.flatten(batch))
            numbers += sum(math.prod(size or 1 for size in shape) for shape in shapes)
            if not self._reads_all and (count == self._most or numbers > _MOST_ENTRIES):
                return
        self.saw_all = True

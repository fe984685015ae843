"""The compiled loop: many steps in one call, with the logs computed only after the last."""

import abc
import importlib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import keras

from mtl_keras import checks
from mtl_keras.training.backend.base import State
from mtl_keras.training.data.base import Source
from mtl_keras.training.data.sources import Arrays
from mtl_keras.training.fast.batches import Batches, SuperBatches
from mtl_keras.training.fast.filler import admits_filler
from mtl_keras.training.fast.settings import entries_a_step
from mtl_keras.training.step.step import Step
from mtl_keras.types import Logs

_MOST_STEPS_A_CALL = 64
# Filler costs up to one batch an epoch, which is little among many batches, in a small step, or
# beside tracing a second shape of batch.
_MANY_BATCHES = 16
_FEW_ENTRIES = 2**20
_LIGHT_ENTRIES = 2**17
# With more weights in dense layers, making a step's graph takes longer than many short epochs.
_MANY_WEIGHTS = 1000
_BATCH_HOOKS = [
    f"on_{phase}batch_{moment}" for phase in ("", "train_", "test_") for moment in ("begin", "end")
]


class Phase(NamedTuple):
    """The training or the validation of a `fit`, or an evaluation."""

    source: Source
    batch_size: int | None
    steps: int | None
    shuffle: Any = False
    training: bool = False

    @property
    def steps_an_epoch(self) -> float:
        """Infinite if it is not known."""
        if self.steps:
            return self.steps
        if isinstance(self.source, Arrays):
            return math.ceil(len(self.source) / (self.rows or 1))
        return math.inf if self.source.num_batches is None else self.source.num_batches

    @property
    def arrays(self) -> tuple[Any, ...] | None:
        """The source's rows, if `Batches` can cut them."""
        if isinstance(self.source, Arrays) and self.shuffle != "batch":
            return self.source.rows if Batches.can_hold(self.source.rows) else None
        return None

    @property
    def rows(self) -> int | None:
        """The size of a batch, unless a stream sets it."""
        is_arrays = isinstance(self.source, Arrays)
        return checks.whole_number("batch_size", self.batch_size or 32) if is_arrays else None


class Loop(abc.ABC):
    """Stands in for the train and test functions that Keras makes around a model's steps."""

    def __init__(self, model: keras.Model) -> None:
        self.model = model

    @property
    @abc.abstractmethod
    def takes_super_batches(self) -> bool: ...

    @property
    def draws_by_position(self) -> bool:
        """Whether dropout treats a row the same however many rows follow it."""
        return False

    def most_steps(self, phases: Sequence[Phase], has_streams: bool) -> int:
        """How many steps a call are worth running."""
        return _MOST_STEPS_A_CALL

    @abc.abstractmethod
    def function(
        self,
        step: Callable[[Any], None],
        logs: Callable[[], Logs],
        state: State,
        by_keras: Callable[..., Any],
        xla: Callable[[], bool],
    ) -> Callable[..., Any]:
        """Does what `by_keras` does, which runs `step` and then `logs` for each batch.

        `xla` says whether the run that is under way should be compiled by XLA.
        """

    def plan(
        self,
        phases: Sequence[Phase],
        callbacks: Iterable[keras.callbacks.Callback],
        steps: int | None,
        verbose: Any,
        step: Step,
    ) -> tuple[int, list[tuple[Any, Any, Any]]]:
        """The steps a call, unless the user has chosen them, and what to pass to Keras."""
        held = [self._hold(phase, step) for phase in phases]
        if steps is None:
            # With no known end, the bar would count whole calls as if they were full.
            can_count = not verbose or phases[0].steps_an_epoch < math.inf
            is_watched = self.model.run_eagerly or any(map(_watches_batches, callbacks))
            steps = self._most_steps(phases, held) if can_count and not is_watched else 1
        given = []
        for phase, batches in zip(phases, held, strict=True):
            if batches and steps <= batches.most_steps:
                batches.steps_a_call = steps
                given.append((batches, None, None))
            else:
                given.append(phase.source.for_keras)
        return steps, given

    def _hold(self, phase: Phase, step: Step) -> SuperBatches | None:
        if not (self.takes_super_batches and phase.arrays):
            return None
        batches = SuperBatches(phase.arrays, phase.batch_size, phase.steps, phase.shuffle)
        entries = entries_a_step(step, batches.size)
        has_filters = any(len(weight.shape) > 2 for weight in self.model.weights)
        batches.is_light = entries < _LIGHT_ENTRIES and not has_filters
        is_short = batches.num_batches <= _MOST_STEPS_A_CALL and not has_filters
        batches.starts_slowly = is_short and len(step.updates.weights) > _MANY_WEIGHTS
        has_many_batches = batches.num_batches >= _MANY_BATCHES
        is_cheap = entries < _FEW_ENTRIES or has_many_batches or batches.starts_slowly
        batches.fills = is_cheap and admits_filler(step, phase.training, self.draws_by_position)
        return batches

    def _most_steps(self, phases: Sequence[Phase], held: Sequence[SuperBatches | None]) -> int:
        """Keras runs whole calls, so their length must divide any limit on a phase's steps."""
        most = self.most_steps(phases, has_streams=not all(held))
        most = min([most, *(batches.most_steps for batches in held if batches)])
        limits = [phase.steps for phase in phases if phase.steps]
        return max(n for n in range(1, most + 1) if all(limit % n == 0 for limit in limits))


def loop_for(model: keras.Model) -> Loop:
    name = keras.backend.backend()
    return importlib.import_module(f"{__package__}.{name}_loop").BackendLoop(model)


def _watches_batches(callback: keras.callbacks.Callback) -> bool:
    is_stock = type(callback).__module__.startswith("keras.")
    if is_stock and getattr(callback, "save_freq", 0) == "epoch":
        return False
    base = keras.callbacks.Callback
    return any(
        getattr(getattr(callback, hook), "__func__", None) is not getattr(base, hook)
        for hook in _BATCH_HOOKS
    )

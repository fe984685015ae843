"""A forward pass through the shared layers, stage by stage, and the backward passes after it."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import keras
from keras import ops

from mtl_keras.balancers.jacobian import Block
from mtl_keras.training.backend import backend
from mtl_keras.training.backend.base import ByTask, stack_cotangents
from mtl_keras.training.graph.executor import Values
from mtl_keras.training.graph.graph import Value
from mtl_keras.training.graph.sharing import Sharing, distinct
from mtl_keras.training.step.engine import Engine
from mtl_keras.training.step.gradients import Gradients
from mtl_keras.training.step.stage import Blocks, Stage
from mtl_keras.types import Tensor


class Trunk:
    """With several stages, the tasks' gradients exist for only one of them at a time.

    Attributes:
        values: The results that the heads read, among others.
        masks: Their padding masks.
    """

    def __init__(
        self, stages: Sequence[Stage], engine: Engine, sharing: Sharing, fixed: Values
    ) -> None:
        self.stages, self._tasks = stages, sharing.num_tasks
        self._first_stage = {id(w): stage for stage in reversed(stages) for w in stage.weights}
        self.weights = distinct(weight for stage in stages for weight in stage.weights)
        made_by = {v: stage for stage in stages for call in stage.calls for v in call.results}
        results: dict[Stage, dict[Value, None]] = {stage: {} for stage in stages}
        # A stage hands on what the heads or other stages read.
        readers = [(None, values) for values in sharing.frontier.values()]
        readers += [(None, [call.notes]) for call in sharing.trunk if call.notes]
        for reader, values in [*readers, *((s, c.inputs) for s in stages for c in s.calls)]:
            for value in values:
                if made_by.get(value, reader) is not reader:
                    results[made_by[value]][value] = None
        self.values: Values = {}
        self.masks: Values = {}
        masks = self.masks if sharing.graph.has_masks else None
        for stage, own in results.items():
            self.values |= stage.run(engine.forward(sharing), fixed, self.values, list(own), masks)
        self.penalties = [penalty for stage in stages for penalty in stage.penalties]

    def gradient(self, weight: keras.Variable, columns: Tensor) -> Tensor:
        """A weight's gradient from a vector with an entry for each column of its block."""
        # A table's block may have only some of its rows.
        shape = (-1, *weight.shape[1:]) if len(weight.shape) > 1 else weight.shape
        return self._first_stage[id(weight)].gradient(weight, ops.reshape(columns, shape))

    def add_gradients(
        self,
        gradients: Gradients,
        cotangents: Values,
        penalty_factor: Tensor | None,
        weights: Sequence[keras.Variable],
    ) -> None:
        """One backward pass."""
        wanted, cotangents = set(map(id, weights)), dict(cotangents)
        for stage, goes_on in self._back_to(wanted):
            found, arrivals = stage.backward(cotangents, penalty_factor, wanted, goes_on)
            for weight, gradient in found:
                gradients.add([weight], [gradient])
            for value, new in arrivals.items():
                cotangents[value] = cotangents[value] + new if value in cotangents else new

    def map_blocks[T](
        self,
        function: Callable[[keras.Variable, Block], T],
        cotangents: Mapping[Value, ByTask],
        weights: Sequence[keras.Variable],
    ) -> list[T]:
        """Goes back once for each task, and gives each weight's block to `function`, last first."""
        wanted, waiting = set(map(id, weights)), dict(cotangents)
        results: dict[int, T] = {}
        partial: Blocks = {}
        latest: list[T] = []
        for stage, goes_on in self._back_to(wanted):
            with backend.after(latest):
                blocks, arrivals = stage.backward_each(waiting, self._tasks, wanted, goes_on)
            for value in stage.outputs:
                waiting.pop(value, None)
            for value, new in arrivals.items():
                old = stack_cotangents(waiting.get(value))
                waiting[value] = new if old is None else old + new
            done = len(results)
            for weight in (w for w in reversed(stage.weights) if id(w) in wanted):
                key = id(weight)
                partial[key] = partial[key] + blocks.pop(key) if key in partial else blocks.pop(key)
                if self._first_stage[key] is stage:
                    results[key] = function(weight, partial.pop(key))
            latest = list(results.values())[done:] or latest
        return [results[id(weight)] for weight in weights]

    def _back_to(self, wanted: set[int]) -> Iterator[tuple[Stage, bool]]:
        """The stages from the last to the first with a wanted weight, and whether more follow."""
        holding = [
            i for i, s in enumerate(self.stages) if not wanted.isdisjoint(map(id, s.weights))
        ]
        for index in reversed(range(min(holding, default=len(self.stages)), len(self.stages))):
            yield self.stages[index], index > holding[0]

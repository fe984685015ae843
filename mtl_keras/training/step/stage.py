"""A run of calls that is differentiated as one function."""

import math
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
from keras import ops

from mtl_keras import devices
from mtl_keras.balancers.jacobian import Block
from mtl_keras.training.backend import backend
from mtl_keras.training.backend.base import ByTask
from mtl_keras.training.graph.executor import Executor, Values
from mtl_keras.training.graph.graph import Call, Value
from mtl_keras.training.graph.masks import mask_of, with_mask
from mtl_keras.training.graph.sharing import trainable
from mtl_keras.types import Tensor

Blocks = dict[int, Block]
"""By the `id` of their weight."""


class Stage:
    """Runs its calls once, and can then go back through them many times.

    Attributes:
        sources: For each of `weights`, what to differentiate by.
        inputs: The values from earlier stages that a gradient can go back to.
        outputs: Those that it can come from.
        penalties: What the layers added with `add_loss`.
    """

    def __init__(self, calls: Sequence[Call]) -> None:
        self.calls, self.weights = calls, trainable(calls)
        self.sources: Sequence[keras.Variable | Tensor] = self.weights

    def start(self, sources: Sequence[Tensor]) -> tuple[Sequence[Call], Values]:
        """Given the sources' values, the calls to run, and the results of the others."""
        return self.calls, {}

    def gradient(self, weight: keras.Variable, by_source: Tensor) -> Tensor:
        """A weight's gradient from that of its source."""
        return by_source

    def run(
        self,
        executor: Executor,
        fixed: Values,
        earlier: Values,
        results: Sequence[Value],
        masks: Values | None,
    ) -> Values:
        """Returns `results`, and updates `masks` if the model has any.

        Args:
            fixed: The values that need no differentiating.
            earlier: The results of earlier stages.
        """
        read = dict.fromkeys(v for call in self.calls for v in call.inputs if v in earlier)
        self.inputs = [value for value in read if value.is_float]
        self.outputs = [value for value in results if value.is_float]
        others, count = [value for value in results if not value.is_float], len(self.sources)

        def run(sources: list[Tensor]) -> tuple[list[Tensor], Any]:
            given = earlier | dict(zip(self.inputs, sources[count:], strict=True))
            calls, values = self.start(sources[:count])
            values |= fixed | {v: with_mask(given[v], (masks or {}).get(v)) for v in read}
            penalties = executor.run(calls, values, True)
            for value in read:
                if masks and masks.get(value) is not None and mask_of(values[value]) is None:
                    masks[value] = None  # Attention has taken it off.
            found = [] if masks is None else [mask_of(values[v]) for v in self.outputs]
            extras = [values[value] for value in others]
            return [values[value] for value in self.outputs] + penalties, (extras, found)

        outputs, (extras, found), self._pullback = backend.differentiate(
            run, [*self.sources, *map(earlier.get, self.inputs)]
        )
        self.penalties = outputs[len(self.outputs) :]
        if masks is not None:
            masks.update(zip(self.outputs, found, strict=True))
        made = dict(zip([*others, *self.outputs], [*extras, *outputs], strict=False))
        self._known = ChainMap(made, earlier, fixed)
        return made

    def read(self, value: Value) -> Tensor:
        """What one of the stage's inputs or outputs was."""
        return self._known[value]

    def backward(
        self, cotangents: Values, penalty_factor: Tensor | None, wanted: set[int], goes_on: bool
    ) -> tuple[Iterator[tuple[keras.Variable, Tensor]], Values]:
        """One backward pass, to the `wanted` weights' `id`s and, if it `goes_on`, to the inputs."""
        weights, inputs, positions = self._targets(wanted, goes_on)
        seeds = [cotangents.get(v) for v in self.outputs] + [penalty_factor] * len(self.penalties)
        found = [g if g is None else backend.dense(g) for g in self._pullback(seeds, positions)]
        own = zip(weights, found, strict=False)
        arrivals = zip(inputs, found[len(weights) :], strict=True)
        return (
            ((weight, self.gradient(weight, g)) for weight, g in own if g is not None),
            {value: cotangent for value, cotangent in arrivals if cotangent is not None},
        )

    def backward_each(
        self, cotangents: Mapping[Value, ByTask], tasks: int, wanted: set[int], goes_on: bool
    ) -> tuple[Blocks, Values]:
        """The same for each task. The inputs' cotangents are stacked on a first axis of tasks."""
        weights, inputs, positions = self._targets(wanted, goes_on)
        seeds = [cotangents.get(v) for v in self.outputs] + [None] * len(self.penalties)
        found = self._pullback.each(seeds, tasks, positions) if positions else []
        own = zip(weights, found, strict=False)
        arrivals = zip(inputs, found[len(weights) :], strict=True)
        return (
            {id(w): Block(devices.all_sum(matrix), math.prod(w.shape)) for w, matrix in own},
            {v: ops.reshape(flat, (tasks, *ops.shape(self.read(v)))) for v, flat in arrivals},
        )

    def _targets(
        self, wanted: set[int], goes_on: bool
    ) -> tuple[list[keras.Variable], list[Value], list[int]]:
        """The weights and inputs to go back to, and their positions among the sources."""
        own = [i for i, weight in enumerate(self.weights) if id(weight) in wanted]
        inputs, count = self.inputs if goes_on else [], len(self.weights)
        return [self.weights[i] for i in own], inputs, [*own, *range(count, count + len(inputs))]

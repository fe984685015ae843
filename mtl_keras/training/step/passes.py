"""One forward pass over a batch, and the backward passes that can follow it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import keras
from keras import ops

from mtl_keras import devices, keras_internals
from mtl_keras.balancers.jacobian import Block, Products, total_products
from mtl_keras.training.backend import backend
from mtl_keras.training.backend.base import ByTask, Cotangents, stack_cotangents
from mtl_keras.training.graph.executor import Values
from mtl_keras.training.graph.graph import Call, Value
from mtl_keras.training.graph.masks import mask_of, with_mask
from mtl_keras.training.graph.sharing import Sharing, trainable
from mtl_keras.training.objective.measurements import Measurements
from mtl_keras.training.objective.measuring import gather
from mtl_keras.training.objective.objective import Objective
from mtl_keras.training.step.engine import Engine, Forward, Reshape
from mtl_keras.training.step.gradients import Gradients
from mtl_keras.training.step.stage import Stage
from mtl_keras.training.step.trunk import Trunk
from mtl_keras.types import Tensor


class Results(NamedTuple):
    """What a forward pass yields.

    Attributes:
        totals: For each task, the sum of losses to train on.
        penalties: Those that layers added with `add_loss`.
        notes: What each layer that learns from rewards recorded.
    """

    totals: Tensor
    penalties: list[Tensor]
    measurements: Measurements
    notes: list[Any]


@dataclasses.dataclass
class Inputs:
    """What a pass starts from.

    Attributes:
        values: The model's inputs, and the results of the calls that need no differentiating.
        labels: By task; likewise `weights`.
    """

    engine: Engine
    objective: Objective
    sharing: Sharing
    values: Values
    labels: Mapping[str, Tensor]
    weights: Mapping[str, Tensor]
    reshape: Reshape | None = None

    def run(self, training: bool) -> Results:
        """Runs the trunk and the heads."""
        return self.run_calls(self.sharing.trunk + self.sharing.heads, {}, training)

    def run_calls(self, calls: Sequence[Call], known: Values, training: bool) -> Results:
        forward, values = self.engine.forward(self.sharing), self.values | known
        penalties = forward.run(calls, values, training)
        return self.finish(forward, penalties, lambda _, value: values[value])

    def finish(
        self, forward: Forward, penalties: list[Tensor], read: Callable[[int | None, Value], Tensor]
    ) -> Results:
        """Measures the tasks, each of which may `read` a tensor of its own for a value."""
        operands = {
            term: gather(term, partial(read, term.index), self.labels, self.weights)
            for term in self.objective.terms
        }
        totals, measurements = forward.measure(operands, self.reshape)
        notes = [read(None, call.notes) for call in self.sharing.learners if call.notes]
        return Results(totals, penalties, measurements, notes)


def _differentiate(run: Callable[[list[Tensor]], Results], sources: Sequence[Any]) -> Any:
    """Returns the results, and the pullback of their totals and penalties."""

    groups: list[tuple[int, ...]] = []  # Only tensors can be returned.

    def split(values: list[Tensor]) -> tuple[list[Tensor], Any]:
        totals, penalties, measurements, notes = run(values)
        groups.extend(measurements.groups)
        return [totals, *penalties], (list(measurements.parts), notes)

    (totals, *penalties), (parts, notes), pullback = backend.differentiate(split, sources)
    return Results(totals, penalties, Measurements(groups, parts), notes), pullback


class WholePass:
    """For when only the gradient of a weighted sum of the losses is needed."""

    results: Results

    def __init__(self, inputs: Inputs, stage: Stage) -> None:
        self._stage = stage
        self.results, self._pullback = _differentiate(
            lambda sources: inputs.run_calls(*stage.start(sources), True), stage.sources
        )

    def add_gradients(self, gradients: Gradients, factors: Tensor, penalty_factor: Tensor) -> None:
        cotangents = [factors] + [penalty_factor] * len(self.results.penalties)
        weights = self._stage.weights
        found = self._pullback(cotangents, range(len(weights)))
        gradients.add(weights, map(self._stage.gradient, weights, found, strict=True))


class StagedPass:
    """For when each task's own gradient is needed.

    Every head reads its own copy of the trunk's outputs, so one backward pass through all the
    heads gives each task's gradient there. Only the trunk is ever differentiated once a task.
    """

    results: Results

    def __init__(self, inputs: Inputs, stages: Sequence[Stage]) -> None:
        self._inputs, self._sharing = inputs, inputs.sharing
        self._head_weights = trainable(self._sharing.heads)
        frontier = self._sharing.frontier
        self._entries = [(task, v) for task in frontier for v in frontier[task] if v.is_float]
        calls = self._sharing.trunk + self._sharing.heads
        with keras_internals.without_cudnn(call.operation for call in calls):
            self.trunk = Trunk(stages, inputs.engine, self._sharing, inputs.values)
            heads = self._run_heads(self.trunk.values, self.trunk.masks)
        self._head_penalties = heads.penalties
        self.results = heads._replace(penalties=self.trunk.penalties + heads.penalties)

    def _run_heads(self, trunk: Values, masks: Values) -> Results:
        def run(sources: list[Tensor]) -> Results:
            values = self._inputs.values | trunk
            copies = dict(zip(self._entries, sources[len(self._head_weights) :], strict=True))

            last_read: Values = {}

            def read(task: int | None, value: Value) -> Tensor:
                tensor = copies.get((task, value), values[value])
                if masks.get(value) is None:
                    return tensor
                # Attention may have taken the mask off, in any task's head.
                mask = mask_of(last_read[value]) if value in last_read else masks[value]
                last_read[value] = with_mask(ops.copy(tensor), mask)
                return last_read[value]

            def read_for(call: Call, value: Value) -> Tensor:
                return read(self._sharing.head_owner(call), value)

            pairs = [(copy, trunk[value]) for (_, value), copy in copies.items()]
            forward = self._inputs.engine.forward(self._sharing, pairs)
            penalties = forward.run(self._sharing.heads, values, True, read_for)
            return self._inputs.finish(forward, penalties, read)

        sources = [*self._head_weights, *(trunk[value] for _, value in self._entries)]
        results, self._heads = _differentiate(run, sources)
        return results

    def backward_through_heads(self, factors: Tensor) -> None:
        """Differentiates each task's total times its factor, as far as the trunk."""
        cotangents = [factors] + [None] * len(self._head_penalties)
        self._head_gradients, self._arrivals = self._through_heads(cotangents)

    def map_blocks[T](
        self, function: Callable[[keras.Variable, Block], T], weights: Sequence[keras.Variable]
    ) -> list[T]:
        """What `function` makes of each of these trunk weights, and of its tasks' gradients."""
        return self.trunk.map_blocks(function, self._by_task, weights)

    def gram_matrix(self, weights: Sequence[keras.Variable]) -> Products:
        """The products of the tasks' gradients of these trunk weights."""
        return total_products(self.map_blocks(lambda _, block: block.products(), weights))

    def representation_blocks(self) -> list[Block]:
        """The tasks' gradients of each output of the trunk."""
        stacks = [
            stack for stack in map(stack_cotangents, self._by_task.values()) if stack is not None
        ]
        flat = (ops.cast(ops.reshape(stack, (stack.shape[0], -1)), "float32") for stack in stacks)
        return [Block(devices.all_concatenate(matrix, axis=1)) for matrix in flat]

    def add_head_gradients(self, gradients: Gradients, factors: Tensor) -> None:
        by_task = ops.unstack(factors)
        for weight, gradient in zip(self._head_weights, self._head_gradients, strict=True):
            owner = self._sharing.owner(weight)
            if gradient is not None and owner is not None:
                gradients.add([weight], [backend.dense(gradient) * by_task[owner]])

    def add_trunk_gradients(
        self, gradients: Gradients, factors: Tensor, weights: Sequence[keras.Variable]
    ) -> None:
        """One pass through the trunk, for the tasks' weighted sum."""
        if weights:
            by_task = ops.unstack(factors)
            weighted = {
                (task, value): ops.cast(ops.cast(c, "float32") * by_task[task], c.dtype)
                for (task, value), c in self._arrivals.items()
                if task is not None
            }
            self.trunk.add_gradients(gradients, _merge(weighted), None, weights)

    def add_penalty_gradients(self, gradients: Gradients, factor: Tensor) -> None:
        arrivals: dict[tuple[int | None, Value], Tensor] = {}
        if self._head_penalties:
            own, arrivals = self._through_heads([None] + [factor] * len(self._head_penalties))
            gradients.add(self._head_weights, own)
        if self.results.penalties:
            self.trunk.add_gradients(gradients, _merge(arrivals), factor, self.trunk.weights)

    @cached_property
    def _by_task(self) -> dict[Value, ByTask]:
        terms = self._inputs.objective.terms
        exits = dict.fromkeys(value for _, value in self._entries)
        return {v: [self._arrivals.get((term.index, v)) for term in terms] for v in exits}

    def _through_heads(self, cotangents: Cotangents) -> tuple[list[Any], dict[Any, Tensor]]:
        count = len(self._head_weights)
        found = self._heads(cotangents, range(count + len(self._entries)))
        arrivals = zip(self._entries, found[count:], strict=True)
        return found[:count], {key: backend.dense(c) for key, c in arrivals if c is not None}


def _merge(arrivals: Mapping[tuple[int | None, Value], Tensor]) -> Values:
    sums: Values = {}
    for (_, value), cotangent in arrivals.items():
        sums[value] = sums[value] + cotangent if value in sums else cotangent
    return sums

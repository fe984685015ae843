"""One forward pass over a batch, and the backward passes that can follow it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import keras
from keras import ops

from mtl_keras import devices
from mtl_keras.tasks import Task
from mtl_keras.training.backend import Cotangents, backend
from mtl_keras.training.gradients import Gradients
from mtl_keras.training.graph import Step, Value
from mtl_keras.training.labels import Packed
from mtl_keras.training.lookups import Lookup
from mtl_keras.training.masks import mask_of, with_mask
from mtl_keras.training.measuring import measure
from mtl_keras.training.objective import Measure, Objective
from mtl_keras.training.running import run
from mtl_keras.training.sharing import Sharing, trainable
from mtl_keras.training.stacks import Stacks
from mtl_keras.types import Tensor


@dataclasses.dataclass
class Inputs:
    """What a pass starts from.

    Attributes:
        values: The model's inputs and the results of the fixed steps.
        reshape: A balancer's change to each example's loss.
    """

    objective: Objective
    sharing: Sharing
    values: dict[Value, Tensor]
    packed: Packed
    reshape: Callable[[Task, Tensor], Tensor] | None = None

    def measure(
        self, read: Callable[[int, Value], Tensor], stacks: Stacks
    ) -> tuple[Tensor, list[Measure]]:
        return measure(self.objective, read, self.packed, self.reshape, stacks)

    def forward(self, training: bool) -> tuple[Tensor, list[Tensor], list[Measure], list[Any]]:
        """Runs the trunk and the heads. Returns totals, penalties, measures and notes."""
        values, steps = dict(self.values), self.sharing.trunk + self.sharing.heads
        stacks = Stacks()
        penalties = run(steps, self.sharing, values, training, stacks)
        totals, measures = self.measure(lambda _, value: values[value], stacks)
        return totals, penalties, measures, _notes(self.sharing, values)


class WholePass:
    """For when only the gradient of a weighted sum of the losses is needed.

    Attributes:
        penalties: Those that layers added with `add_loss`.
        notes: What each layer that learns from rewards recorded.
    """

    def __init__(self, inputs: Inputs) -> None:
        self._variables = trainable(inputs.sharing.trunk + inputs.sharing.heads)

        def forward(_: Any) -> tuple[list[Tensor], Any]:
            totals, penalties, *extras = inputs.forward(training=True)
            return [totals, *penalties], extras

        outputs, extras, self._pullback = backend.differentiate(forward, self._variables)
        self.penalties, (self.measures, self.notes) = outputs[1:], extras

    def add_gradients(self, gradients: Gradients, weights: Tensor, penalty_weight: Tensor) -> None:
        cotangents = [weights] + [penalty_weight] * len(self.penalties)
        gradients.add(self._variables, self._pullback(cotangents, range(len(self._variables))))


class StagedPass:
    """For when each task's own gradient is needed.

    Every head reads its own copy of the trunk's outputs, so one backward pass through all the
    heads gives each task's gradient there. Only the trunk is ever differentiated once a task.
    """

    def __init__(self, inputs: Inputs, lookups: Sequence[Lookup], has_masks: bool) -> None:
        self._inputs, self._sharing, self._has_masks = inputs, inputs.sharing, has_masks
        self._lookups = {id(lookup.table): lookup for lookup in lookups}
        self._trunk_weights = trainable(self._sharing.trunk)
        self._head_weights = trainable(self._sharing.heads)
        self._position = {id(weight): i for i, weight in enumerate(self._trunk_weights)}
        frontier = self._sharing.frontier
        self._entries = [(task, v) for task in frontier for v in frontier[task] if _is_float(v)]
        self._exits = list(dict.fromkeys(value for _, value in self._entries))
        with _without_cudnn(self._sharing.trunk + self._sharing.heads):
            self._run_heads(*self._run_trunk())
        self.penalties = self._trunk_penalties + self._head_penalties

    def _run_trunk(self) -> tuple[dict[Value, Tensor], dict[Value, Tensor]]:
        sharing, lookups = self._sharing, self._lookups
        read = dict.fromkeys(v for values in sharing.frontier.values() for v in values)
        others = [v for v in read if not _is_float(v)] + [s.notes for s in sharing.trunk if s.notes]
        masked = list(read) if self._has_masks else []
        replaced = {step for lookup in lookups.values() for step in lookup.steps}

        def forward(sources: Sequence[Tensor]) -> tuple[list[Tensor], Any]:
            values = dict(self._inputs.values)
            for key, lookup in lookups.items():
                values.update(lookup.outputs(sources[self._position[key]]))
            steps = [step for step in sharing.trunk if step not in replaced]
            penalties = run(steps, sharing, values, True, Stacks())
            extras = [values[v] for v in others], [mask_of(values[v]) for v in masked]
            return [values[value] for value in self._exits] + penalties, extras

        sources = [lookups[id(w)].rows if id(w) in lookups else w for w in self._trunk_weights]
        outputs, (extras, masks), self._trunk = backend.differentiate(forward, sources)
        self._trunk_penalties = outputs[len(self._exits) :]
        values = dict(zip(others, extras, strict=True)) | dict(
            zip(self._exits, outputs, strict=False)
        )
        return values, dict(zip(masked, masks, strict=True))

    def _run_heads(self, trunk: Mapping[Value, Tensor], masks: Mapping[Value, Tensor]) -> None:
        def forward(sources: Sequence[Tensor]) -> tuple[list[Tensor], Any]:
            values = {**self._inputs.values, **trunk}
            copies = dict(zip(self._entries, sources[len(self._head_weights) :], strict=True))

            def read(task: int | None, value: Value) -> Tensor:
                return with_mask(copies.get((task, value), values[value]), masks.get(value))

            def read_for(step: Step, value: Value) -> Tensor:
                return read(self._sharing.head_owner(step), value)

            stacks = Stacks((copy, trunk[value]) for (_, value), copy in copies.items())
            penalties = run(self._sharing.heads, self._sharing, values, True, stacks, read_for)
            totals, measures = self._inputs.measure(read, stacks)
            return [totals, *penalties], (measures, _notes(self._sharing, values))

        sources = [*self._head_weights, *(trunk[value] for _, value in self._entries)]
        outputs, (self.measures, self.notes), self._heads = backend.differentiate(forward, sources)
        self._head_penalties = outputs[1:]

    def backward_through_heads(self, factors: Tensor) -> None:
        """Differentiates each task's total times its factor, as far as the trunk."""
        cotangents = [factors] + [None] * len(self._head_penalties)
        self._head_gradients, self._arrivals = self._through_heads(cotangents)

    def task_gradients(self, weights: Sequence[keras.Variable]) -> list[Tensor]:
        """For each of these trunk weights, a (tasks, size) matrix."""
        wanted = [self._position[id(weight)] for weight in weights]
        return [devices.all_sum(block) for block in self._trunk.each(self._by_task, wanted)]

    def representation_gradients(self) -> list[Tensor]:
        """For each output of the trunk, a (tasks, size) matrix."""
        blocks = (
            [
                ops.zeros_like(next(c for c in seeds if c is not None)) if c is None else c
                for c in seeds
            ]
            for seeds in zip(*self._by_task, strict=True)
            if any(c is not None for c in seeds)
        )
        rows = (ops.reshape(ops.stack(block), (len(block), -1)) for block in blocks)
        return [devices.all_concatenate(ops.cast(block, "float32"), axis=1) for block in rows]

    def add_head_gradients(self, gradients: Gradients, weights: Tensor) -> None:
        weights = ops.unstack(weights)
        for variable, gradient in zip(self._head_weights, self._head_gradients, strict=True):
            owner = self._sharing.owner(variable)
            if gradient is not None and owner is not None:
                gradients.add([variable], [backend.dense(gradient) * weights[owner]])

    def add_trunk_gradients(
        self, gradients: Gradients, weights: Tensor, variables: Sequence[keras.Variable]
    ) -> None:
        """One pass through the trunk, for the tasks' weighted sum."""
        if variables:
            weights = ops.unstack(weights)
            weighted = {
                (task, value): ops.cast(ops.cast(c, "float32") * weights[task], c.dtype)
                for (task, value), c in self._arrivals.items()
                if task is not None
            }
            self._add_from_trunk(gradients, self._merge(weighted, None), variables)

    def add_penalty_gradients(self, gradients: Gradients, weight: Tensor) -> None:
        arrivals: dict[tuple[int | None, Value], Tensor] = {}
        if self._head_penalties:
            own, arrivals = self._through_heads([None] + [weight] * len(self._head_penalties))
            gradients.add(self._head_weights, own)
        if self.penalties:
            self._add_from_trunk(gradients, self._merge(arrivals, weight), self._trunk_weights)

    def as_gradient(self, variable: keras.Variable, block: Tensor) -> Tensor:
        """Gives a flat direction for a trunk weight that weight's shape."""
        lookup = self._lookups.get(id(variable))
        return lookup.table_gradient(block) if lookup else ops.reshape(block, variable.shape)

    @cached_property
    def _by_task(self) -> list[Cotangents]:
        no_penalties = [None] * len(self._trunk_penalties)
        return [
            [self._arrivals.get((term.index, value)) for value in self._exits] + no_penalties
            for term in self._inputs.objective.terms
        ]

    def _through_heads(self, cotangents: Cotangents) -> tuple[list[Any], dict[Any, Tensor]]:
        count = len(self._head_weights)
        found = self._heads(cotangents, range(count + len(self._entries)))
        arrivals = zip(self._entries, found[count:], strict=True)
        return found[:count], {key: backend.dense(c) for key, c in arrivals if c is not None}

    def _merge(self, arrivals: Mapping[Any, Tensor], penalty_weight: Tensor | None) -> Cotangents:
        sums: dict[Value, Tensor] = {}
        for (_, value), cotangent in arrivals.items():
            sums[value] = sums[value] + cotangent if value in sums else cotangent
        return [sums.get(v) for v in self._exits] + [penalty_weight] * len(self._trunk_penalties)

    def _add_from_trunk(
        self, gradients: Gradients, cotangents: Cotangents, variables: Sequence[keras.Variable]
    ) -> None:
        found = self._trunk(cotangents, [self._position[id(v)] for v in variables])
        for variable, gradient in zip(variables, found, strict=True):
            if gradient is not None and id(variable) in self._lookups:
                gradient = self.as_gradient(variable, backend.dense(gradient))
            gradients.add([variable], [gradient])


@contextlib.contextmanager
def _without_cudnn(steps: Sequence[Step]) -> Iterator[None]:
    """cuDNN's backward pass overwrites what its forward pass kept, so a second one is wrong."""
    layers = (s.operation for s in steps if isinstance(s.operation, keras.Layer))
    parts = (part for layer in layers for part in layer._flatten_layers())
    settings = {part: part.use_cudnn for part in parts if getattr(part, "use_cudnn", False)}
    for part in settings:
        part.use_cudnn = False
    try:
        yield
    finally:
        for part, setting in settings.items():
            part.use_cudnn = setting


def _is_float(value: Value) -> bool:
    return "float" in value.symbol.dtype


def _notes(sharing: Sharing, values: Mapping[Value, Tensor]) -> list[Any]:
    return [values[step.notes] for step in sharing.learners if step.notes]

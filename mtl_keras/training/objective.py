"""What each task's loss is, and where in the graph it reads."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from keras import ops

from mtl_keras.balancers.batch import Outcome
from mtl_keras.tasks import Task
from mtl_keras.training.graph import Graph, Step, Value
from mtl_keras.training.losses import TaskLoss
from mtl_keras.training.scales import TargetScale
from mtl_keras.types import Tensor


class Measure(NamedTuple):
    """What one task did on a batch. Only tensors, so that it can leave a differentiated function.

    Attributes:
        total: The weighted sum of the losses, which is divided by `divisor`.
        count: The number of labelled entries.
        losses: The unweighted loss of each entry, 0 where there is no label.
    """

    total: Tensor
    divisor: Tensor
    count: Tensor
    losses: Tensor
    labels: Tensor
    predictions: Tensor
    mask: Tensor
    weights: Tensor | None


@dataclasses.dataclass
class Term:
    """How one task's loss is computed from the graph.

    Attributes:
        raw: The logits, or the prediction in standard units, where the graph has them.
        row_filter: A step after `output` that says which rows are this task's.
        chain: For an entire-space task, the terms that it is conditional on, nearest first.
    """

    index: int
    task: Task
    loss: TaskLoss
    output: Value
    raw: Value | None
    scale: TargetScale | None
    row_filter: Step | None = None
    chain: Sequence["Term"] = ()

    @property
    def reads(self) -> list[Value]:
        return [self.output, *(term.raw for term in (self, *self.chain) if term.raw)]

    def outcome(self, measure: Measure) -> Outcome:
        task, labels, predictions = self.task, measure.labels, measure.predictions
        if self.loss.reads_logits and self.raw is self.output:
            predictions = getattr(ops, self.loss.activation or "")(predictions)
        deviation = self.scale.std.value if self.scale else None
        return Outcome(task, labels, predictions, measure.mask, measure.weights, deviation)


class Objective:
    """The losses of the tasks that have one.

    Args:
        outputs: The model's symbolic outputs by name.
        losses: The user's losses by task, which replace the defaults.
    """

    def __init__(
        self,
        graph: Graph,
        outputs: Mapping[str, Tensor],
        tasks: Sequence[Task],
        scales: Mapping[str, TargetScale],
        losses: Mapping[str, Any],
    ) -> None:
        self.has_masks = graph.has_masks
        self.terms: list[Term] = []
        for task in tasks:
            identifier = losses.get(task.name, task.loss)
            if identifier is not None:
                output = graph.value_of(outputs[task.name])
                self._add(graph, task, TaskLoss(task, identifier), output, scales.get(task.name))
        self.tasks = [term.task for term in self.terms]
        self.names = [task.name for task in self.tasks]
        for term in self.terms:
            if term.task.entire_space:
                term.chain = self._chain(term)

    def _add(
        self, graph: Graph, task: Task, loss: TaskLoss, output: Value, scale: TargetScale | None
    ) -> None:
        raw = row_filter = None
        if output.step and hasattr(output.step.operation, "own_rows"):
            row_filter, output = output.step, output.step.inputs[0]
        if loss.activation:
            raw = graph.logits_of(output, loss.activation)
            if raw:
                loss.use_logits()
            elif loss.reads_logits:
                raw = output
        elif scale and scale.in_head:
            raw = graph.logits_of(output, "linear")
        if len(output.symbol.shape) > 1 and output.symbol.shape[-1]:
            task = loss.describe(task, output.symbol.shape[-1])
        self.terms.append(Term(len(self.terms), task, loss, output, raw, scale, row_filter))

    def _chain(self, term: Term) -> list[Term]:
        by_name = dict(zip(self.names, self.terms, strict=True))
        chain = [term]
        while (given := chain[-1].task.given) in by_name:
            chain.append(by_name[given])
        if given is not None or not all(link.loss.reads_logits for link in chain):
            raise ValueError(
                f"Task {term.task.name!r} trains on the entire space, so it and the tasks that it "
                "is given must all be outputs with a cross-entropy loss. Leave them out of `loss`."
            )
        return chain[1:]


def align(values: Tensor, like: Tensor, reduce: Callable[..., Tensor]) -> Tensor:
    """Gives `values` the rank of `like`, by adding last axes or reducing them."""
    while len(values.shape) > len(like.shape):
        values = reduce(values, axis=-1)
    while len(values.shape) < len(like.shape):
        values = values[..., None]
    return values

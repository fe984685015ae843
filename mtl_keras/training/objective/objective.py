"""What each task's loss is, and where in the graph it reads."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from mtl_keras.tasks import Task, Undeclared
from mtl_keras.tasks.regression import FOR_POSITIVE
from mtl_keras.training.graph.graph import Value, logits_of, origin, parameters_of
from mtl_keras.training.graph.outputs import Output
from mtl_keras.training.objective.losses import TaskLoss
from mtl_keras.training.objective.scales import TargetScale
from mtl_keras.training.structure import Structure
from mtl_keras.types import Shape


@dataclasses.dataclass(eq=False)
class Term:
    """How one task's loss is computed from the graph.

    Attributes:
        task: With what its loss says about it, if it was declared by name only.
        is_declared: False if it was, and so takes its conventions from Keras.
        raw: Where the graph has them: logits, a head's parameters, or standardised predictions.
        scale: Set if the loss is computed in standard units.
        chain: For an entire-space task, the terms that it is conditional on, nearest first.
    """

    index: int
    task: Task
    is_declared: bool
    loss: TaskLoss
    output: Output
    raw: Value | None
    scale: TargetScale | None
    chain: Sequence[Term] = ()

    @property
    def shape(self) -> Shape:
        return self.output.value.symbol.shape

    @property
    def has_kind(self) -> bool:
        """Whether the form of its labels is known, from its declaration or from its loss."""
        return not isinstance(self.task, Undeclared)

    @property
    def last_layer(self) -> Any:
        """What makes its predictions, or None if they are an input of the model."""
        call = origin(self.output.value).call
        return call and call.operation

    @property
    def reads(self) -> list[Value]:
        raw = (term.raw for term in (self, *self.chain) if term.raw)
        return [self.output.value, *raw, *self.output.reads]

    @property
    def missing_activation(self) -> str | None:
        """If the model outputs logits, the function that makes probabilities of them."""
        return self.loss.activation if self.raw is self.output.value else None


class Objective:
    """The losses of the tasks that have one.

    Args:
        losses: The user's losses by task, which replace the defaults.
    """

    def __init__(self, structure: Structure, losses: Mapping[str, Any]) -> None:
        self.terms: list[Term] = []
        for task in structure.tasks:
            if (identifier := losses.get(task.name, task.loss)) is not None:
                self.terms.append(self._term(structure, task, identifier))
        self.tasks = [term.task for term in self.terms]
        self.names = [task.name for task in self.tasks]
        for term in self.terms:
            if term.task.entire_space:
                term.chain = self._chain(term)

    def refuse_negative_predictions(self) -> None:
        """Refuses a loss that needs positive predictions on an output that can be anything."""
        for term in self.terms:
            is_linear = getattr(term.last_layer, "activation", None) is keras.activations.linear
            if (
                term.loss.needs_positive
                and term.is_declared
                and is_linear
                and not term.task.is_linked
            ):
                term.task.refuse(
                    f"has the loss {term.loss.name}, which needs positive predictions, but its "
                    "output can be negative",
                    FOR_POSITIVE,
                )

    def _term(self, structure: Structure, task: Task, identifier: Any) -> Term:
        output = structure.output(task.name)
        shape = output.value.symbol.shape
        loss = TaskLoss(task, identifier, len(shape))
        scale = structure.scales.get(task.name) if loss.standardizes else None
        raw = None
        if loss.is_own:
            raw = parameters_of(output.value)
        elif loss.activation:
            raw = logits_of(output.value, loss.activation)
            if raw:
                loss.use_logits()
            elif loss.reads_logits:
                raw = output.value
        elif scale and scale.in_head:
            raw = logits_of(output.value, "linear")
        described = loss.describe(task, shape[-1]) if len(shape) > 1 and shape[-1] else task
        is_declared = not isinstance(task, Undeclared)
        return Term(len(self.terms), described, is_declared, loss, output, raw, scale)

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

"""The seam between the mathematics and its speed-ups.

The step gets its parts from an `Engine`. This one has the plain parts, which define the result.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import keras
from keras import ops

from mtl_keras.tasks import Task
from mtl_keras.training.backend import backend
from mtl_keras.training.graph.executor import Executor, Values
from mtl_keras.training.graph.sharing import Sharing
from mtl_keras.training.objective.measurements import Measurements
from mtl_keras.training.objective.measuring import Operands, measure
from mtl_keras.training.objective.metrics import Scorer, TaskMetric
from mtl_keras.training.objective.objective import Term
from mtl_keras.training.step.stage import Stage
from mtl_keras.types import Tensor

Reshape = Callable[[Task, Tensor], Tensor]
"""A balancer's change to a task's loss on each example."""


class Wanted(NamedTuple):
    """The shared weights of which each task's own gradient is needed.

    Attributes:
        only_products: Whether the Gram matrix is all that is read of them.
    """

    weights: Sequence[keras.Variable]
    only_products: bool = True


class Forward(Executor):
    """One forward pass: the layers, then the losses."""

    def measure(
        self, operands: Mapping[Term, Operands], reshape: Reshape | None
    ) -> tuple[Tensor, Measurements]:
        """For each task, the sum to train on and the measurement."""
        found = [
            measure(term, own, reshape and partial(reshape, term.task))
            for term, own in operands.items()
        ]
        totals, parts = zip(*found, strict=True)
        return ops.stack(list(totals)), Measurements([(term.index,) for term in operands], parts)


class Engine:
    def forward(self, sharing: Sharing, copies: Sequence[tuple[Tensor, Tensor]] = ()) -> Forward:
        """Starts a pass, in which each of `copies` stands for a tensor that it equals."""
        return Forward()

    def whole(self, sharing: Sharing, values: Values, optimizer: keras.Optimizer) -> Stage:
        """The trunk and the heads, for one backward pass whose gradients `optimizer` gets."""
        return Stage(sharing.trunk + sharing.heads)

    def stages(self, sharing: Sharing, values: Values, wanted: Wanted) -> list[Stage]:
        """The trunk, for a balancer that reads each task's gradient but needs no columns of 0."""
        return [Stage(sharing.trunk)]

    def scorers(self, task_metrics: Sequence[TaskMetric]) -> Sequence[Scorer]:
        return task_metrics

    def sums(self, gradients: Sequence[Tensor]) -> Tensor:
        """A float32 vector, with the sum of each gradient's entries."""
        return backend.sums(gradients)

    def apply(
        self,
        optimizer: keras.Optimizer,
        gradients: Sequence[Tensor | None],
        weights: Sequence[keras.Variable],
        when: Tensor,
    ) -> None:
        """Takes the optimizer's step if `when` is true."""
        backend.apply(optimizer, gradients, weights, when)

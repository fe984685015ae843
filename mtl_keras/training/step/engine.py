"""The seam between the mathematics and its speed-ups.

The step gets its parts from an `Engine`. This one has the plain parts, which define the result.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import keras
from keras import ops

from mtl_keras.tasks import Task
from mtl_keras.training.graph.executor import Executor, Values
from mtl_keras.training.graph.graph import Call, Value
from mtl_keras.training.graph.sharing import Sharing, trainable
from mtl_keras.training.objective.measuring import Measurement, Operands, measure
from mtl_keras.training.objective.metrics import Scorer, TaskMetric
from mtl_keras.training.objective.objective import Term
from mtl_keras.types import Tensor

Reshape = Callable[[Task, Tensor], Tensor]
"""A balancer's change to a task's loss on each example."""


class Forward(Executor):
    """One forward pass: the layers, then the losses."""

    def measure(
        self, operands: Mapping[Term, Operands], reshape: Reshape | None
    ) -> tuple[Tensor, list[Measurement]]:
        """For each task, the sum to train on and the measurement."""
        found = [
            measure(term, own, reshape and partial(reshape, term.task))
            for term, own in operands.items()
        ]
        return ops.stack([total for total, _ in found]), [measured for _, measured in found]


class Trunk:
    """The shared calls, as a function that can be differentiated once for each task.

    Attributes:
        sources: For each of `weights`, what to differentiate by.
    """

    def __init__(self, sharing: Sharing) -> None:
        self.calls: Sequence[Call] = sharing.trunk
        self.weights = trainable(sharing.trunk)
        self.sources: Sequence[keras.Variable | Tensor] = self.weights

    def start(self, sources: Sequence[Tensor]) -> Values:
        """What must be known before `calls` run, given the sources' values."""
        return {}

    def gradient(self, weight: keras.Variable, by_source: Tensor) -> Tensor:
        """A weight's gradient from that of its source, which may be flat."""
        return ops.reshape(by_source, weight.shape)


class Engine:
    def forward(self, sharing: Sharing, copies: Sequence[tuple[Tensor, Tensor]] = ()) -> Forward:
        """Starts a pass, in which each of `copies` stands for a tensor that it equals."""
        return Forward()

    def trunk(self, sharing: Sharing, values: Mapping[Value, Tensor]) -> Trunk:
        """For a balancer that does not need a gradient for every entry of every weight."""
        return Trunk(sharing)

    def scorers(self, task_metrics: Sequence[TaskMetric]) -> Sequence[Scorer]:
        return task_metrics

    def optimizer(self, optimizer: keras.Optimizer) -> keras.Optimizer:
        """What takes this optimizer's step."""
        return optimizer

"""What a balancer is told about one training batch."""

import dataclasses
from collections.abc import Sequence

from keras import ops

from mtl_keras import devices
from mtl_keras.tasks import Task
from mtl_keras.types import Tensor


@dataclasses.dataclass(frozen=True)
class Outcome:
    """One task's labels beside its predictions.

    Attributes:
        labels: Class ids where a label picks one of the units, else numbers. 0 if missing.
        predictions: Probabilities, or values in the target's units.
        mask: 1.0 where there is a label, else 0.0. A vector, such as a direction, is one label.
        weights: Sample weights times class weights, which broadcast to the mask, or None.
        deviation: A standardised target's standard deviation.
        losses: Each label's unweighted loss.
    """

    task: Task
    labels: Tensor
    predictions: Tensor
    mask: Tensor
    weights: Tensor | None = None
    deviation: Tensor | None = None
    losses: Tensor | None = None

    def correct(self) -> Tensor:
        """For a classification task, 1.0 where the likeliest class is the label."""
        if self.task.has_class_ids:
            return ops.cast(ops.equal(ops.argmax(self.predictions, -1), self.labels), "float32")
        return ops.cast(ops.equal(self.predictions > 0.5, self.labels > 0.5), "float32")


@dataclasses.dataclass(frozen=True)
class Batch:
    """Tensors here have one entry a task, and describe the whole batch across devices.

    Attributes:
        losses: Unweighted losses; 0 for a task with no label.
        active: True for tasks with a label in this batch and a loss weight above 0.
        loss_weights: The user's fixed weights, which multiply whatever the balancer returns.
        norms: Gradient norms on the last shared layer, for a balancer that asks for them.
        outcomes: This device's labels and predictions.
    """

    losses: Tensor
    active: Tensor
    loss_weights: Tensor
    norms: Tensor = None
    outcomes: Sequence[Outcome] = ()

    @staticmethod
    def total(value: Tensor) -> Tensor:
        """Sums over devices. Use it on anything counted from `outcomes`."""
        return devices.all_sum(value)

    @property
    def count(self) -> Tensor:
        """The number of active tasks, or 1 if there are none."""
        return ops.maximum(ops.sum(ops.cast(self.active, "float32")), 1.0)

    def sum(self, values: Tensor, among: Tensor | None = None) -> Tensor:
        """The sum over the active tasks, or over those that `among` marks."""
        values = ops.convert_to_tensor(values)
        return ops.sum(ops.where(self.active if among is None else among, values, 0.0))

    def mean(self, values: Tensor, among: Tensor | None = None) -> Tensor:
        """The mean over the same; 0 if there are none."""
        return ops.divide_no_nan(self.sum(values, among), self.sum(ops.ones_like(values), among))

    def softmax(self, logits: Tensor) -> Tensor:
        """A softmax over the active tasks."""
        return ops.softmax(ops.where(self.active, ops.convert_to_tensor(logits), -1e30))

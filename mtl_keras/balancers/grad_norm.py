"""GradNorm."""

import math

from keras import ops

from mtl_keras import checks
from mtl_keras.adam import Adam
from mtl_keras.balancers.base import LOSS_FLOOR, LossBalancer
from mtl_keras.balancers.batch import Batch
from mtl_keras.saving import register
from mtl_keras.types import Tensor


@register
class GradNorm(LossBalancer):
    """Learns weights that even out gradient norms, with more for tasks that learn slowly.

    With n_i the gradient norm on the last shared layer and r_i the ratio L_i / L_i(0) over its
    mean, the weights descend sum |w_i n_i - mean(w n) r_i^alpha| and are rescaled to sum to T.
    Chen et al. 2018, "GradNorm", algorithm 1.

    Args:
        alpha: How strongly slow tasks are favoured; 0 asks for equal norms.
        learning_rate: Adam's rate for the weights.
        initial_loss: L(0). "first_batch", or "log_classes" for log(number of classes) on
            classification tasks, which does not depend on the initial weights.
    """

    needs_gradient_norms = True
    needs_positive_losses = True

    def __init__(
        self, *, alpha: float = 1.5, learning_rate: float = 0.025, initial_loss: str = "first_batch"
    ) -> None:
        self.alpha = checks.number("alpha", alpha, minimum=0)
        self.learning_rate = checks.positive("learning_rate", learning_rate)
        self.initial_loss = checks.one_of(
            "initial_loss", initial_loss, ["first_batch", "log_classes"]
        )

    def build(self) -> None:
        known = [
            math.log(task.num_classes)
            if task.is_classification and self.initial_loss == "log_classes"
            else 0.0
            for task in self.tasks
        ]
        self.task_weights = self.add_variable("task_weights", 1.0)
        self.first_losses = self.add_variable("first_losses", known)
        self.adam = Adam(self.add_variable, self.learning_rate)

    def weights(self, batch: Batch) -> Tensor:
        # A first loss of 0 says nothing about the task's scale, so wait for a later one.
        first = self.first_losses.value
        self.first_losses.assign(ops.where(first > 0, first, batch.losses))
        old = ops.copy(self.task_weights.value)
        # A task without a gradient would slowly absorb the whole budget.
        moving = batch.active & (batch.norms > 0)
        with self.changing_only(moving):
            excess = old * batch.norms - self.targets(batch, moving)
            # The sign of a rounding error would count as much as that of a real gap.
            is_real = ops.abs(excess) > 1e-5 * old * batch.norms
            gradient = ops.where(is_real, ops.sign(excess) * batch.norms, 0.0)
            new = ops.maximum(old - self.adam.step(gradient), 1e-4)
            budget = ops.divide_no_nan(batch.sum(old, moving), batch.sum(new, moving))
            self.task_weights.assign(new * budget)
        return old

    def targets(self, batch: Batch, among: Tensor | None = None) -> Tensor:
        """The weighted gradient norm that each task should have."""
        remaining = ops.maximum(batch.losses, LOSS_FLOOR) / ops.maximum(
            self.first_losses, LOSS_FLOOR
        )
        slowness = ops.divide_no_nan(remaining, batch.mean(remaining, among))
        return batch.mean(self.task_weights * batch.norms, among) * ops.power(slowness, self.alpha)

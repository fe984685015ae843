"""Fast adaptive multitask optimisation."""

from collections.abc import Mapping

from keras import ops

from mtl_keras import checks
from mtl_keras.adam import Adam
from mtl_keras.balancers.base import LOSS_FLOOR, LossBalancer
from mtl_keras.balancers.batch import Batch
from mtl_keras.saving import register
from mtl_keras.types import Tensor


@register
class FAMO(LossBalancer):
    """Steers all losses to fall at the same relative rate, with no per-task gradients.

    w is proportional to softmax(x) / (L - min_loss). After each step the batch is run again, and
    the logits x move towards the tasks that improved least. Liu et al. 2023, "FAMO".

    Args:
        learning_rate: Adam's rate for the logits.
        decay: Pulls the logits towards 0 (the paper's gamma).
        min_loss: A bound below every loss; one number, or a dict by task.
    """

    needs_losses_after_step = True
    needs_positive_losses = True

    def __init__(
        self,
        *,
        learning_rate: float = 0.025,
        decay: float = 1e-3,
        min_loss: float | Mapping[str, float] = 0.0,
    ) -> None:
        self.learning_rate = checks.positive("learning_rate", learning_rate)
        self.decay = checks.number("decay", decay, minimum=0)
        self.min_loss = min_loss

    def build(self) -> None:
        self.lowest_losses = self.per_task("min_loss", self.min_loss, default=0.0)
        self.logits = self.add_variable("logits")
        self.adam = Adam(self.add_variable, self.learning_rate)

    def weights(self, batch: Batch) -> Tensor:
        return batch.softmax(self.logits - self._log_gaps(batch.losses))

    def after_step(self, batch: Batch, losses: Tensor) -> None:
        shares = batch.softmax(self.logits)
        progress = self._log_gaps(batch.losses) - self._log_gaps(losses)
        gradient = shares * (progress - batch.sum(shares * progress)) + self.decay * self.logits
        self.logits.assign_sub(self.adam.step(gradient))

    def _log_gaps(self, losses: Tensor) -> Tensor:
        return ops.log(ops.relu(ops.subtract(losses, self.lowest_losses)) + LOSS_FLOOR)

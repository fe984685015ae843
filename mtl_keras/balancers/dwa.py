"""Dynamic weight average."""

from keras import ops

from mtl_keras import checks
from mtl_keras.balancers.base import LossBalancer
from mtl_keras.balancers.batch import Batch
from mtl_keras.saving import register
from mtl_keras.types import Tensor


@register
class DWA(LossBalancer):
    """Gives more weight to tasks whose loss fell least between the last two epochs.

    w = T softmax(r / temperature), where r_i is the last epoch's mean loss over the one before.
    The weights are 1 for two epochs. Liu, Johns and Davison 2019, "End-to-End Multi-Task
    Learning with Attention".

    Args:
        temperature: Higher values keep the weights nearer 1.
    """

    def __init__(self, *, temperature: float = 2.0) -> None:
        self.temperature = checks.positive("temperature", temperature)

    def build(self) -> None:
        self.last_losses = self.add_variable("last_losses")
        self.ratios = self.add_variable("ratios", 1.0)

    def weights(self, batch: Batch) -> Tensor:
        return batch.count * batch.softmax(self.ratios / self.temperature)

    def end_epoch(self, losses: Tensor, active: Tensor) -> None:
        comparable = (losses > 0) & (self.last_losses > 0)
        self.ratios.assign(ops.where(comparable, ops.divide_no_nan(losses, self.last_losses), 1.0))
        self.last_losses.assign(losses)

"""The geometric loss strategy."""

from keras import ops

from mtl_keras.balancers.base import LOSS_FLOOR, LossBalancer
from mtl_keras.balancers.batch import Batch
from mtl_keras.saving import register
from mtl_keras.types import Tensor


@register
class GLS(LossBalancer):
    """Minimises the geometric mean M of the losses, so no loss's scale changes the direction.

    w_i = M / (T L_i). Chennupati et al. 2019, "MultiNet++".
    """

    needs_positive_losses = True

    def weights(self, batch: Batch) -> Tensor:
        logs = ops.log(ops.maximum(batch.losses, LOSS_FLOOR))
        return ops.exp(batch.mean(logs) - logs) / batch.count

"""IMTL-L."""

from keras import ops

from mtl_keras import checks
from mtl_keras.adam import Adam
from mtl_keras.balancers.base import LossBalancer
from mtl_keras.balancers.batch import Batch
from mtl_keras.saving import register
from mtl_keras.types import Tensor


@register
class IMTLL(LossBalancer):
    """Learns a scale for each loss that brings it to 1.

    Minimises sum(exp(s_i) L_i - s_i), with s between -30 and 12. Liu et al. 2021, "Towards
    Impartial Multi-task Learning". The paper's full method is the pair `(IMTLL(), IMTLG())`.

    Args:
        learning_rate: Adam's rate for s.
    """

    needs_positive_losses = True

    def __init__(self, *, learning_rate: float = 0.025) -> None:
        self.learning_rate = checks.positive("learning_rate", learning_rate)

    def build(self) -> None:
        self.log_scales = self.add_variable("log_scales")
        self.adam = Adam(self.add_variable, self.learning_rate)

    def weights(self, batch: Batch) -> Tensor:
        weights = ops.exp(self.log_scales)
        step = self.adam.step(weights * batch.losses - 1)
        self.log_scales.assign(ops.clip(self.log_scales - step, -30.0, 12.0))
        return weights

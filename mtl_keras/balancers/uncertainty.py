"""Uncertainty weighting."""

from keras import ops

from mtl_keras import checks
from mtl_keras.adam import Adam
from mtl_keras.balancers.base import LossBalancer
from mtl_keras.balancers.batch import Batch
from mtl_keras.saving import register
from mtl_keras.types import Tensor


@register
class Uncertainty(LossBalancer):
    """Learns each task's noise variance exp(s), and weighs the task by its inverse.

    Kendall, Gal and Cipolla 2018, "Multi-Task Learning Using Uncertainty to Weigh Losses":
    exp(-s) L / 2 + s / 2 for regression and exp(-s) L + s / 2 for classification. s stays
    between -12 and 30, since it would fall for ever on a loss of 0.

    Args:
        form: "kendall", or "liebel_korner" for exp(-s) L / 2 + log(1 + exp(s)) on every task,
            which lets weights grow less (Liebel and Korner 2018).
        learning_rate: Adam's rate for s.
    """

    needs_positive_losses = True

    def __init__(self, *, form: str = "kendall", learning_rate: float = 0.025) -> None:
        self.form = checks.one_of("form", form, ["kendall", "liebel_korner"])
        self.learning_rate = checks.positive("learning_rate", learning_rate)

    def build(self) -> None:
        self.log_variances = self.add_variable("log_variances")
        self.adam = Adam(self.add_variable, self.learning_rate)

    def weights(self, batch: Batch) -> Tensor:
        s, kendall = self.log_variances, self.form == "kendall"
        factors = [1.0 if kendall and task.is_classification else 0.5 for task in self.tasks]
        weights = ops.multiply(factors, ops.exp(-s))
        gradient = (0.5 if kendall else ops.sigmoid(s)) - weights * batch.losses
        s.assign(ops.clip(s - self.adam.step(gradient), -12.0, 30.0))
        return weights

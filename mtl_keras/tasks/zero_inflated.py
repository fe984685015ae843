"""Amounts that are mostly 0 and have a heavy tail, such as spend or watch time."""

import dataclasses

import numpy as np
from keras import ops

from mtl_keras.saving import register
from mtl_keras.tasks.base import Task
from mtl_keras.tasks.binary import with_unseen
from mtl_keras.tasks.count import excess, exp
from mtl_keras.tasks.scores import OF_NUMBERS, mean_of, of_numbers
from mtl_keras.types import Tensor


@register
@dataclasses.dataclass(frozen=True, repr=False)
class ZeroInflated(Task):
    """Amounts of 0 or more. Predicts their mean. Takes `Task`'s arguments.

    The head computes the logit of p = P(y > 0), and the logarithm of m, the mean of the amounts
    above 0. It predicts p m. The loss is the cross-entropy of y > 0, plus for y > 0 half the gamma
    deviance, y / m - 1 - log(y / m). That is least at the true mean whatever the tail's shape,
    which a log-normal likelihood is not. Cragg 1971, "Some Statistical Models for Limited
    Dependent Variables"; Manning and Mullahy 2001, "Estimating Log Models".

    Example:
        >>> mtl.Task.zero_inflated("spend").head(keras.Input((8,))).shape
        (None, 1)
    """

    kind, head_units = "zero_inflated", 2
    label_rule = "Amounts must be finite numbers, 0 or more."
    scores = of_numbers("rmse", "mae", "spearman", "calibration")
    more_scores = OF_NUMBERS

    def is_valid(self, labels: np.ndarray) -> np.ndarray:
        return labels >= 0

    def link(self, parameters: Tensor) -> Tensor:
        return ops.sigmoid(parameters[..., :1]) * exp(parameters[..., 1:])

    def loss(self, labels: Tensor, parameters: Tensor) -> Tensor:
        is_above = ops.cast(labels > 0, "float32")
        of_zeros = ops.binary_crossentropy(is_above, parameters[..., :1], from_logits=True)
        log_ratios = ops.log(ops.where(labels > 0, labels, 1.0)) - parameters[..., 1:]
        return of_zeros + is_above * excess(log_ratios)

    def starting_bias(self, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        above = weights * (labels > 0)
        no, yes = with_unseen(np.array([(weights - above).sum(), above.sum()]), weights)
        return np.log([yes / no, mean_of(labels, above).item() or 1])

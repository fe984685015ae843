"""Amounts that are mostly 0 and have a heavy tail, such as spend or watch time."""

import dataclasses

import numpy as np
from keras import ops

from mtl_keras.saving import register
from mtl_keras.tasks.base import Task
from mtl_keras.tasks.binary import with_unseen
from mtl_keras.tasks.count import exp
from mtl_keras.tasks.scores import OF_NUMBERS, mean_of, of_numbers
from mtl_keras.types import Tensor

_LEAST_SIGMA, _MOST_SIGMA = 0.05, 3.0


@register
@dataclasses.dataclass(frozen=True, repr=False)
class ZeroInflated(Task):
    """Amounts of 0 or more. Predicts their mean. Takes `Task`'s arguments.

    An amount is above 0 with probability p, and then log-normal, so that its mean is
    p exp(mu + sigma^2 / 2). Wang, Liu and Miao 2019, "A Deep Probabilistic Model for Customer
    Lifetime Value Prediction".

    Example:
        >>> mtl.Task.zero_inflated("spend").head(keras.Input((8,))).shape
        (None, 1)
    """

    kind, head_units = "zero_inflated", 3
    label_rule = "Amounts must be finite numbers, 0 or more."
    scores = of_numbers("rmse", "mae", "spearman", "calibration")
    more_scores = OF_NUMBERS

    def is_valid(self, labels: np.ndarray) -> np.ndarray:
        return labels >= 0

    def link(self, parameters: Tensor) -> Tensor:
        logit, mu, sigma = _split(parameters)
        return ops.sigmoid(logit) * exp(mu + ops.square(sigma) / 2)

    def loss(self, labels: Tensor, parameters: Tensor) -> Tensor:
        logit, mu, sigma = _split(parameters)
        is_above = ops.cast(labels > 0, "float32")
        errors = (ops.log(ops.where(labels > 0, labels, 1.0)) - mu) / sigma
        # Without the constants, it has no unit and is never negative, as some balancers need.
        of_amount = ops.log(sigma / _LEAST_SIGMA) + ops.square(errors) / 2
        return ops.binary_crossentropy(is_above, logit, from_logits=True) + is_above * of_amount

    def starting_bias(self, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        above = weights * (labels > 0)
        no, yes = with_unseen(np.array([(weights - above).sum(), above.sum()]), weights)
        logs = np.log(np.where(labels > 0, labels, 1))
        mu = mean_of(logs, above)
        sigma = np.sqrt(mean_of(np.square(logs - mu), above))
        share = ((sigma - _LEAST_SIGMA) / (_MOST_SIGMA - _LEAST_SIGMA)).clip(0.01, 0.99)
        return np.array([np.log(yes / no), *mu, *np.log(share / (1 - share))])


def _split(parameters: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    logit, mu, share = ops.split(parameters, 3, axis=-1)
    return logit, mu, _LEAST_SIGMA + (_MOST_SIGMA - _LEAST_SIGMA) * ops.sigmoid(share)

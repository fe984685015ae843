"""How often something happens."""

import dataclasses

import numpy as np
from keras import ops

from mtl_keras import checks
from mtl_keras.saving import register
from mtl_keras.tasks.base import Task
from mtl_keras.tasks.binary import with_unseen
from mtl_keras.tasks.scores import OF_NUMBERS, Score, of_numbers
from mtl_keras.types import Tensor

# Beyond this, the loss goes on as a straight line, so that its gradient is finite.
_LARGEST_EXPONENT = 20.0


def exp(logs: Tensor) -> Tensor:
    """Finite and above 0, whatever the features."""
    return ops.exp(ops.clip(logs, -80.0, 80.0))


def excess(logs: Tensor) -> Tensor:
    """exp(x) - 1 - x, which is 0 at x = 0 and above 0 elsewhere."""
    capped = ops.minimum(logs, _LARGEST_EXPONENT)
    return ops.expm1(capped) * (1 + (logs - capped)) - capped


def _half_deviance(counts: Tensor, log_means: Tensor) -> Tensor:
    ratios = log_means - ops.log(ops.where(counts > 0, counts, 1.0))
    capped = ops.minimum(log_means, _LARGEST_EXPONENT)
    at_zero = ops.exp(capped) * (1 + (log_means - capped))
    return ops.where(counts > 0, counts * excess(ratios), at_zero)


@register
@dataclasses.dataclass(frozen=True, repr=False)
class Count(Task):
    """Counts or rates of 0 or more. Predicts their mean. Also takes `Task`'s arguments.

    The head computes the mean's logarithm. The loss is half the Poisson deviance: the negative log
    likelihood, less that of a perfect prediction.

    Args:
        units: How many counts a row has. Each may be missing.

    Example:
        >>> model = mtl.models.shared_bottom(keras.Input((4,)), [mtl.Task.count("visits")])
        >>> bool((model.predict(np.random.randn(9, 4), verbose=0)["visits"] > 0).all())
        True
    """

    units: int = 1

    kind, label_rule = "count", "Counts must be finite numbers, 0 or more."
    scores = {
        "deviance": Score.mean(lambda y, means: 2 * _half_deviance(y, ops.log(means)), "min"),
        **of_numbers("rmse", "mae", "calibration"),
    }
    more_scores = OF_NUMBERS

    def settle(self) -> None:
        checks.whole_number("units", self.units, maximum=checks.MOST_CLASSES)

    def is_valid(self, labels: np.ndarray) -> np.ndarray:
        return labels >= 0

    def link(self, parameters: Tensor) -> Tensor:
        return exp(parameters)

    def loss(self, labels: Tensor, parameters: Tensor) -> Tensor:
        return _half_deviance(labels, parameters)

    def starting_bias(self, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        totals = np.array([(labels * weights).sum(axis=0), weights.sum(axis=0)])
        events, rows = with_unseen(totals, weights)
        return np.log(events / rows)

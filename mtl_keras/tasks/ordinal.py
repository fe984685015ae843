"""Classes that have an order, such as grades or stars."""

import dataclasses

import numpy as np
from keras import ops

from mtl_keras.saving import register
from mtl_keras.tasks.binary import with_unseen
from mtl_keras.tasks.multiclass import Multiclass
from mtl_keras.tasks.scores import OF_NUMBERS, Score, sklearn, terms
from mtl_keras.types import Tensor

# A gap is one weight, which Adam would move far more slowly than the many behind the score.
_PACE = 4.0
_FAR = 1e4


def _median(chances: Tensor) -> Tensor:
    return ops.sum(ops.cast(ops.cumsum(chances, axis=-1)[..., :-1] < 0.5, "int32"), axis=-1)


def _steps_off(ids: Tensor, chances: Tensor) -> Tensor:
    return ops.cast(ops.abs(ids - _median(chances)), "float32")


def _kappa(ids: np.ndarray, chances: np.ndarray) -> float:
    kappa = sklearn("cohen_kappa_score", weights="quadratic", labels=range(chances.shape[1]))
    return kappa(ids, terms(_median, chances).astype(int))


def _of_expected_grade(score: Score) -> Score:
    return Score(lambda ids, p: score.function(ids, p @ np.arange(p.shape[1])), score.direction)


@register
@dataclasses.dataclass(frozen=True, repr=False)
class Ordinal(Multiclass):
    """Ordered classes. Predicts each one's probability. Also takes `Task`'s arguments.

    The head computes one score s, and learns rising cut points c: P(y <= k) = sigmoid(c_k - s).
    McCullagh 1980, "Regression Models for Ordinal Data".

    Args:
        classes: A count, or the class values from the lowest to the highest.

    Example:
        >>> mtl.Task.ordinal("grade", ["C", "B", "A"]).head(keras.Input((8,))).shape
        (None, 3)
    """

    kind, activation, head_units = "ordinal", None, 1
    default_metric = "mae"
    scores = {
        "mae": Score.mean(_steps_off, "min"),
        "kappa": Score(_kappa, "max"),
        **{name: Multiclass.scores[name] for name in ("log_loss", "accuracy")},
    }
    more_scores = {
        **Multiclass.scores,
        **Multiclass.more_scores,
        **{name: _of_expected_grade(OF_NUMBERS[name]) for name in ("pearson", "spearman")},
    }

    def settle(self) -> None:
        super().settle()
        self._set(num_constants=self.units - 2)

    def link(self, parameters: Tensor) -> Tensor:
        to_upper, from_lower, widths = self._intervals(parameters)
        # The difference of two sigmoids, as a product that keeps small probabilities.
        return ops.sigmoid(to_upper) * ops.sigmoid(from_lower) * (1 - ops.exp(-widths))

    def loss(self, labels: Tensor, parameters: Tensor) -> Tensor:
        to_upper, from_lower, widths = self._intervals(parameters)
        logs = ops.log_sigmoid(to_upper) + ops.log_sigmoid(from_lower)
        return -ops.sum(labels * (logs + ops.log(-ops.expm1(-widths))), axis=-1)

    def starting_bias(self, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        below = with_unseen(self.count_classes(labels, weights), weights).cumsum()
        cuts = np.log(below[:-1] / (below[-1] - below[:-1]))
        return np.array([1 - cuts[0], *np.log(np.diff(cuts)) / _PACE])

    def _intervals(self, parameters: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each class, the score's distances to the two cut points, and the gap between them."""
        # The parameters are the score and the gaps' logarithms. The first cut point is 1.
        is_gap = np.arange(self.units - 1).clip(max=1).astype("float32")
        gaps = ops.exp(ops.clip(ops.multiply(parameters, _PACE * is_gap), -30.0, 8.0))
        distances = ops.cumsum(gaps, axis=-1) - parameters[..., :1]
        far = ops.ones_like(distances[..., :1]) * _FAR
        return (
            ops.concatenate([distances, far], axis=-1),
            ops.concatenate([far, -distances], axis=-1),
            ops.concatenate([ops.add(gaps, _FAR * (1 - is_gap)), far], axis=-1),
        )

"""Area under the ROC curve that stays right for rare labels."""

from typing import Any

import keras
from keras import ops

from mtl_keras.saving import register
from mtl_keras.types import Tensor

_LOGIT_RANGE = 16.0


@register
class AUC(keras.metrics.Metric):
    """ROC AUC from histograms of the logits, averaged over a multilabel task's labels.

    Keras's own spaces 200 thresholds evenly in probability, which at 0.1% positives puts nearly
    every row in the first bin. While only one class has been seen, the result is 0.5.
    """

    def __init__(self, num_labels: int = 1, name: str = "auc", **kwargs: Any) -> None:
        super().__init__(name=name, **kwargs)
        self.num_labels = num_labels
        self.bins = 4096 if num_labels <= 16 else 1024
        self.counts = self.add_variable((num_labels * 2 * self.bins,), "zeros", name="counts")
        self._direction = "up"

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = 1.0) -> None:
        shape = (-1, self.num_labels)
        weights = ops.reshape(ops.ones_like(y_pred) * sample_weight, shape)
        labels, scores = ops.reshape(y_true, shape), ops.reshape(y_pred, shape)
        position = (ops.log(scores) - ops.log1p(-scores)) / (2 * _LOGIT_RANGE) + 0.5
        bins = ops.cast(ops.clip(position * self.bins, 0, self.bins - 1), "int32")
        histograms = 2 * ops.arange(self.num_labels, dtype="int32") + ops.cast(
            labels > 0.5, "int32"
        )
        slots = ops.reshape(histograms * self.bins + ops.clip(bins, 0, self.bins - 1), (-1,))
        self.counts.assign_add(ops.segment_sum(ops.ravel(weights), slots, self.counts.shape[0]))

    def result(self) -> Tensor:
        counts = ops.reshape(self.counts, (self.num_labels, 2, self.bins))
        negatives, positives = counts[:, 0], counts[:, 1]
        wins = ops.sum(positives * (ops.cumsum(negatives, axis=1) - negatives / 2), axis=1)
        pairs = ops.sum(positives, axis=1) * ops.sum(negatives, axis=1)
        scored = ops.sum(ops.cast(pairs > 0, "float32"))
        mean = ops.divide_no_nan(ops.sum(ops.divide_no_nan(wins, pairs)), scored)
        return ops.where(scored > 0, mean, 0.5)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "num_labels": self.num_labels}

"""Area under the ROC curve that stays right for rare labels."""

from typing import Any

import keras
import numpy as np
from keras import ops

from mtl_keras.saving import register
from mtl_keras.types import Tensor

_LOGIT_RANGE = 16.0


@register
class AUC(keras.metrics.Metric):
    """ROC AUC from histograms of the logits, averaged over a multilabel task's labels.

    Keras's own spaces 200 thresholds evenly in probability, which at 0.1% positives puts nearly
    every row in the first bin. While only one class has been seen, the result is 0.5.

    Args:
        num_tasks: Above 1, the arrays have a first axis of tasks, and so has the result.
    """

    def __init__(
        self, num_labels: int = 1, num_tasks: int = 1, name: str = "auc", **kwargs: Any
    ) -> None:
        super().__init__(name=name, **kwargs)
        self.num_labels, self.num_tasks = num_labels, num_tasks
        self.bins = 4096 if num_labels <= 16 else 1024
        size = num_tasks * num_labels * 2 * self.bins
        self.counts = self.add_variable((size,), "zeros", name="counts")
        self._direction = "up"

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = 1.0) -> None:
        shape = (self.num_tasks, -1, self.num_labels)
        weights = ops.ravel(ops.ones_like(y_pred) * sample_weight)
        labels, scores = ops.reshape(y_true, shape), ops.reshape(y_pred, shape)
        position = (ops.log(scores) - ops.log1p(-scores)) / (2 * _LOGIT_RANGE) + 0.5
        bins = ops.cast(ops.clip(position * self.bins, 0, self.bins - 1), "int32")
        pairs = np.arange(self.num_tasks * self.num_labels, dtype="int32").reshape(shape)
        histograms = ops.add(2 * pairs, ops.cast(labels > 0.5, "int32"))
        slots = ops.ravel(histograms * self.bins + ops.clip(bins, 0, self.bins - 1))
        self.counts.assign_add(ops.segment_sum(weights, slots, self.counts.shape[0]))

    def result(self) -> Tensor:
        counts = ops.reshape(self.counts, (self.num_tasks, self.num_labels, 2, self.bins))
        negatives, positives = ops.unstack(counts, axis=2)
        wins = ops.sum(positives * (ops.cumsum(negatives, axis=2) - negatives / 2), axis=2)
        pairs = ops.sum(positives, axis=2) * ops.sum(negatives, axis=2)
        scored = ops.sum(ops.cast(pairs > 0, "float32"), axis=1)
        mean = ops.divide_no_nan(ops.sum(ops.divide_no_nan(wins, pairs), axis=1), scored)
        areas = ops.where(scored > 0, mean, 0.5)
        return areas if self.num_tasks > 1 else areas[0]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "num_labels": self.num_labels, "num_tasks": self.num_tasks}

"""Area under the ROC curve that stays right for rare labels and for scores that differ little."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from mtl_keras import devices
from mtl_keras.saving import register
from mtl_keras.types import Tensor

_EVEN_RANGE = 16.0  # Above this logit, float32 rounds a probability to 1.
_LOGIT_RANGE = 90.0
_FINEST_DISTANCE = 1e-5


@register
class AUC(keras.metrics.Metric):
    """ROC AUC from histograms of the logits, averaged over a multilabel task's labels.

    Keras's own spaces 200 thresholds evenly in probability, which at 0.1% positives puts nearly
    every row in the first bin. Here half the bins are even in the logit, and half in the logarithm
    of its distance from the first batch's mean. Until both classes are seen, the result is NaN.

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
        # The weighted sum of the first batch's logits, and of its weights.
        self.first = self.add_variable((2, num_tasks, 1, num_labels), "zeros", name="first")

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = 1.0) -> None:
        shape = (self.num_tasks, -1, self.num_labels)
        weights = ops.reshape(ops.ones_like(y_pred) * sample_weight, shape)
        labels, scores = ops.reshape(y_true, shape), ops.reshape(y_pred, shape)
        scores = ops.where(weights > 0, ops.clip(scores, 0.0, 1.0), 0.5)
        logits = ops.clip(ops.log(scores) - ops.log1p(-scores), -_LOGIT_RANGE, _EVEN_RANGE + 1)
        bins = ops.cast(self._positions(logits, weights) * self.bins, "int32")
        pairs = np.arange(self.num_tasks * self.num_labels, dtype="int32").reshape(shape)
        histograms = ops.add(2 * pairs, ops.cast(labels > 0.5, "int32"))
        slots = ops.ravel(histograms * self.bins + ops.clip(bins, 0, self.bins - 1))
        weights = ops.where(ops.isnan(scores), math.nan, weights)
        self.counts.assign_add(ops.segment_sum(ops.ravel(weights), slots, self.counts.shape[0]))

    def result(self) -> Tensor:
        counts = ops.reshape(self.counts, (self.num_tasks, self.num_labels, 2, self.bins))
        negatives, positives = ops.unstack(counts, axis=2)
        wins = ops.sum(positives * (ops.cumsum(negatives, axis=2) - negatives / 2), axis=2)
        pairs = ops.sum(positives, axis=2) * ops.sum(negatives, axis=2)
        scored = ops.sum(ops.cast(pairs > 0, "float32"), axis=1)
        areas = ops.sum(ops.divide_no_nan(wins, pairs), axis=1) / scored
        return areas if self.num_tasks > 1 else areas[0]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "num_labels": self.num_labels, "num_tasks": self.num_tasks}

    def _positions(self, logits: Tensor, weights: Tensor) -> Tensor:
        """From 0 to 1, rising with the logit. Every device must use the same scale."""
        sums = ops.sum(ops.stack([logits * weights, weights]), axis=2, keepdims=True)
        first = ops.convert_to_tensor(self.first)
        first = ops.where(first[1] > 0, first, devices.all_sum(sums))
        self.first.assign(first)
        distances = (logits - ops.divide_no_nan(first[0], first[1])) / _FINEST_DISTANCE
        near = ops.sign(distances) * ops.log1p(ops.abs(distances))
        even = ops.clip(logits / _EVEN_RANGE, -1.0, 1.0)
        return 0.5 + (even + near / math.log1p(2 * _LOGIT_RANGE / _FINEST_DISTANCE)) / 4

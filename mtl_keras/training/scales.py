"""The means and deviations that regression targets are standardised with."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from mtl_keras.layers.head import Head
from mtl_keras.tasks import Task


class TargetScale:
    """One task's statistics: its `Head`'s own weights, or else variables kept by the model.

    Attributes:
        in_head: Whether the output layer turns standard units into the target's.
        variables: Those that the model must track and save.
    """

    def __init__(self, task: Task, output_layer: Any) -> None:
        self.in_head = isinstance(output_layer, Head) and output_layer.rescale
        self.variables: Sequence[keras.Variable] = ()
        if self.in_head:
            held = [output_layer.mean, output_layer.std, output_layer.fitted]
        else:
            starts = (np.zeros(task.units), np.ones(task.units), 0.0)
            held = [keras.Variable(s, dtype="float32", trainable=False) for s in starts]
            self.variables = held
        self.mean, self.std, self._fitted = held
        if task.mean is not None:
            self._set(task.mean, task.std, fitted=True)

    @property
    def is_fitted(self) -> bool:
        return bool(self._fitted.numpy())

    def fit(self, labels: np.ndarray) -> None:
        """Takes each unit's statistics from labels with NaN in them."""
        units = np.ma.masked_invalid(labels.reshape(-1, self.mean.shape[0]).astype("float64"))
        std = units.std(axis=0).filled(0)
        self._set(units.mean(axis=0).filled(0), np.where(std > 0, std, 1), fitted=True)

    def forget(self) -> None:
        self._set(np.zeros(self.mean.shape), np.ones(self.std.shape), fitted=False)

    def _set(self, mean: Any, std: Any, fitted: bool) -> None:
        self.mean.assign(np.asarray(mean, "float32"))
        self.std.assign(np.asarray(std, "float32"))
        self._fitted.assign(float(fitted))

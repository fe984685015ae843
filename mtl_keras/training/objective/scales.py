"""The means and deviations that regression targets are standardised with."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from mtl_keras.layers.head import Head
from mtl_keras.tasks import Task


class Moments:
    """Each unit's number of labels, their mean, and their sum of squared deviations, so far."""

    def __init__(self, units: int) -> None:
        self.count, self.mean, self.squares = np.zeros((3, units))

    @property
    def std(self) -> np.ndarray:
        """A deviation of 0 counts as 1."""
        std = np.sqrt(self.squares.clip(0) / self.count.clip(1))
        return np.where(std > 0, std, 1)

    def add(self, labels: np.ndarray) -> None:
        """Takes more labels, with NaN in them."""
        labels = labels.reshape(-1, len(self.mean)).astype("float64")
        self.count += np.isfinite(labels).sum(axis=0)
        before = labels - self.mean
        self.mean += np.nansum(before, axis=0) / self.count.clip(1)
        self.squares += np.nansum(before * (labels - self.mean), axis=0)  # Welford's update.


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
        if task.statistics:
            self._set(*task.statistics, fitted=True)

    @property
    def is_fitted(self) -> bool:
        return bool(self._fitted.numpy())

    def fit(self, mean: np.ndarray, std: np.ndarray) -> None:
        self._set(mean, std, fitted=True)

    def forget(self) -> None:
        self._set(0, 1, fitted=False)

    def _set(self, mean: Any, std: Any, fitted: bool) -> None:
        self.mean.assign(np.full(self.mean.shape, mean, "float32"))
        self.std.assign(np.full(self.std.shape, std, "float32"))
        self._fitted.assign(float(fitted))

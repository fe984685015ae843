"""An output of a model that was built without `tasks`."""

import dataclasses

import numpy as np

from mtl_keras.saving import register
from mtl_keras.tasks import reading
from mtl_keras.tasks.base import Task
from mtl_keras.types import Shape


@register
@dataclasses.dataclass(frozen=True, repr=False)
class Undeclared(Task):
    """Has only a name. Its loss comes from `compile`, and it trains as in Keras."""

    kind = "custom"

    def read(self, values: np.ndarray, shape: Shape) -> np.ndarray:
        """A loss of the user's own may expect any shape, so only a last axis of 1 is aligned."""
        if values.ndim == len(shape) - 1 and shape[-1] == 1:
            values = values[..., None]
        elif values.ndim == len(shape) + 1 and values.shape[-1] == 1:
            values = values[..., 0]
        return reading.numbers(self, values, None)

    def behind(self, activation: str | None, units: int) -> Task:
        """The task that a Keras loss implies, given the activation that it expects."""
        name, ignored = self.name, self.ignore_label
        if activation is None:
            return Task.regression(name, units, standardize=False, ignore_label=ignored)
        if activation == "softmax":
            return Task.multiclass(name, units, ignore_label=ignored) if units > 1 else self
        if units == 1:
            return Task.binary(name, ignore_label=ignored)
        return Task.multilabel(name, units, ignore_label=ignored)

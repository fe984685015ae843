"""A running sum of gradients."""

from collections.abc import Iterable

import keras
from keras import ops

from mtl_keras import devices
from mtl_keras.training.backend import backend
from mtl_keras.types import Tensor


class Gradients:
    """Gradients by variable. A variable that no loss reaches has none."""

    def __init__(self) -> None:
        self._by_id: dict[int, Tensor] = {}

    def add(self, variables: Iterable[keras.Variable], gradients: Iterable[Tensor | None]) -> None:
        for variable, gradient in zip(variables, gradients, strict=True):
            if gradient is None:
                continue
            if (earlier := self.get(variable)) is not None:
                gradient = backend.dense(gradient) + backend.dense(earlier)
            self._by_id[id(variable)] = gradient

    def sum_over_devices(self) -> None:
        self._by_id = {key: devices.all_sum(gradient) for key, gradient in self._by_id.items()}

    def get(self, variable: keras.Variable) -> Tensor | None:
        return self._by_id.get(id(variable))

    def of(self, variable: keras.Variable) -> Tensor:
        """The gradient, or zeros if there is none."""
        found = self.get(variable)
        return ops.zeros(variable.shape, variable.dtype) if found is None else found

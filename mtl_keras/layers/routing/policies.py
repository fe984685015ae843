"""How agents score the actions of one decision."""

from typing import Any

import keras
import numpy as np
from keras import ops

from mtl_keras.layers.base import Layer
from mtl_keras.types import Tensor


class Table(Layer):
    """A row of scores for each agent, whatever the example. The last column is a value."""

    def __init__(self, scores: np.ndarray, **kwargs: Any) -> None:
        super().__init__(dtype="float32", **kwargs)
        self.num_actions = scores.shape[1]
        start = np.pad(scores, [(0, 0), (0, 1)])
        self.table = self.add_weight(
            start.shape, keras.initializers.Constant(start), trainable=False, name="table"
        )
        self.built = True

    def call(self, features: Tensor, agents: Tensor) -> Tensor:
        return ops.take(self.table.value, agents, axis=0)


class Approximator(Layer):
    """An MLP on the example. Agents share its hidden layer, and each has its own output layer."""

    def __init__(
        self, num_agents: int, num_actions: int, width: int, units: int, **kwargs: Any
    ) -> None:
        super().__init__(dtype="float32", **kwargs)
        self.num_actions = num_actions
        self.hidden = self.add_weight((width + 1, units), trainable=False, name="hidden")
        shape = (num_agents, units + 1, num_actions + 1)
        self.outputs = self.add_weight(shape, "zeros", trainable=False, name="outputs")
        self.built = True

    def call(self, features: Tensor, agents: Tensor) -> Tensor:
        hidden = ops.tanh(ops.matmul(_with_bias(features), self.hidden))
        return ops.sum(
            _with_bias(hidden)[..., None] * ops.take(self.outputs.value, agents, axis=0), axis=1
        )


def _with_bias(x: Tensor) -> Tensor:
    return ops.pad(x, [(0, 0), (0, 1)], constant_values=1.0)

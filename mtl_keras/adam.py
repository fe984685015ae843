"""Adam for the parameters of balancers and routers."""

from collections.abc import Callable

import keras
from keras import ops

from mtl_keras.types import Tensor


class Adam:
    """The model's optimizer is not used: its rate, decay and clipping are tuned for the network.

    Args:
        add_variable: Makes a named variable of zeros, shaped like the parameters. Steps are
            counted for each entry, so that an entry can stand still while others move.
    """

    def __init__(self, add_variable: Callable[[str], keras.Variable], learning_rate: float) -> None:
        self.learning_rate = learning_rate
        self.steps = add_variable("adam_steps")
        self.mean = add_variable("adam_mean")
        self.square = add_variable("adam_square")

    def step(self, gradient: Tensor) -> Tensor:
        """The amount to subtract from the parameters."""
        self.steps.assign_add(ops.ones_like(gradient))
        self.mean.assign(0.9 * self.mean + 0.1 * gradient)
        self.square.assign(0.999 * self.square + 0.001 * ops.square(gradient))
        mean = self.mean / (1 - ops.power(0.9, self.steps))
        square = self.square / (1 - ops.power(0.999, self.steps))
        return self.learning_rate * mean / (ops.sqrt(square) + 1e-8)

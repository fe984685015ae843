"""Adam's formula (Kingma and Ba 2015), and an Adam for the parameters of balancers and routers."""

from collections.abc import Callable

import keras
from keras import ops

from mtl_keras.types import Tensor


def next_moments(
    mean: Tensor, square: Tensor, gradient: Tensor, beta_1: float, beta_2: float
) -> tuple[Tensor, Tensor]:
    """The running means of the gradient and of its square, one step on."""
    return (
        mean + (gradient - mean) * (1 - beta_1),
        square + (ops.square(gradient) - square) * (1 - beta_2),
    )


def decrement(
    mean: Tensor,
    square: Tensor,
    step: Tensor,
    learning_rate: Tensor,
    beta_1: float,
    beta_2: float,
    epsilon: Tensor,
) -> Tensor:
    """The amount to subtract from the parameters at `step`, which counts from 1.

    As in Keras, `epsilon` is added before the bias correction.
    """
    rate = learning_rate * ops.sqrt(1 - ops.power(beta_2, step)) / (1 - ops.power(beta_1, step))
    return mean * rate / (ops.sqrt(square) + epsilon)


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
        betas, steps = (0.9, 0.999), self.steps + 1
        mean, square = next_moments(self.mean.value, self.square.value, gradient, *betas)
        self.steps.assign(steps)
        self.mean.assign(mean)
        self.square.assign(square)
        # The papers' code adds 1e-8 after the bias correction.
        epsilon = 1e-8 * ops.sqrt(1 - ops.power(betas[1], steps))
        return decrement(mean, square, steps, self.learning_rate, *betas, epsilon)

"""Penalties on weights: regularizers and ties. They stay outside the balancer."""

from collections.abc import Sequence

import keras
import numpy as np
from keras import ops

from mtl_keras.ties import Tie, by_feature, tie_penalty
from mtl_keras.training.graph.sharing import distinct
from mtl_keras.types import Tensor


class TiedKernels:
    """One group of corresponding kernels under a `Tie`."""

    def __init__(self, tie: Tie, kernels: Sequence[keras.Variable]) -> None:
        self.tie, self.kernels = tie, kernels
        self.variables: Sequence[keras.Variable] = ()
        if tie.penalty == "l21":
            shape = by_feature([np.zeros(kernel.shape) for kernel in kernels]).shape
            self._pull = keras.Variable("zeros", shape, "float32", trainable=False, name="pull")
            self.variables = (self._pull,)

    @property
    def makes_zeros(self) -> bool:
        return bool(self.variables) and all(kernel.trainable for kernel in self.kernels)

    def penalty(self) -> Tensor:
        return self.tie.strength * tie_penalty(self.tie.penalty, [k.value for k in self.kernels])

    def make_zeros(self, before: Tensor, gradients: Sequence[Tensor]) -> None:
        """Holds at 0 each feature that has reached it and that the data pulls on too weakly.

        That is the optimality condition of the L2,1 penalty. The usual proximal step is right
        only for plain SGD; this holds under any optimizer.
        """
        self._pull.assign(0.99 * self._pull + 0.01 * by_feature(gradients))
        reached_zero = ops.sum(before * by_feature(self.kernels), axis=1) <= 0
        unused = reached_zero & (ops.norm(self._pull, axis=1) <= self.tie.strength)
        for kernel in self.kernels:
            kernel.assign(
                ops.where(ops.reshape(unused, (*kernel.shape[:-1], 1)), 0.0, kernel.value)
            )


class WeightPenalties:
    def __init__(self, weights: Sequence[keras.Variable], tied: Sequence[TiedKernels]) -> None:
        self._regularized = [weight for weight in weights if weight.regularizer is not None]
        self.tied = tied
        kernels = (kernel for group in tied for kernel in group.kernels if kernel.trainable)
        self.weights = distinct([*self._regularized, *kernels])

    def total(self) -> Tensor:
        terms = [ops.sum(weight.regularizer(weight)) for weight in self._regularized]
        return sum([*terms, *(group.penalty() for group in self.tied)], ops.zeros(()))

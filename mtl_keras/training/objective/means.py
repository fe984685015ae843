"""Running means."""

import math

import keras
from keras import ops

from mtl_keras.types import Tensor


class Means(keras.metrics.Metric):
    """Several running means in one variable. The mean of nothing is NaN."""

    def __init__(self, size: int, name: str) -> None:
        super().__init__(name=name, dtype="float32")
        self.sums = self.add_variable((2, size), "zeros", name="sums")

    def update_state(self, totals: Tensor, counts: Tensor) -> None:
        self.sums.assign_add(ops.stack([totals, counts]))

    def result(self) -> Tensor:
        sums = ops.convert_to_tensor(self.sums)
        return ops.where(sums[1] > 0, ops.divide_no_nan(sums[0], sums[1]), math.nan)

"""A task's output layer."""

from typing import Any

import keras
from keras import ops

from mtl_keras.saving import register
from mtl_keras.types import Shape, Tensor


@register
class Head(keras.layers.Dense):
    """The layer behind `task.head`: a float32 `Dense` that can answer in the target's units.

    With `rescale=True` it returns `mean + std * dense(x)`. The first `fit` sets `mean` and
    `std`, which are saved as weights, so the kernel works at unit scale whatever the target's.

    Args:
        units: Width of the output.
        rescale: Whether to hold a target's mean and deviation.
        return_standard: Also return `dense(x)` itself, for later layers to read.
        **kwargs: As for `keras.layers.Dense`.
    """

    def __init__(
        self, units: int, *, rescale: bool = False, return_standard: bool = False, **kwargs: Any
    ) -> None:
        kwargs.setdefault("dtype", "float32")
        super().__init__(units, **kwargs)
        self.rescale, self.return_standard = rescale, return_standard

    def build(self, input_shape: Shape) -> None:
        if self.rescale:  # First, since a Dense with LoRA takes no more weights once it is built.
            self.mean = self.add_weight((self.units,), "zeros", trainable=False, name="mean")
            self.std = self.add_weight((self.units,), "ones", trainable=False, name="std")
            self.fitted = self.add_weight((), "zeros", trainable=False, name="fitted")
        super().build(input_shape)

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        standard = super().call(inputs)
        outputs = ops.add(self.mean, ops.multiply(self.std, standard)) if self.rescale else standard
        return (outputs, standard) if self.return_standard else outputs

    def compute_output_shape(self, input_shape: Shape) -> Any:
        shape = super().compute_output_shape(input_shape)
        return (shape, shape) if self.return_standard else shape

    # Dense stores only its kernel and bias.
    save_own_variables = keras.layers.Layer.save_own_variables
    load_own_variables = keras.layers.Layer.load_own_variables

    def get_config(self) -> dict[str, Any]:
        own = {"rescale": self.rescale, "return_standard": self.return_standard}
        return {**super().get_config(), **own}

"""A task's output layer."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import keras
import numpy as np
from keras import ops

from mtl_keras.saving import register
from mtl_keras.types import Shape, Tensor

if TYPE_CHECKING:
    from mtl_keras.tasks import Task


@register
class Unset(keras.Initializer):
    """Negative zeros. They compute as zeros do, but show that nothing has set the weight since."""

    def __call__(self, shape: Any, dtype: Any = None) -> Tensor:
        return ops.convert_to_tensor(-np.zeros(shape, "float32"), dtype)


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

    @property
    def biases(self) -> list[keras.Variable]:
        """The trainable weights that no feature multiplies."""
        return [self.bias] if self.use_bias else []

    @property
    def is_unset(self) -> bool:
        """Whether the biases are as `Unset` made them."""
        values = [bias.numpy() for bias in self.biases]
        return bool(values) and all((np.signbit(v) & (v == 0)).all() for v in values)

    def keep_biases(self) -> None:
        """From now on, biases of 0 count as set."""
        for bias in self.biases if self.is_unset else ():
            bias.assign(np.zeros(bias.shape))

    def build(self, input_shape: Shape) -> None:
        if self.rescale:  # First, since a Dense with LoRA takes no more weights once it is built.
            self.mean = self.add_weight((self.units,), "zeros", trainable=False, name="mean")
            self.std = self.add_weight((self.units,), "ones", trainable=False, name="std")
            self.fitted = self.add_weight((), "zeros", trainable=False, name="fitted")
        super().build(input_shape)

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        standard = super().call(inputs)
        outputs = self.finish(standard)
        return (outputs, standard) if self.return_standard else outputs

    def finish(self, dense: Tensor) -> Tensor:
        """The predictions, from the dense layer's outputs."""
        return ops.add(self.mean, ops.multiply(self.std, dense)) if self.rescale else dense

    def compute_output_shape(self, input_shape: Shape) -> Any:
        shape = super().compute_output_shape(input_shape)
        return (shape, shape) if self.return_standard else shape

    def set_weights(self, weights: Any) -> None:
        super().set_weights(weights)
        self.keep_biases()

    # Dense stores only its kernel and bias.
    save_own_variables = keras.layers.Layer.save_own_variables

    def load_own_variables(self, store: Any) -> None:
        keras.layers.Layer.load_own_variables(self, store)
        self.keep_biases()

    def get_config(self) -> dict[str, Any]:
        own = {"rescale": self.rescale, "return_standard": self.return_standard}
        return {**super().get_config(), **own}


@register
class LinkedHead(Head):
    """The head of a task whose predictions are `task.link(parameters)`.

    The parameters are the dense layer's outputs, and then any learned constants.
    """

    def __init__(self, task: "Task", **kwargs: Any) -> None:
        if "activation" in kwargs:
            task.refuse("makes its own predictions from the head", "Leave `activation` out.")
        super().__init__(task.head_units or task.units, rescale=task.is_standardized, **kwargs)
        self.task = task

    @property
    def biases(self) -> list[keras.Variable]:
        return [*super().biases, self.constants] if self.task.num_constants else super().biases

    def build(self, input_shape: Shape) -> None:
        if self.task.num_constants:
            self.constants = self.add_weight((self.task.num_constants,), Unset(), name="constants")
        super().build(input_shape)

    def finish(self, dense: Tensor) -> Tensor:
        return self.link(join(dense, self.constants) if self.task.num_constants else dense)

    def link(self, parameters: Tensor) -> Tensor:
        return self.task.link(super().finish(parameters))

    def compute_output_shape(self, input_shape: Shape) -> Any:
        shapes = [(*input_shape[:-1], units) for units in (self.task.units, self.units)]
        return tuple(shapes) if self.return_standard else shapes[0]

    def get_config(self) -> dict[str, Any]:
        implied = ("units", "activation", "rescale")
        config = {key: value for key, value in super().get_config().items() if key not in implied}
        return {**config, "task": keras.saving.serialize_keras_object(self.task)}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        task = keras.saving.deserialize_keras_object(config["task"])
        return super().from_config({**config, "task": task})


def join(dense: Tensor, constants: Tensor) -> Tensor:
    """Puts the constants behind each vector on the last axis."""
    return ops.concatenate([dense, ops.add(ops.zeros_like(dense[..., :1]), constants)], axis=-1)

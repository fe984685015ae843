"""Runs like layers of different experts or tasks as one, on a stack shaped (layers, rows, units).

The layers keep their own weights. One wide product is about twice as fast as several narrow
ones, and there is one operation to trace and compile however many tasks there are.
"""

from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from mtl_keras.layers import Gate, Head, Mixture
from mtl_keras.layers.head import LinkedHead, join
from mtl_keras.saving import is_known
from mtl_keras.training.fast.stacks import Stacks, task_key
from mtl_keras.training.graph.graph import Call
from mtl_keras.types import Tensor

# Wider layers are efficient alone, and copying their kernels at every step would only cost.
_MOST_UNITS = 128


def fusion_key(layer: Any, x: keras.KerasTensor) -> object:
    """Equal for calls that can run as one; None for a call that must run alone."""
    if type(layer) not in _SETTINGS or layer.activity_regularizer:
        return None
    if {layer.dtype_policy.name, x.dtype} != {"float32"} or x.sparse or x.ragged:
        return None
    settings = _SETTINGS[type(layer)](layer) if len(x.shape) == 2 and x.shape[1] else None
    return settings and (type(layer), layer.trainable, x.shape[1], settings)


def is_mixture(call: Call) -> bool:
    """Whether it mixes vectors. Such calls can run as one if their experts are the same."""
    if type(call.operation) is not Mixture:
        return False
    return len(call.inputs[1].symbol.shape) == 3 and call.inputs[1].symbol.dtype == "float32"


def mix_together(weights: Sequence[Tensor], experts: Sequence[Tensor], stacks: Stacks) -> Tensor:
    if any(own is not experts[0] for own in experts):  # Each task differentiates its own copy.
        return ops.sum(stacks.join(weights)[..., None] * stacks.join(experts), axis=-2)
    by_row = ops.transpose(stacks.join(weights), (1, 0, 2))
    return ops.transpose(ops.matmul(by_row, experts[0]), (1, 0, 2))


def run_together(
    layers: Sequence[Any], inputs: Sequence[Tensor], training: bool, stacks: Stacks
) -> tuple[Tensor, Tensor]:
    """The stacked outputs, and what went into the activation or the link."""
    first = layers[0]
    if isinstance(first, keras.layers.Dense):
        logits = _affine(layers, inputs, stacks)
        task = first.task if isinstance(first, LinkedHead) else None
        if task and task.num_constants:
            logits = join(logits, _stacked(layers, "constants"))
        outputs = first.activation(logits)
        if isinstance(first, Head) and first.rescale:
            outputs = _stacked(layers, "mean") + _stacked(layers, "std") * outputs
        return task.link(outputs) if task else outputs, logits
    if isinstance(first, Gate):
        logits = _affine(layers, inputs, stacks)
        return ops.softmax(logits), logits
    x = stacks.join(inputs)
    if isinstance(first, keras.layers.BatchNormalization):
        return _normalize(layers, x, training and first.trainable), x
    return first.call(x), x


def _affine(layers: Sequence[Any], inputs: Sequence[Tensor], stacks: Stacks) -> Tensor:
    kernels = _values(layers, "kernel")
    has_bias = getattr(layers[0], "use_bias", False)
    x = stacks.original(inputs[0])
    if any(stacks.original(other) is not x for other in inputs):
        products = ops.matmul(stacks.join(inputs), ops.stack(kernels))
        return products + _stacked(layers, "bias") if has_bias else products
    are_copies = any(other is not x for other in inputs)
    wide = ops.matmul(ops.stop_gradient(x) if are_copies else x, ops.concatenate(kernels, axis=1))
    if has_bias:
        wide = ops.add(wide, ops.concatenate(_values(layers, "bias")))
    logits = ops.transpose(ops.reshape(wide, (-1, len(layers), kernels[0].shape[1])), (1, 0, 2))
    return _reaching(logits, stacks.join(inputs), ops.stack(kernels)) if are_copies else logits


@ops.custom_gradient
def _reaching(logits: Tensor, copies: Tensor, kernels: Tensor) -> tuple[Tensor, Any]:
    """`logits`, whose gradient also reaches each copy as if they had been computed from it."""

    def gradient(*arguments: Tensor, upstream: Tensor = None) -> tuple[Tensor, Tensor, None]:
        upstream = arguments[0] if upstream is None else upstream  # PyTorch names it.
        return upstream, ops.einsum("lru,liu->lri", upstream, kernels), None

    return ops.copy(logits), gradient


def _normalize(layers: Sequence[Any], x: Tensor, training: bool) -> Tensor:
    first = layers[0]
    mean, variance = _stacked(layers, "moving_mean"), _stacked(layers, "moving_variance")
    if training:
        moving = {"moving_mean": mean, "moving_variance": variance}
        mean, variance = moments = ops.moments(x, axes=[1], keepdims=True)
        for (name, old), new in zip(moving.items(), moments, strict=True):
            moved = old * first.momentum + new * (1 - first.momentum)
            for layer, value in zip(layers, ops.unstack(moved[:, 0], len(layers)), strict=True):
                getattr(layer, name).assign(value)
    factor = ops.rsqrt(variance + first.epsilon)
    factor = factor * _stacked(layers, "gamma") if first.scale else factor
    shift = _stacked(layers, "beta") - mean * factor if first.center else -mean * factor
    return x * factor + shift


def _stacked(layers: Sequence[Any], name: str) -> Tensor:
    """A vector of each layer's, shaped to broadcast over the rows."""
    return ops.expand_dims(ops.stack(_values(layers, name)), 1)


def _values(layers: Sequence[Any], name: str) -> list[Tensor]:
    return [getattr(layer, name).value for layer in layers]


def _activation(layer: Any) -> object:
    """Keras's own act on the last axis at most. A user's might mix rows."""
    is_stock = getattr(layer.activation, "__module__", "").startswith("keras.")
    return layer.activation if is_stock and not isinstance(layer.activation, keras.Layer) else None


def _dense(layer: Any) -> object:
    if layer.lora_enabled or layer.units > _MOST_UNITS or getattr(layer, "return_standard", False):
        return None
    return _activation(layer) and (
        layer.activation,
        layer.units,
        layer.use_bias,
        getattr(layer, "rescale", False),
    )


def _linked_head(layer: Any) -> object:
    """A kind of the user's own might not act on the last axis only."""
    settings = _dense(layer) if is_known(layer.task) else None
    return settings and (settings, task_key(layer.task))


def _normalization(layer: Any) -> object:
    if layer.synchronized or getattr(layer, "renorm", False) or layer.axis not in (-1, 1):
        return None
    return layer.momentum, layer.epsilon, layer.scale, layer.center


# For exactly these classes, the settings that must agree, or None if the layer runs alone.
_SETTINGS: dict[type, Callable[[Any], object]] = {
    keras.layers.Dense: _dense,
    Head: _dense,
    LinkedHead: _linked_head,
    keras.layers.BatchNormalization: _normalization,
    keras.layers.Activation: _activation,
    keras.layers.ReLU: lambda layer: (layer.max_value, layer.negative_slope, layer.threshold),
    Mixture: lambda layer: True,
    Gate: lambda layer: layer.num_experts if layer.num_experts > 1 else None,
}

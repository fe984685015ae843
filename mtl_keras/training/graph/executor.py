"""Runs layer calls on tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from mtl_keras import keras_internals
from mtl_keras.layers import Head
from mtl_keras.training.backend import backend
from mtl_keras.training.graph.graph import Call, Value
from mtl_keras.training.graph.masks import mask_of
from mtl_keras.transaction import Transaction
from mtl_keras.types import Tensor

Values = dict[Value, Tensor]
Read = Callable[[Call, Value], Tensor]
"""Gives the tensor that a call should get for one of its inputs."""


class Executor:
    """Runs calls one by one, as a functional model does."""

    def run(
        self, calls: Sequence[Call], values: Values, training: bool, read: Read | None = None
    ) -> list[Tensor]:
        """Adds the calls' results to `values`. Returns the penalties that layers added."""
        with _LayerScope() as scope:
            self.run_calls(calls, values, training, read or (lambda _, value: values[value]))
        scope.commit()
        for call in calls:
            if call.notes:
                values[call.notes] = scope.notes[id(call.operation)].pop(0)
        return scope.penalties

    def run_calls(self, calls: Sequence[Call], values: Values, training: bool, read: Read) -> None:
        for call in calls:
            values.update(run_call(call, [read(call, value) for value in call.inputs], training))


def run_call(call: Call, inputs: Sequence[Tensor], training: bool) -> Values:
    args, kwargs = call.node.arguments_with(inputs)
    if isinstance(call.operation, keras.Layer) and kwargs.get("training") is None:
        kwargs = {**kwargs, "training": training if call.training is None else call.training}
    results: Values = {}
    if call.input_mask:
        results[call.input_mask] = mask_of(inputs[0])
    if call.logits:
        outputs, results[call.logits] = _with_logits(call.operation, args, kwargs)
    else:
        outputs = call.operation(*args, **kwargs)
    return results | dict(zip(call.outputs, keras.tree.flatten(outputs), strict=True))


def _with_logits(layer: Any, args: Any, kwargs: Any) -> tuple[Any, Tensor]:
    """A layer's outputs, and the logits that give them."""
    logits = activated = None

    def activation(x: Tensor) -> Tensor:
        nonlocal logits, activated
        logits, activated = x, layer.activation(x)
        return activated

    outputs = keras_internals.alias(layer, activation=activation)(*args, **kwargs)
    first = keras.tree.flatten(outputs)[0]
    if first is activated or isinstance(layer, Head):
        return outputs, logits
    # The layer does more after its activation, so what went into that is not the logits.
    chances = ops.clip(first, keras.config.epsilon(), 1 - keras.config.epsilon())
    is_sigmoid = layer.activation is keras.activations.sigmoid
    return outputs, ops.log(chances) - (ops.log1p(-chances) if is_sigmoid else 0)


class _LayerScope(Transaction):
    """Collects what layers do besides returning their outputs."""

    def __init__(self) -> None:
        super().__init__()
        # Not `losses`, from which a layer drops its earlier penalties when it is called again.
        self.penalties: list[Tensor] = []

    def add_loss(self, loss: Tensor) -> None:
        super().add_loss(loss)
        self.penalties.append(ops.sum(ops.cast(loss, "float32")))

    def add_update(self, update: tuple[keras.Variable, Tensor]) -> None:
        variable, value = update
        if variable.trainable:
            value, penalties = backend.reassign(variable, value)
            self.penalties += penalties
        super().add_update((variable, value))

"""Runs layer calls on tensors."""

from collections.abc import Callable, Sequence

import keras
from keras import ops

from mtl_keras import keras_internals
from mtl_keras.layers.head import Head, LinkedHead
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
        if not calls:
            return []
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
    layer, activations = call.operation, []
    closing = "link" if isinstance(layer, LinkedHead) else "activation"

    def recorded(x: Tensor) -> Tensor:
        activations.append((x, getattr(call.operation, closing)(x)))
        return activations[-1][1]

    if call.logits and hasattr(layer, closing):
        layer = keras_internals.alias(layer, None, **{closing: recorded})
    outputs = keras.tree.flatten(layer(*args, **kwargs))
    results = dict(zip(call.outputs, outputs, strict=True))
    for index, place in call.logits.items():
        # A Head goes on to the target's units, and it is the standard ones that are wanted.
        exact = [x for x, y in activations if y is outputs[index] or isinstance(layer, Head)]
        results[place] = exact[0] if exact else _logits_from(outputs[index], place.activation)
    return results | {place: mask_of(outputs[index]) for index, place in call.masks.items()}


def _logits_from(probabilities: Tensor, activation: str) -> Tensor:
    """For a layer that does more than its activation. They are clipped as in Keras's losses."""
    epsilon = keras.config.epsilon()
    clipped = ops.clip(ops.cast(probabilities, "float32"), epsilon, 1 - epsilon)
    return ops.log(clipped) - (ops.log1p(-clipped) if activation == "sigmoid" else 0)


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

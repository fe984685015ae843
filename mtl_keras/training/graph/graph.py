"""A functional model as a flat list of layer calls, so that parts of it can run separately."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import keras

from mtl_keras import keras_internals
from mtl_keras.keras_internals import Node
from mtl_keras.layers.head import LinkedHead
from mtl_keras.training import hooks


@dataclasses.dataclass(eq=False)
class Value:
    """A place in the graph: a model input, or output number `index` of `call`."""

    symbol: keras.KerasTensor
    call: Call | None = None
    index: int = 0

    @property
    def is_float(self) -> bool:
        return "float" in self.symbol.dtype


@dataclasses.dataclass(eq=False)
class Logits(Value):
    """What gives output number `index` of `call` when it is put through `activation`."""

    activation: str = "linear"


@dataclasses.dataclass(eq=False)
class Call:
    """One call of a layer or operation. It may yield other values besides its outputs.

    Attributes:
        training: A value fixed by an enclosing call such as `backbone(x, training=False)`.
        logits: Those that are wanted, by the number of their output.
        masks: The outputs' padding masks that are wanted, likewise.
        notes: Set for a layer that learns from rewards; receives its record of the call.
    """

    node: Node
    inputs: list[Value]
    training: bool | None
    outputs: list[Value] = dataclasses.field(default_factory=list)
    logits: dict[int, Logits] = dataclasses.field(default_factory=dict)
    masks: dict[int, Value] = dataclasses.field(default_factory=dict)
    notes: Value | None = None

    @property
    def operation(self) -> Any:
        return self.node.operation

    @property
    def weights(self) -> list[keras.Variable]:
        return self.operation.weights if isinstance(self.operation, keras.Layer) else []

    @property
    def results(self) -> list[Value]:
        """The outputs, and the other values that it yields."""
        others = [*self.logits.values(), *self.masks.values(), self.notes]
        return self.outputs + [value for value in others if value]

    def weights_behind(self, index: int) -> list[keras.Variable]:
        layer = hooks.find(self.operation, hooks.WeightsByOutput)
        return list(layer.weights_by_output()[index]) if layer else self.weights

    def inputs_behind(self, index: int) -> list[Value]:
        layer = hooks.find(self.operation, hooks.InputsByOutput)
        return [self.inputs[i] for i in layer.inputs_by_output()[index]] if layer else self.inputs

    def side_value(self, index: int = 0) -> Value:
        """A place for something that has no gradient, and that comes with an output."""
        return Value(keras.KerasTensor((), "bool", name="side_value"), self, index)


class Graph:
    """The calls of `model` in running order.

    Args:
        inline: Open up nested functional and sequential models, whose layers may belong to
            different tasks or hide a closing sigmoid.
    """

    def __init__(self, model: keras.Model, inline: bool = True) -> None:
        self.calls: list[Call] = []
        self._inline = inline
        self.inputs = [Value(symbol) for symbol in model.inputs]
        self._by_symbol = self._add(model, self.inputs, training=None)
        self.num_outputs = len(model.outputs)
        symbols = (value.symbol for call in self.calls for value in call.outputs)
        self.has_masks = any(map(keras_internals.has_mask, symbols))

    def value_of(self, symbol: keras.KerasTensor) -> Value:
        """Where a tensor of the outermost model is."""
        return self._by_symbol[id(symbol)]

    def has(self, symbol: keras.KerasTensor) -> bool:
        return id(symbol) in self._by_symbol

    def weight_uses(self) -> Counter[int]:
        """How many calls have each weight, by its `id`."""
        return Counter(id(weight) for call in self.calls for weight in call.weights)

    def _add(
        self, model: keras.Model, inputs: Sequence[Value], training: bool | None
    ) -> dict[int, Value]:
        values = dict(zip(map(id, model.inputs), inputs, strict=True))
        for node in keras_internals.nodes(model):
            sources = [values[id(symbol)] for symbol in node.inputs]
            if self._inline and (inner := _inlinable(node)):
                fixed = node.kwargs.get("training")
                found = self._add(inner, sources, training if fixed is None else fixed)
                outputs = [found[id(symbol)] for symbol in inner.outputs]
            else:
                call = Call(node, sources, training)
                outputs = call.outputs = [Value(s, call, i) for i, s in enumerate(node.outputs)]
                if hooks.find(node.operation, hooks.LearnsFromRewards):
                    call.notes = call.side_value()
                self.calls.append(call)
            values.update(zip(map(id, node.outputs), outputs, strict=True))
        return values


def logits_of(value: Value, activation: str) -> Value | None:
    """What goes into the `activation` that produces `value`, or None if none does."""
    value = origin(value)
    call = value.call
    if call is None or isinstance(call.operation, keras.layers.RNN | LinkedHead):
        return None
    cls = type(call.operation)
    if cls.__name__.lower() == activation:
        if getattr(call.operation, "axis", -1) not in (-1, len(value.symbol.shape) - 1):
            return None
        if cls.__module__.startswith("keras.") and len(call.inputs) == 1:  # So it has no mask.
            return call.inputs[0]
    elif getattr(call.operation, "activation", None) is not keras.activations.get(activation):
        return None
    return call.logits.setdefault(value.index, Logits(value.symbol, call, value.index, activation))


def parameters_of(value: Value) -> Value | None:
    """What goes into the link of the head that produces `value`, or None if no such head does."""
    value = origin(value)
    if value.call is None or not isinstance(value.call.operation, LinkedHead):
        return None
    return value.call.logits.setdefault(value.index, Logits(value.symbol, value.call, value.index))


def origin(value: Value) -> Value:
    """Looks back past the layers that hand their first input on."""
    while value.call and _changes_nothing(value.call.operation):
        value = value.call.inputs[0]
    return value


def ancestors(values: Iterable[Value], through_stops: bool = True) -> set[Value]:
    """`values` and all they depend on, or only what their gradient reaches."""
    found: set[Value] = set()
    waiting = list(values)
    while waiting:
        value = waiting.pop()
        if value not in found:
            found.add(value)
            call = value.call
            if call and (through_stops or type(call.operation).__name__ != "StopGradient"):
                waiting += call.inputs_behind(value.index)
    return found


def _changes_nothing(operation: Any) -> bool:
    if isinstance(operation, keras.layers.Activation):
        return operation.activation is keras.activations.linear
    is_plain = isinstance(operation, keras.layers.Identity) or type(operation).__name__ == "Cast"
    return is_plain or hooks.find(operation, hooks.PassesFirstInput) is not None


def _inlinable(node: Node) -> keras.Model | None:
    """The functional model that `node` calls, if running its layers one by one is the same."""
    layer, inner = node.operation, keras_internals.functional(node.operation)
    if inner is None or layer.activity_regularizer:
        return None
    if not type(layer).call.__module__.startswith("keras."):
        return None
    if len(node.args) != 1 or len(node.inputs) != len(inner.inputs):
        return None
    given, expected = node.args[0], inner.input
    if isinstance(given, dict) != isinstance(expected, dict):
        return None
    alike = all(
        len(a.shape) == len(b.shape) and ("float" in a.dtype) == ("float" in b.dtype)
        for a, b in zip(node.inputs, inner.inputs, strict=True)
    )
    return inner if alike else None

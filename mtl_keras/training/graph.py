"""A functional model as a flat list of steps, so that parts of it can run separately."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras

from mtl_keras.types import Tensor


@dataclasses.dataclass(eq=False)
class Value:
    """A place in the graph: a model input, or output number `index` of `step`.

    Attributes:
        row_makers: The values, up to this one, at which the number of rows may have changed.
            Two values with the same ones have equally many rows.
    """

    symbol: keras.KerasTensor
    step: "Step | None" = None
    index: int = 0
    row_makers: frozenset["Value"] = frozenset()


@dataclasses.dataclass(eq=False)
class Step:
    """One call of a layer or operation.

    Attributes:
        training: A value fixed by an enclosing call such as `backbone(x, training=False)`.
        logits: If set, receives what goes into the layer's activation.
        notes: Set for a layer that learns from rewards; receives its record of the call.
        is_plain_call: Whether the layer is given only one tensor: no options, and no mask.
    """

    operation: Any
    arguments: Any
    inputs: list[Value]
    training: bool | None
    outputs: list[Value] = dataclasses.field(default_factory=list)
    logits: Value | None = None
    notes: Value | None = None
    is_plain_call: bool = False

    @property
    def weights(self) -> list[keras.Variable]:
        return list(getattr(self.operation, "weights", ()))

    def weights_behind(self, index: int) -> list[keras.Variable]:
        declared = getattr(self.operation, "weights_by_output", None)
        return list(declared()[index]) if declared else self.weights

    def inputs_behind(self, index: int) -> list[Value]:
        declared = getattr(self.operation, "inputs_by_output", None)
        return [self.inputs[i] for i in declared()[index]] if declared else self.inputs

    def run(self, inputs: Sequence[Tensor], training: bool) -> dict[Value, Tensor]:
        symbols = map(id, self.arguments.keras_tensors)
        args, kwargs = self.arguments.fill_in(dict(zip(symbols, inputs, strict=True)))
        if isinstance(self.operation, keras.Layer) and kwargs.get("training") is None:
            kwargs = {**kwargs, "training": training if self.training is None else self.training}
        results: dict[Value, Tensor] = {}
        with (
            _overhear(self.operation, self.logits, results)
            if self.logits
            else contextlib.nullcontext()
        ):
            outputs = keras.tree.flatten(self.operation(*args, **kwargs))
        return results | dict(zip(self.outputs, outputs, strict=True))


class Graph:
    """The steps of `model` in running order.

    Args:
        inline: Open up nested functional and sequential models, whose layers may belong to
            different tasks or hide a closing sigmoid.
    """

    def __init__(self, model: keras.Model, inline: bool = True) -> None:
        self.steps: list[Step] = []
        self._inline = inline
        self.inputs = [Value(symbol) for symbol in model.inputs]
        self._by_symbol = self._add(model, self.inputs, training=None)
        for step in [] if self.has_masks else self.steps:
            options = keras.tree.flatten(step.arguments.kwargs)
            step.is_plain_call = len(step.arguments.args) == len(step.inputs) == 1 and all(
                o is None for o in options
            )

    def value_of(self, symbol: keras.KerasTensor) -> Value:
        """Where a tensor of the outermost model is."""
        return self._by_symbol[id(symbol)]

    def has(self, symbol: keras.KerasTensor) -> bool:
        return id(symbol) in self._by_symbol

    @property
    def has_masks(self) -> bool:
        symbols = (value.symbol for step in self.steps for value in step.outputs)
        return any(getattr(symbol, "_keras_mask", None) is not None for symbol in symbols)

    def logits_of(self, value: Value, activation: str) -> Value | None:
        """What goes into the `activation` that produces `value`, or None if none does."""
        value = origin(value)
        step = value.step
        if step is None or isinstance(step.operation, keras.layers.RNN):
            return None
        if type(step.operation).__name__.lower() == activation:
            on_last_axis = getattr(step.operation, "axis", -1) in (-1, len(value.symbol.shape) - 1)
            return step.inputs[0] if on_last_axis else None
        if getattr(step.operation, "activation", None) is keras.activations.get(activation):
            step.logits = step.logits or Value(value.symbol, step)
            return step.logits
        return None

    def _add(
        self, model: keras.Model, inputs: Sequence[Value], training: bool | None
    ) -> dict[int, Value]:
        values = dict(zip(map(id, model.inputs), inputs, strict=True))
        for _, nodes in sorted(model._nodes_by_depth.items(), reverse=True):
            for node in nodes:
                if node.is_input:
                    continue
                sources = [values[id(symbol)] for symbol in node.arguments.keras_tensors]
                if self._inline and (inner := _inlinable(node)):
                    fixed = node.arguments.kwargs.get("training")
                    found = self._add(inner, sources, training if fixed is None else fixed)
                    outputs = [found[id(symbol)] for symbol in inner.outputs]
                else:
                    step = Step(node.operation, node.arguments, sources, training)
                    outputs = step.outputs = [Value(s, step, i) for i, s in enumerate(node.outputs)]
                    inherited = frozenset().union(*(source.row_makers for source in sources))
                    for value in outputs:
                        value.row_makers = inherited if _keeps_rows(value) else frozenset([value])
                    if hasattr(node.operation, "learn"):
                        step.notes = Value(keras.KerasTensor((), "bool"), step)
                    self.steps.append(step)
                values.update(zip(map(id, node.outputs), outputs, strict=True))
        return values


def origin(value: Value) -> Value:
    """Looks back past the layers that hand their first input on."""
    while value.step and _changes_nothing(value.step.operation):
        value = value.step.inputs[0]
    return value


def ancestors(values: Iterable[Value], through_stops: bool = True) -> set[Value]:
    """`values` and all they depend on, or only what their gradient reaches."""
    found: set[Value] = set()
    waiting = list(values)
    while waiting:
        value = waiting.pop()
        if value not in found:
            found.add(value)
            step = value.step
            if step and (through_stops or type(step.operation).__name__ != "StopGradient"):
                waiting += step.inputs_behind(value.index)
    return found


@contextlib.contextmanager
def _overhear(layer: Any, place: Value, results: dict[Value, Tensor]) -> Iterator[None]:
    """Stores what `layer` passes to its activation."""
    activation = layer.activation

    def listen(logits: Tensor) -> Tensor:
        results[place] = logits
        return activation(logits)

    layer.activation = listen
    try:
        yield
    finally:
        layer.activation = activation


def _changes_nothing(operation: Any) -> bool:
    if isinstance(operation, keras.layers.Activation):
        return operation.activation is keras.activations.linear
    is_plain = isinstance(operation, keras.layers.Identity) or type(operation).__name__ == "Cast"
    return is_plain or getattr(operation, "passes_first_input", False)


def _keeps_rows(value: Value) -> bool:
    assert value.step
    operation, cls = value.step.operation, type(value.step.operation)
    is_stock_layer = (
        cls.__module__.startswith(("keras.", "mtl_keras.")) and ".layers." in cls.__module__
    )
    is_known = is_stock_layer or cls.__name__ in ("Stack", "Concatenate", "Add", "StopGradient")
    on_rows = getattr(operation, "axis", -1) in (0, -len(value.symbol.shape))
    wraps_code = isinstance(operation, keras.layers.Lambda | keras.layers.Pipeline)
    return is_known and not on_rows and not wraps_code


def _inlinable(node: Any) -> keras.Model | None:
    """The functional model that `node` calls, if running its layers one by one is the same."""
    layer, arguments = node.operation, node.arguments
    inner = getattr(layer, "_functional", layer)
    if not isinstance(inner, keras.Model) or not hasattr(inner, "_nodes_by_depth"):
        return None
    if not type(layer).call.__module__.startswith("keras.") or layer.activity_regularizer:
        return None
    if len(arguments.args) != 1 or len(arguments.keras_tensors) != len(inner.inputs):
        return None
    if isinstance(arguments.args[0], dict) != isinstance(inner.input, dict):
        return None
    alike = all(
        len(a.shape) == len(b.shape) and ("float" in a.dtype) == ("float" in b.dtype)
        for a, b in zip(arguments.keras_tensors, inner.inputs, strict=True)
    )
    return inner if alike else None

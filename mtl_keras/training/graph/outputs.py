"""Which entries of an output count: not padding, and not the rows of other tasks."""

from collections.abc import Callable, Iterator

import keras
from keras import ops

from mtl_keras.keras_internals import has_mask, parts
from mtl_keras.training import hooks
from mtl_keras.training.graph.graph import Call, Graph, Value, origin
from mtl_keras.training.graph.masks import mask_of
from mtl_keras.types import Tensor

# These keep each position where it is, but in Keras 3.16 they do not hand their mask on.
_DROP_THEIR_MASK = (keras.layers.RNN, keras.layers.Bidirectional, keras.layers.TimeDistributed)
_MASK_NAMES = ("padding_mask", "attention_mask")


class Output:
    """One output of a graph.

    Attributes:
        value: The predictions, before any layer that blanks out other tasks' rows.
        row_filter: That layer, if there is one.
        reads: The other values that `counted` needs.
        is_masked: Whether a Keras mask says which positions are padding.
        padding_inputs: For a sequence without such a mask, model inputs that are 0 at padding.
    """

    def __init__(self, graph: Graph, value: Value) -> None:
        last = value.call
        self.row_filter = hooks.find(last.operation, hooks.RowFilter) if last else None
        self.value, *self._task_ids = last.inputs if last and self.row_filter else [value]
        self._has_masks, self._masks_classes = graph.has_masks, _masks_classes(self.value)
        path = list(_mask_path(self.value))
        self.is_masked = any(has_mask(earlier.symbol) for earlier in path)
        self._dropped_masks: list[Value] = []
        for call in (earlier.call for earlier in path if self.is_masked):
            if call and isinstance(call.operation, _DROP_THEIR_MASK):
                call.input_mask = call.input_mask or call.side_value()
                self._dropped_masks.append(call.input_mask)
        self.reads = [*self._task_ids, *self._dropped_masks]
        self.padding_inputs = [] if self.is_masked else _padding_inputs(self.value)

    def predictions(self, read: Callable[[Value], Tensor]) -> Tensor:
        # A product is a new tensor, without the mask that a metric would take for padding.
        return read(self.value) * 1 if self._masks_classes else read(self.value)

    def counted(self, read: Callable[[Value], Tensor]) -> Tensor | None:
        """True for the rows or positions that count, or None if all do."""
        own_mask = mask_of(self.predictions(read)) if self._has_masks else None
        masks = [own_mask, *map(read, self._dropped_masks)]
        mask = next((mask for mask in masks if mask is not None), None)
        if self.row_filter is None:
            return mask
        own = self.row_filter.own_rows(read(self._task_ids[0]))
        if mask is None:
            return own
        return mask & ops.reshape(own, (-1,) + (1,) * (len(mask.shape) - 1))


def _masks_classes(value: Value) -> bool:
    """A Softmax hands on the mask that it was given, which is of classes and not of positions."""
    call = origin(value).call
    return bool(call and isinstance(call.operation, keras.layers.Softmax) and call.inputs[1:])


def _is_sequence(value: Value) -> bool:
    return len(value.symbol.shape) > 2


def _mask_path(value: Value) -> Iterator[Value]:
    """`value`, and the earlier sequences whose mask holds for it too, nearest first."""
    while _is_sequence(value):
        yield value
        call = value.call
        if call is None or has_mask(value.symbol) or not _keeps_positions(call):
            return
        value = call.inputs_behind(value.index)[0]


def _keeps_positions(call: Call) -> bool:
    if isinstance(call.operation, _DROP_THEIR_MASK):
        return True
    # A layer that was given a mask and returned none has ended it on purpose.
    return getattr(call.operation, "supports_masking", False) and not has_mask(call.node.inputs[0])


def _padding_inputs(value: Value) -> list[Value]:
    """The token ids under `mask_zero`, and the masks passed by hand, that lead to a sequence."""
    found: dict[Value, None] = {}
    waiting, seen = [value], {value}
    while waiting:
        sequence = waiting.pop()
        if (call := sequence.call) is None or not _is_sequence(sequence):
            continue
        masks_zero = any(getattr(part, "mask_zero", False) for part in parts(call.operation))
        # Inside a nested model, `symbol` has that model's own name for the input.
        for source, symbol in zip(call.inputs, call.node.inputs, strict=True):
            keywords = [key for key, given in call.node.kwargs.items() if given is symbol]
            names = (symbol.name, source.symbol.name, *keywords)
            marks_padding = masks_zero or any(name.endswith(_MASK_NAMES) for name in names)
            if marks_padding and source.call is None and len(symbol.shape) == 2:
                found[source] = None
            elif source not in seen:
                seen.add(source)
                waiting.append(source)
    return list(found)

"""Which entries of an output count: not padding, and not the rows of other tasks."""

import functools
from collections.abc import Callable

import keras
from keras import ops

from mtl_keras.keras_internals import has_mask, parts, symbolic_mask
from mtl_keras.training import hooks
from mtl_keras.training.graph.graph import Graph, Value, origin
from mtl_keras.training.graph.masks import mask_of
from mtl_keras.types import Tensor

# These keep each position where it is, but in Keras 3.16 they do not hand their mask on.
_DROP_THEIR_MASK = (keras.layers.RNN, keras.layers.Bidirectional, keras.layers.TimeDistributed)
_MERGE = tuple(
    getattr(keras.layers, name)
    for name in ("Add", "Average", "Concatenate", "Maximum", "Minimum", "Multiply", "Subtract")
)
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
        masked = [earlier for earlier in _mask_path(self.value) if has_mask(earlier.symbol)]
        self.is_masked = bool(masked)
        # Layers can lose a mask on the way, so it is also read where it is made.
        self._first_masks = [
            earlier.call.masks.setdefault(earlier.index, earlier.call.side_value(earlier.index))
            for earlier in masked
            if earlier.call and not (_mask_sources(earlier) or _masks_classes(earlier))
        ]
        self.reads = [*self._task_ids, *self._first_masks]
        self.padding_inputs = [] if self.is_masked else _padding_inputs(self.value)

    def predictions(self, read: Callable[[Value], Tensor]) -> Tensor:
        # A product is a new tensor, without the mask that a metric would take for padding.
        return read(self.value) * 1 if self._masks_classes else read(self.value)

    def counted(self, read: Callable[[Value], Tensor]) -> Tensor | None:
        """True for the rows or positions that count, or None if all do."""
        mask = self._mask(read) if self._has_masks else None
        if self.row_filter is None:
            return mask
        own = self.row_filter.own_rows(read(self._task_ids[0]))
        if mask is None:
            return own
        return mask & ops.reshape(own, (-1,) + (1,) * (len(mask.shape) - 1))

    def _mask(self, read: Callable[[Value], Tensor]) -> Tensor | None:
        own = mask_of(self.predictions(read))
        first = [mask for mask in map(read, self._first_masks) if mask is not None]
        if not first or (own is not None and len(own.shape) != len(first[0].shape)):
            return own
        merged = functools.reduce(ops.logical_or, first)  # As in Keras's merging layers.
        return merged if own is None else ops.logical_and(own, merged)


def _masks_classes(value: Value) -> bool:
    """A Softmax hands on the mask that it was given, which is of classes and not of positions."""
    call = origin(value).call
    return bool(call and isinstance(call.operation, keras.layers.Softmax) and call.inputs[1:])


def _is_sequence(value: Value) -> bool:
    return len(value.symbol.shape) > 2


def _mask_path(value: Value) -> list[Value]:
    """`value`, and the earlier sequences whose mask holds for it too."""
    path = [value] if _is_sequence(value) else []
    for later in path:
        path += [source for source in _mask_sources(later) if source not in path]
    return path


def _mask_sources(value: Value) -> list[Value]:
    """The sequences from which a sequence takes its positions and its mask."""
    if (call := value.call) is None:
        return []
    layer, symbols = call.operation, call.node.inputs
    sources = list(filter(_is_sequence, call.inputs_behind(value.index)[:1]))
    if isinstance(layer, _DROP_THEIR_MASK):
        return sources
    if isinstance(layer, keras.layers.Concatenate) and layer.axis % len(value.symbol.shape) < 2:
        return []
    if has_mask(value.symbol):
        is_inherited = symbolic_mask(value.symbol) is symbolic_mask(symbols[0])
        keeps = is_inherited or (isinstance(layer, _MERGE) and all(map(has_mask, symbols)))
    else:  # A layer that was given a mask and returned none has ended it on purpose.
        keeps = getattr(layer, "supports_masking", False) and not has_mask(symbols[0])
    if keeps and isinstance(layer, _MERGE):
        return list(filter(_is_sequence, dict.fromkeys(call.inputs)))
    return sources if keeps else []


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

"""Chooses the fast settings that cannot change a result: steps a call, rows a batch, and XLA."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import keras

from mtl_keras.training.plan import Plan

MOST_STEPS_A_CALL = 64
_MOST_WEIGHTS_FOR_XLA = 400  # Beyond this, compiling can take minutes.
_MOST_ENTRIES_A_BATCH = 2**20

_BATCH_HOOKS = [
    f"on_{phase}batch_{moment}" for phase in ("", "train_", "test_") for moment in ("begin", "end")
]
# On a CPU, XLA's convolutions and loops are slower than TensorFlow's own; Lambda can hold anything.
_UNSUITED_TO_XLA = ("convolutional", "pooling", "rnn", "preprocessing", "lambda_layer", "ops.image")


def steps_per_call(
    callbacks: Iterable[keras.callbacks.Callback], most: int, limits: Sequence[int | None]
) -> int:
    """Up to `most`, while each limit on the number of steps is met exactly."""
    if any(map(_watches_batches, callbacks)):
        return 1
    return max(
        steps
        for steps in range(1, most + 1)
        if all(limit % steps == 0 for limit in limits if limit)
    )


def rows_to_predict(model: keras.Model) -> int:
    """The default batch for `predict`: Keras's 32, or more where rows are known to be small."""
    layers = model._flatten_layers(include_self=False)
    symbols = [s for layer in layers for node in layer._inbound_nodes for s in node.output_tensors]
    if any(None in s.shape[1:] for s in symbols) or not all(map(_is_plain, layers)):
        return 32
    widest = max(math.prod(s.shape[1:]) for s in symbols)
    return next((n for n in (4096, 1024, 256) if n * widest <= _MOST_ENTRIES_A_BATCH), 32)


def suits_xla(plan: Plan, optimizer: keras.Optimizer) -> bool:
    """True for dense models of fixed shape, made only of parts that are known to compile."""
    if len(plan.weights) > _MOST_WEIGHTS_FOR_XLA:
        return False
    graph = plan.structure.graph
    symbols = [value.symbol for value in graph.inputs]
    if any(None in s.shape[1:] or s.sparse or s.ragged or s.dtype == "string" for s in symbols):
        return False
    parts: list[Any] = [optimizer, *plan.balancing.all, *plan.scoreboard.trackers]
    parts += [term.loss.source for term in plan.objective.terms]
    for step in graph.steps:
        is_layer = isinstance(step.operation, keras.Layer)
        parts += step.operation._flatten_layers() if is_layer else [step.operation]
    parts += [part._fn for part in parts if type(part) is keras.metrics.MeanMetricWrapper]
    return all(map(_compiles_well, parts))


class ProgressBar(keras.callbacks.ProgbarLogger):
    """Keras's bar, kept from counting past the end when an epoch's last call is short."""

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        super().on_train_batch_end(self._within(batch), logs)

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        super().on_test_batch_end(self._within(batch), logs)

    def _within(self, batch: int) -> int:
        return min(batch, self.target - 1) if self.target else batch


def _watches_batches(callback: keras.callbacks.Callback) -> bool:
    if (
        type(callback).__module__.startswith("keras.")
        and getattr(callback, "save_freq", 0) == "epoch"
    ):
        return False
    base = keras.callbacks.Callback
    return any(
        getattr(getattr(callback, hook), "__func__", None) is not getattr(base, hook)
        for hook in _BATCH_HOOKS
    )


def _is_known(part: Any) -> bool:
    return getattr(part, "__module__", "").startswith(("keras.", "mtl_keras."))


def _is_plain(layer: keras.Layer) -> bool:
    """False for a layer that could hide large tensors, or mix the rows of a batch."""
    return _is_known(layer) and not isinstance(layer, keras.layers.Lambda | keras.layers.RNN)


def _compiles_well(part: Any) -> bool:
    return (
        _is_known(part)
        and not any(word in part.__module__ for word in _UNSUITED_TO_XLA)
        and getattr(part, "supports_jit", True)
    )

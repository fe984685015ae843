"""Chooses the settings that Keras leaves to the user: XLA, and the size of `predict`'s batches."""

import math
from collections.abc import Iterable
from typing import Any

import keras

from mtl_keras import checks, keras_internals
from mtl_keras.saving import is_known
from mtl_keras.training.fast.dropout import keeps_its_draws
from mtl_keras.training.fast.rows import entries, keeps_rows
from mtl_keras.training.graph.graph import Graph
from mtl_keras.training.step.step import Step

_MOST_WEIGHTS_FOR_XLA = 400  # Beyond this, compiling can take minutes.
# Seconds, as measured on a CPU. Only their ratios matter.
_COMPILING, _COMPILING_A_WEIGHT = 0.5, 0.03
_SAVED_A_WEIGHT, _SAVED_AN_ENTRY = 2.5e-5, 1e-9
_MOST_ENTRIES_A_TENSOR, _MOST_ENTRIES_IN_ALL, _MANY_OUTPUTS = 2**21, 2**25, 64
# On a CPU, XLA's convolutions and loops are slower than TensorFlow's own; Lambda can hold anything.
_UNSUITED_TO_XLA = ("convolutional", "pooling", "rnn", "preprocessing", "lambda_layer", "ops.image")


def rows_to_predict(graph: Graph, asked: int | None) -> int:
    """As asked, or Keras's 32; or more, where rows are known to be small and treated alone."""
    least = checks.whole_number("batch_size", asked or 32)
    symbols = [value.symbol for value in graph.inputs]
    symbols += [value.symbol for call in graph.calls for value in call.outputs]
    for call in graph.calls:
        is_training = call.training or call.node.kwargs.get("training")
        is_recurrent = any(
            isinstance(p, keras.layers.RNN) for p in keras_internals.parts(call.operation)
        )
        if is_training or is_recurrent or not keeps_rows(call):
            return least
    if any(not s.shape or s.shape[0] or None in s.shape[1:] for s in symbols):
        return least
    widths = [math.prod(symbol.shape[1:]) for symbol in symbols]
    fitting = _MOST_ENTRIES_A_TENSOR // max(*widths, 1)
    if graph.num_outputs >= _MANY_OUTPUTS:  # Keras spends time on each of them in every batch.
        fitting = max(fitting, _MOST_ENTRIES_IN_ALL // sum(widths))
    most = next((n for n in (4096, 1024, 256) if n <= fitting), 0)
    return least * max(most // least, 1)  # A multiple, so that it still divides among devices.


def entries_a_step(step: Step, rows: int | None) -> int:
    """A measure of a step's arithmetic: the sizes of its weights and its layers' outputs."""
    sharing = step.sharing
    passes = dict.fromkeys(sharing.trunk, sharing.num_tasks if step.balancing.wanted.weights else 1)
    calls = sharing.graph.calls
    outputs = sum(passes.get(c, 1) * entries(v.symbol, rows) for c in calls for v in c.outputs)
    return outputs + sum(map(entries, step.updates.weights))


def xla_pays(step: Step, rows: int | None, steps: float) -> bool:
    """Whether it saves more time in this many steps than it takes to compile."""
    weights = len(step.updates.weights)
    saved = _SAVED_A_WEIGHT * weights + _SAVED_AN_ENTRY * entries_a_step(step, rows)
    return steps * saved > _COMPILING + _COMPILING_A_WEIGHT * weights


def suits_xla(model: keras.Model, graph: Graph, others: Iterable[Any]) -> bool:
    """True on TensorFlow for dense models of fixed shape, made of parts that are known to compile.

    Args:
        others: The step's other parts: optimizers, balancers, losses and metrics.
    """
    if keras.backend.backend() != "tensorflow" or not keras_internals.admits_xla(model):
        return False
    if len(model.trainable_weights) > _MOST_WEIGHTS_FOR_XLA:
        return False
    if any(
        None in s.shape[1:] or s.sparse or s.ragged or s.dtype == "string" for s in model.inputs
    ):
        return False
    if not all(map(keeps_its_draws, graph.calls)):
        return False
    parts = [part for call in graph.calls for part in keras_internals.parts(call.operation)]
    return all(
        is_known(part) and not any(word in part.__module__ for word in _UNSUITED_TO_XLA)
        for part in [*parts, *map(keras_internals.wrapped_function, others)]
    )

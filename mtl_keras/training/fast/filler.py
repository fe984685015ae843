"""Whether rows without labels can fill up an epoch's short last batch, and change no result.

Every batch then has one shape, so a step is traced and compiled only once.
"""

from typing import Any

import keras

from mtl_keras import keras_internals, layers
from mtl_keras.training.fast.rows import is_known, keeps_rows
from mtl_keras.training.graph.graph import Call
from mtl_keras.training.step.step import Step

# None of these adds a penalty, keeps statistics or draws random numbers.
_PLAIN_LAYERS = (
    *(layers.CrossStitch, layers.Gate, layers.Head, layers.InformationTransfer),
    *(layers.Mixture, layers.MMoE, keras.layers.LayerNormalization, keras.layers.Normalization),
)
_PLAIN_MODULES = (
    *(f".layers.{name}." for name in ("core", "activations", "merging", "reshaping")),
    *(".layers.convolutional.", ".layers.pooling.", "mtl_keras.tables."),
)


def admits_filler(step: Step, training: bool, draws_by_position: bool) -> bool:
    """Args:
    draws_by_position: Whether dropout treats a row the same however many rows follow it.
    """
    terms, metrics = step.objective.terms, step.logbook.metrics
    return (
        # The logs average a penalty over rows, and would count the filler.
        not step.penalties.weights
        and not step.penalties.tied
        and all(term.loss.is_known and term.task.kind != "custom" for term in terms)
        and all(is_known(keras_internals.wrapped_function(m.metric)) for m in metrics)
        and all(metric.leaves_out for metric in metrics)
        and all(map(is_known, step.balancing.all))
        and all(_ignores_filler(c, training, draws_by_position) for c in step.sharing.graph.calls)
    )


def _ignores_filler(call: Call, training: bool, draws_by_position: bool) -> bool:
    training = bool(training or call.training or call.node.kwargs.get("training"))

    def is_plain(part: Any) -> bool:
        if not isinstance(part, keras.Layer):
            return True
        if part.activity_regularizer:
            return False
        if type(part) is keras.layers.Dropout:
            return not training or (draws_by_position and part.noise_shape is None)
        if type(part) is keras.layers.BatchNormalization:
            return not training
        return type(part) in _PLAIN_LAYERS or any(m in part.__module__ for m in _PLAIN_MODULES)

    return keeps_rows(call) and all(map(is_plain, keras_internals.parts(call.operation)))

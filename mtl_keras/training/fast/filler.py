"""Whether rows without labels can fill up an epoch's short last batch, and change no result.

Every batch then has one shape, so a step is traced and compiled only once.
"""

from typing import Any

import keras

from mtl_keras import keras_internals, layers
from mtl_keras.layers.head import LinkedHead
from mtl_keras.saving import is_known
from mtl_keras.training.fast.metrics import SCORES
from mtl_keras.training.fast.rows import keeps_rows
from mtl_keras.training.graph.graph import Call
from mtl_keras.training.objective.auc import AUC
from mtl_keras.training.objective.score_metrics import MeanScore, SampledScore
from mtl_keras.training.step.step import Step

# None of these adds a penalty, keeps statistics or draws random numbers.
_PLAIN_LAYERS = (
    *(layers.CrossStitch, layers.Gate, layers.Head, LinkedHead, layers.InformationTransfer),
    *(layers.Mixture, layers.MMoE, keras.layers.LayerNormalization, keras.layers.Normalization),
)
_PLAIN_MODULES = (
    *(f".layers.{name}." for name in ("core", "activations", "merging", "reshaping")),
    *(".layers.convolutional.", ".layers.pooling.", "mtl_keras.tables."),
)
_COUNTING_METRICS = tuple(f"{n}_metrics" for n in ("accuracy", "confusion", "f_score", "iou"))


def admits_filler(step: Step, training: bool, draws_by_position: bool) -> bool:
    """`draws_by_position` says that dropout treats a row the same however many follow it."""
    terms, metrics = step.objective.terms, step.logbook.metrics
    return (
        # The logs average a penalty over rows, and would count the filler.
        not step.penalties.weights
        and not step.penalties.tied
        and all(term.loss.is_known and term.has_kind for term in terms)
        and all(metric.leaves_out and _is_plain_metric(metric.metric) for metric in metrics)
        and all(map(is_known, step.balancing.all))
        and all(_ignores_filler(c, training, draws_by_position) for c in step.sharing.graph.calls)
    )


def _is_plain_metric(metric: keras.Metric) -> bool:
    """Of Keras's others, some count rows of weight 0, and some are NaN on their labels."""
    is_counting = is_known(metric) and metric.__module__.endswith(_COUNTING_METRICS)
    return is_counting or type(metric) in (AUC, MeanScore, SampledScore, *SCORES)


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

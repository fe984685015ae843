"""Lets a model with dropout have XLA on TensorFlow, and still drop what Keras drops without it."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator

import keras
from keras import ops

from mtl_keras import draws, keras_internals
from mtl_keras.training.graph.graph import Call
from mtl_keras.types import Tensor

_is_on = contextvars.ContextVar("draws_as_without_xla", default=False)


@contextlib.contextmanager
def drawing_as_without_xla() -> Iterator[None]:
    """A context for tracing a step under XLA that Keras would have run without."""
    token = _is_on.set(True)
    try:
        yield
    finally:
        _is_on.reset(token)


def keeps_its_draws(call: Call) -> bool:
    """Whether the call draws the same numbers inside that context as it does without XLA."""
    if _is_plain_dropout(call):
        return True
    for part in keras_internals.parts(call.operation):
        has_seed = any(isinstance(v, keras.random.SeedGenerator) for v in vars(part).values())
        if has_seed and not part.__module__.startswith("mtl_keras."):
            return False
    # A bank of routed blocks keeps their seeds among its weights.
    return all("float" in weight.dtype for weight in call.weights)


def substitute(call: Call) -> Call:
    if not (_is_on.get() and _is_plain_dropout(call)):
        return call
    layer = keras_internals.alias(call.operation, _Dropout)
    return dataclasses.replace(call, node=dataclasses.replace(call.node, operation=layer))


def _is_plain_dropout(call: Call) -> bool:
    layer = call.operation
    is_dropout = type(layer) is keras.layers.Dropout and 0 < layer.rate < 1
    return is_dropout and layer.noise_shape is None and layer.compute_dtype == "float32"


class _Dropout(keras.layers.Dropout):
    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if not training:
            return inputs
        is_kept = draws.uniform(ops.shape(inputs), self.seed_generator) >= self.rate
        return ops.where(is_kept, inputs / (1 - self.rate), 0.0)

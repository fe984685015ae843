"""One encoder on two inputs."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from mtl_keras import checks
from mtl_keras.layers.copies import DenseBlocks, TaskUnits, Units, blocks_of
from mtl_keras.models.blocks import (
    assemble,
    check,
    heads,
    run_stack,
    stacks,
    towers,
)
from mtl_keras.tasks import Task
from mtl_keras.training.model import MultiTaskModel
from mtl_keras.types import Tensor


def siamese(
    x: Sequence[Tensor],
    tasks: Sequence[Task],
    *,
    encoder: Units | None = None,
    merge: str = "concat",
    tower_units: TaskUnits = (),
    activation: Any = "relu",
    dropout: float = 0.0,
    normalization: str | None = None,
) -> MultiTaskModel:
    """Encodes both members of a pair with the same weights, and predicts from the two encodings.

    `model.representation` gives the two encodings. Padding masks reach the encoder.

    Args:
        x: Two symbolic tensors.
        encoder: A layer or model, a function that returns one, or widths. By default an LSTM of
            64 for sequences, and one dense layer of 64 for vectors.
        merge: "concat" gives [a, b]. "symmetric" gives [|a - b|, a b], so order cannot matter.

    Example:
        >>> pair = [keras.Input((280, 256), name=name) for name in ("tweet_a", "tweet_b")]
        >>> mtl.models.siamese(pair, [mtl.Task.binary("same_author")]).count_params()
        82305
    """
    if not isinstance(x, list | tuple) or len(x) != 2:
        raise ValueError(f"`x` must be a pair of symbolic tensors, (a, b). Received: {x!r}.")
    for member in x:
        check(member, tasks)
    checks.one_of("merge", merge, ["concat", "symmetric"])
    dense = DenseBlocks(activation, dropout, normalization)
    units = _default_encoder(x[0]) if encoder is None else encoder
    (shared,) = stacks([blocks_of("encoder", units)], ["encoder"], dense)
    a, b = (run_stack(shared, member) for member in x)
    parts = [a, b] if merge == "concat" else [ops.abs(a - b), a * b]
    merged = keras.layers.Concatenate(name="merged")(parts)
    outputs = heads(towers([merged] * len(tasks), tasks, tower_units, dense, ()), tasks)
    return assemble(x, outputs, tasks, "siamese", representation=[a, b])


def _default_encoder(x: Tensor) -> Units:
    if "float" not in x.dtype or len(x.shape) > 3:
        raise ValueError(
            f"There is no default `encoder` for {x.dtype} inputs shaped {x.shape}. Pass one, such "
            "as keras.Sequential([Embedding(words, 64, mask_zero=True), LSTM(64)])."
        )
    return keras.layers.LSTM(64, name="encoder") if len(x.shape) == 3 else 64

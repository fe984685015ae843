"""Makes layers from a description: a width, a layer or model, or a function that returns one."""

import dataclasses
import numbers
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras

from mtl_keras import checks
from mtl_keras.keras_internals import parts

type Block = int | keras.Layer | Callable[[], keras.Layer]
type Units = Block | Sequence[Block]
"""A stack of blocks. A number stands for a `Dense` layer of that width."""


type TaskUnits = Units | Mapping[str, Units]
"""One stack for every task, or a dict by task. A task that it leaves out gets the default."""


@dataclasses.dataclass
class DenseBlocks:
    """Makes the block that a number stands for: `Dense`, normalisation, activation and dropout.

    Attributes:
        are_used: Whether any has been made.
    """

    activation: Any = None
    dropout: float = 0.0
    normalization: str | None = None
    are_used: bool = False

    def __post_init__(self) -> None:
        if checks.number("dropout", self.dropout, 0, 1) == 1:
            raise ValueError(f"`dropout` must be below 1, such as 0.1. Received: {self.dropout!r}.")
        checks.one_of("normalization", self.normalization, ["batch", "layer", None])

    def make(self, units: int, name: str, **options: Any) -> keras.Layer:
        self.are_used = True
        if not (self.dropout or self.normalization):
            return keras.layers.Dense(units, self.activation, name=name, **options)
        if self.normalization is None:
            layers = [keras.layers.Dense(units, self.activation, **options)]
        else:
            is_batch = self.normalization == "batch"
            layers = [
                keras.layers.Dense(units, use_bias=not is_batch, **options),
                # Keras's momentum of 0.99 would lag far behind in a short run.
                keras.layers.BatchNormalization(momentum=0.9)
                if is_batch
                else keras.layers.LayerNormalization(),
                keras.layers.Activation(self.activation),
            ]
        layers += [keras.layers.Dropout(self.dropout)] if self.dropout else []
        return keras.Sequential(layers, name=name)

    def require_used(self) -> None:
        if (self.dropout or self.normalization) and not self.are_used:
            raise ValueError(
                "`dropout` and `normalization` are for dense blocks, and this model has none. "
                f"Received: dropout={self.dropout!r}, normalization={self.normalization!r}. Put "
                "those layers into your own blocks."
            )


def blocks_of(argument: str, units: Units) -> list[Block]:
    if isinstance(units, Mapping):
        raise ValueError(
            f"`{argument}` cannot differ by task. Received: {units!r}. Pass one list of blocks, "
            "such as (64, 32), and give the tasks their own `tower_units`."
        )
    blocks = list(units) if isinstance(units, list | tuple) else [units]
    checks.whole_number(f"len({argument})", len(blocks), 0, checks.MOST_COPIES)
    for block in blocks:
        if not callable(block) and not (isinstance(block, numbers.Integral) and int(block) > 0):
            raise ValueError(
                f"`{argument}` must hold widths of 1 or more, such as (64, 32), or functions that "
                f"return a layer or model. Received: {units!r}."
            )
    return [
        b if callable(b) else checks.whole_number(argument, b, 1, checks.MOST_UNITS) for b in blocks
    ]


def make(
    block: Block, names: Sequence[str], dense: DenseBlocks | None = None, **options: Any
) -> list[keras.Layer]:
    """One layer for each name, no two of which share weights or a random start.

    A layer that exists already is used itself if one is wanted. If several are, they are copies
    that start from its weights, and it is left alone. `options` are for a `Dense` layer.
    """
    if isinstance(block, int):
        layers = [(dense or DenseBlocks()).make(block, name, **options) for name in names]
    else:
        layers = [block if isinstance(block, keras.Layer) else block() for _ in names]
        if not all(isinstance(layer, keras.Layer) for layer in layers):
            raise ValueError(f"{block!r} must return a layer or model. It returned {layers[0]!r}.")
        if len(names) == 1:
            return layers
        if len(set(map(id, layers))) < len(layers):
            layers = [copy_of(layer, name) for layer, name in zip(layers, names, strict=True)]
    for number, (layer, name) in enumerate(zip(layers, names, strict=True)):
        layer.name = name
        _reseed(layer, f"{number} {name}")
    return layers


def copy_of(layer: keras.Layer, name: str) -> keras.Layer:
    """An independent layer with the same settings and, if it has any yet, the same weights."""
    description = keras.saving.serialize_keras_object(layer)
    description["config"]["name"] = name
    description.pop("compile_config", None)
    classes = {type(part).__name__: type(part) for part in parts(layer)}
    # The description comes from a live object, not from a file.
    copy = keras.saving.deserialize_keras_object(description, classes, safe_mode=False)
    if layer.weights:
        copy.set_weights(layer.get_weights())
    return copy


def _reseed(layer: keras.Layer, identity: str) -> None:
    """An initializer object gives the same values every time, so each layer gets its own."""
    for position, part in enumerate(parts(layer)):
        for name, value in list(vars(part).items()):
            if isinstance(value, keras.Initializer) and "seed" in (config := value.get_config()):
                if isinstance(config["seed"], int):
                    place = f"{config['seed']} {identity} {position}"
                    config["seed"] = zlib.crc32(place.encode()) >> 1
                setattr(part, name, type(value).from_config(config))

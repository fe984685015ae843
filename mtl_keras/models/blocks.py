"""The pieces that every builder is made of."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
from keras import ops

from mtl_keras import checks
from mtl_keras.layers.copies import Units, blocks_of, make
from mtl_keras.layers.mixture import Mixture
from mtl_keras.naming import layer_name
from mtl_keras.tasks import Task, check_tasks
from mtl_keras.training.model import MultiTaskModel
from mtl_keras.types import Tensor


def check(x: Tensor, tasks: Sequence[Task], argument: str = "x") -> None:
    if not isinstance(x, keras.KerasTensor) or len(x.shape) < 2:
        raise ValueError(
            f"`{argument}` must be a symbolic tensor shaped (rows, ..., features), such as "
            f"keras.Input((40,)) or a layer's output. Received: {type(x).__name__} shaped "
            f"{getattr(x, 'shape', None)}."
        )
    check_tasks(tasks)


def names_for(tasks: Sequence[Task], role: str) -> list[str]:
    return [layer_name(task.name, role) for task in tasks]


def stacks(
    argument: str, units: Units, names: Sequence[str], **dense: Any
) -> list[list[keras.Layer]]:
    """For each name, its own layers for the blocks that `units` describes."""
    blocks = blocks_of(argument, units)
    levels = [
        make(block, [f"{name}_{level}" for name in names] if len(blocks) > 1 else names, **dense)
        for level, block in enumerate(blocks, start=1)
    ]
    return [[layers[index] for layers in levels] for index in range(len(names))]


def run_stack(layers: Sequence[keras.Layer], x: Tensor) -> Tensor:
    for layer in layers:
        x = layer(x)
    return x


def parallel(
    inputs: Sequence[Tensor], argument: str, units: Units, names: Sequence[str], **dense: Any
) -> list[Tensor]:
    """Runs each input through its own stack."""
    return list(map(run_stack, stacks(argument, units, names, **dense), inputs))


def apply(x: Tensor, argument: str, units: Units, name: str, **dense: Any) -> Tensor:
    """Runs `x` through one stack."""
    return parallel([x], argument, units, [name], **dense)[0]


def towers(
    features: Sequence[Tensor], tasks: Sequence[Task], units: Units, activation: Any
) -> list[Tensor]:
    return parallel(
        features, "tower_units", units, names_for(tasks, "tower"), activation=activation
    )


def heads(features: Sequence[Tensor], tasks: Sequence[Task]) -> dict[str, Tensor]:
    return {task.name: task.head(x) for task, x in zip(tasks, features, strict=True)}


def assemble(
    sources: Tensor | Sequence[Tensor],
    outputs: Mapping[str, Tensor],
    tasks: Sequence[Task],
    name: str,
    **options: Any,
) -> MultiTaskModel:
    return MultiTaskModel(inputs_of(sources), outputs, tasks, name=name, **options)


def inputs_of(sources: Tensor | Sequence[Tensor]) -> Any:
    """The `keras.Input`s that the tensors descend from. Keras feeds a list by name or in order."""
    found = [
        i for source in keras.tree.flatten(sources) for i in keras.utils.get_source_inputs(source)
    ]
    inputs = list({id(symbol): symbol for symbol in found}.values())
    if all(symbol.name.isdecimal() for symbol in inputs):  # `compare` names a list's by position.
        inputs.sort(key=lambda symbol: int(symbol.name))
    return inputs[0] if len(inputs) == 1 else inputs


def encoder_unless_trained(x: Tensor, units: Units | None) -> Units:
    """By default, a model shares what comes before `x`, or one new layer if that has no weights."""
    if units is not None:
        return units
    return () if keras.Model(inputs_of(x), x).weights else (64,)


def is_image(x: Tensor) -> bool:
    return len(x.shape) == 4


def convolutional(filters: int, pool: bool = False) -> Callable[..., keras.Layer]:
    """A 3x3 convolution, batch normalisation and ReLU, then perhaps 2x2 max pooling."""

    def block(name: str | None = None) -> keras.Layer:
        layers = [
            keras.layers.Conv2D(filters, 3, padding="same", use_bias=False),
            keras.layers.BatchNormalization(momentum=0.9),
            keras.layers.ReLU(),
        ]
        return keras.Sequential(
            layers + [keras.layers.MaxPooling2D(padding="same")] * pool, name=name
        )

    return block


def pooled(features: Sequence[Tensor], pooling: str | None) -> list[Tensor]:
    """Averages each image over its positions, if `pooling` is "avg"."""
    checks.one_of("pooling", pooling, ["avg", None])
    return [
        keras.layers.GlobalAveragePooling2D()(x) if pooling and is_image(x) else x for x in features
    ]


def stack_experts(experts: Sequence[Tensor]) -> Tensor:
    return ops.stack(list(experts), axis=-2)


def mix(x: Tensor, experts: Tensor, gate: keras.Layer) -> Tensor:
    """The stacked experts, weighted by a gate that reads `x`."""
    if len(x.shape) > 2 and x.shape[:-1] != experts.shape[:-2]:
        x = ops.mean(x, axis=list(range(1, len(x.shape) - 1)))
    return Mixture(name=gate.name.removesuffix("gate") + "mixture")([gate(x), experts])

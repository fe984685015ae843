"""The pieces that every builder is made of."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
from keras import ops

from mtl_keras import checks
from mtl_keras.layers.copies import Block, DenseBlocks, TaskUnits, Units, blocks_of, make
from mtl_keras.layers.mixture import Mixture
from mtl_keras.naming import layer_name
from mtl_keras.tasks import Task, check_tasks
from mtl_keras.training.model import MultiTaskModel
from mtl_keras.types import Tensor

TOWER = (32,)
Blocks = list[Block]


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


def by_task(argument: str, units: TaskUnits, tasks: Sequence[Task], default: Units) -> list[Blocks]:
    """Each task's blocks."""
    if not isinstance(units, Mapping):
        return [blocks_of(argument, units)] * len(tasks)
    checks.task_names(argument, units, [task.name for task in tasks])
    return [blocks_of(f"{argument}[{t.name!r}]", units.get(t.name, default)) for t in tasks]


def levels_of(
    argument: str, units: TaskUnits, tasks: Sequence[Task], default: Units
) -> list[Blocks]:
    """For columns that meet after each block: at each level, every task's block."""
    columns = by_task(argument, units, tasks, default)
    if len(set(map(len, columns))) > 1:
        raise ValueError(
            f"`{argument}` must give every task equally many blocks. Received: {units!r}, and "
            f"{default} for any other task. Put further layers into `tower_units`."
        )
    return list(map(list, zip(*columns, strict=True)))


def make_each(
    blocks: Sequence[Block], names: Sequence[str], dense: DenseBlocks, **options: Any
) -> list[keras.Layer]:
    """A layer for each block. Equal blocks are made together, so that they share no weights."""
    made: dict[str, keras.Layer] = {}
    for block in dict.fromkeys(blocks):
        alike = [name for name, own in zip(names, blocks, strict=True) if own == block]
        made.update(zip(alike, make(block, alike, dense, **options), strict=True))
    return [made[name] for name in names]


def stacks(
    columns: Sequence[Blocks], names: Sequence[str], dense: DenseBlocks, **options: Any
) -> list[list[keras.Layer]]:
    """For each name, its own layers for its blocks."""
    found: list[list[keras.Layer]] = [[] for _ in names]
    for level in range(max(map(len, columns), default=0)):
        deep = [i for i, blocks in enumerate(columns) if len(blocks) > level]
        own = [f"{names[i]}_{level + 1}" if len(columns[i]) > 1 else names[i] for i in deep]
        layers = make_each([columns[i][level] for i in deep], own, dense, **options)
        for index, layer in zip(deep, layers, strict=True):
            found[index].append(layer)
    return found


def run_stack(layers: Sequence[keras.Layer], x: Tensor) -> Tensor:
    for layer in layers:
        x = layer(x)
    return x


def parallel(
    inputs: Sequence[Tensor],
    argument: str,
    units: Units,
    names: Sequence[str],
    dense: DenseBlocks,
    **options: Any,
) -> list[Tensor]:
    """Runs each input through its own stack."""
    columns = [blocks_of(argument, units)] * len(names)
    return list(map(run_stack, stacks(columns, names, dense, **options), inputs, strict=True))


def apply(x: Tensor, argument: str, units: Units, name: str, dense: DenseBlocks) -> Tensor:
    """Runs `x` through one stack."""
    return parallel([x], argument, units, [name], dense)[0]


def tower_layers(
    tasks: Sequence[Task], units: TaskUnits, dense: DenseBlocks, default: Units = TOWER
) -> list[list[keras.Layer]]:
    """Towers are a model's last blocks."""
    layers = stacks(by_task("tower_units", units, tasks, default), names_for(tasks, "tower"), dense)
    dense.require_used()
    return layers


def towers(
    features: Sequence[Tensor],
    tasks: Sequence[Task],
    units: TaskUnits,
    dense: DenseBlocks,
    default: Units = TOWER,
) -> list[Tensor]:
    return list(map(run_stack, tower_layers(tasks, units, dense, default), features, strict=True))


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

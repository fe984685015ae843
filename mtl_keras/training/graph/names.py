"""Lets a task have the name of a layer, such as "bottom" or "table"."""

from collections import Counter
from collections.abc import Sequence

from mtl_keras import keras_internals
from mtl_keras.layers.head import Head
from mtl_keras.naming import layer_name
from mtl_keras.tasks import Task
from mtl_keras.types import Tensor


def settle_clashes(outputs: Sequence[Tensor], tasks: Sequence[Task]) -> None:
    """Renames the layers that are named after a task and clash with another. Heads go first."""
    operations = keras_internals.operations_behind(outputs)
    counts = Counter(operation.name for operation in operations)
    clashing = [operation for operation in operations if counts[operation.name] > 1]
    prefixes = tuple(f"{layer_name(task.name)}_" for task in tasks) if clashing else ()
    for layer in sorted(clashing, key=lambda operation: not isinstance(operation, Head)):
        name, is_head = layer.name, isinstance(layer, Head)
        if counts[name] > 1 and f"{name}_".startswith(prefixes):
            while layer.name in counts:
                layer.name += "_head" if is_head else "_own"
            counts.update({name: -1, layer.name: 1})

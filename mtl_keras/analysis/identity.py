"""Names a model and a run by all that they depend on, so that `compare` can reuse their work."""

import functools
import hashlib
import inspect
import json
import numbers
import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

import mtl_keras
from mtl_keras import keras_internals
from mtl_keras.training.model import MultiTaskModel


def blueprint(model: MultiTaskModel) -> str | None:
    """Equal for untrained models that differ at most in their variables' values.

    It is None for a model with code of the user's own, such as a loss or a layer, since a config
    shows neither what that code does nor what its closure holds.
    """
    assert model.compilation
    if (objects := _objects_in(model)) is None:
        return None
    try:
        config = _without_names([model.get_config(), model.get_compile_config()])
    except NotImplementedError, TypeError:
        return None
    names = [[task.name for task in model.tasks], [symbol.name for symbol in model.inputs]]
    optimizers = [model.optimizer, *model.compilation.updates.task_optimizers.values()]
    spared = [[keras_internals.is_spared_decay(o, w) for w in model.weights] for o in optimizers]
    return json.dumps([names, config, objects, spared])


def state_of(model: MultiTaskModel) -> list[keras.Variable]:
    """The variables whose values a blueprint leaves out."""
    return [*model.variables, *model.optimizer.variables]


def run_key(model: MultiTaskModel, design: str, data: Any, settings: Any) -> str:
    """A digest of a model's blueprint and values, and the data, code and seeds that train it."""
    versions = [_code(), keras.version(), keras.backend.backend(), keras.config.floatx()]
    description = [versions, settings, design, random.getstate()]
    digest = hashlib.sha256(json.dumps(description).encode())
    values = [variable.numpy() for variable in state_of(model)]
    arrays = [data, values, np.random.get_state(legacy=False)["state"]]
    for path, leaf in keras.tree.flatten_with_path(arrays):
        array = np.ascontiguousarray(leaf)
        digest.update(repr((path, array.dtype, array.shape)).encode())
        digest.update(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())
    return digest.hexdigest()[:32]


def _objects_in(model: MultiTaskModel) -> list[Any] | None:
    """The numbers in all that the model's attributes lead to, or None if some of it is foreign.

    A config misses what is set later, such as a weight's regularizer, and in Keras 3.15 some
    arguments, such as Huber's `delta`.
    """
    waiting: list[Any] = [model]
    found: list[Any] = []
    met: dict[int, tuple[int, Any]] = {}
    while waiting:
        thing = waiting.pop()
        if _is_data(thing):
            continue
        if isinstance(thing, Mapping | list | tuple):
            waiting += thing.values() if isinstance(thing, Mapping) else thing
        elif id(thing) in met:
            found.append(met[id(thing)][0])
        elif _is_known(getattr(inspect.getmodule(thing), "__name__", "")):
            met[id(thing)] = len(met), thing  # Held, so that its id is not used again.
            own = _attributes(thing)
            found.append({k: float(v) for k, v in own.items() if isinstance(v, numbers.Real)})
            waiting += own.values()
        else:
            return None
    return found


def _is_known(module: str) -> bool:
    return module.split(".")[0] in ("keras", "mtl_keras")


def _is_data(thing: Any) -> bool:
    is_plain = isinstance(thing, str | int | float | slice | range | set | np.ndarray | np.generic)
    is_tensor = keras.ops.is_tensor(thing) and not isinstance(thing, keras.Variable)
    return is_plain or is_tensor or thing is None or thing is Ellipsis


def _attributes(thing: Any) -> dict[str, Any]:
    if isinstance(thing, keras.Variable):
        return {name: getattr(thing, name) for name in ("trainable", "regularizer", "constraint")}
    # An initializer has done its work, and its seed is drawn anew for each model.
    if inspect.isclass(thing) or inspect.ismodule(thing) or isinstance(thing, keras.Initializer):
        return {}
    found = {k: v for k, v in getattr(thing, "__dict__", {}).items() if not k.startswith("_")}
    if isinstance(thing, keras.Layer):
        found |= {k: getattr(thing, k, None) for k in inspect.signature(type(thing)).parameters}
        found |= {"parts": keras_internals.parts(thing), "weights": thing.weights}
    return found | keras_internals.loss_arguments(thing)


def _without_names(config: Any) -> Any:
    """Numbers the names in order, since Keras makes up other ones each time, such as "dense_7"."""
    places: dict[str, int] = {}

    def number(name: str) -> int:
        return places.setdefault(name, len(places))

    def visit(item: Any, key: Any = None) -> Any:
        if isinstance(item, Mapping):
            module = item.get("module") or "keras"
            if item.get("class_name") == "__lambda__" or not _is_known(module):
                raise TypeError("A layer keeps a function of the user's own.")
            return [[k, visit(v, k)] for k, v in item.items() if k != "shared_object_id"]
        if not isinstance(item, list | tuple):
            return number(item) if key in ("name", "layers") and isinstance(item, str) else item
        if [type(part) for part in item] == [str, int, int]:  # A tensor: layer, call and output.
            return [number(item[0]), *item[1:]]
        return [visit(part, key) for part in item]

    return visit(config)


@functools.cache
def _code() -> str:
    files = sorted(Path(mtl_keras.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()

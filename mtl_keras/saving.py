"""What every saved class shares: registration, and a config read from its constructor."""

import inspect
from typing import Any

import keras


def register[C: type](cls: C) -> C:
    """Lets `keras.saving.load_model` find the class once `mtl_keras` is imported."""
    return keras.saving.register_keras_serializable("mtl_keras")(cls)


def is_known(part: Any) -> bool:
    """Whether Keras or this package defines it."""
    return getattr(part, "__module__", "").startswith(("keras.", "mtl_keras."))


def constructor_arguments(instance: Any, base: type = object) -> dict[str, Any]:
    """Each constructor argument of the classes below `base`, from the attribute of its name."""
    names: list[str] = []
    for cls in type(instance).__mro__:
        if cls is base:
            break
        if "__init__" not in vars(cls):
            continue
        parameters = list(inspect.signature(vars(cls)["__init__"]).parameters.values())[1:]
        names += [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        if all(p.kind is not p.VAR_KEYWORD for p in parameters):
            break
    missing = [name for name in names if not hasattr(instance, name)]
    if missing:
        raise TypeError(
            f"{type(instance).__name__} cannot be saved: its constructor takes {missing}, but it "
            "has no such attributes. Store each argument under its own name, or write `get_config`."
        )
    return {name: getattr(instance, name) for name in names}

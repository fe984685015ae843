"""Finds a balancer by name."""

from typing import Any

import keras

from mtl_keras.balancers.base import Balancer


def get(identifier: Any) -> Balancer:
    """Returns a balancer as it is, or makes the one that a name such as "grad_norm" stands for.

    Case, underscores and hyphens do not matter: "pcgrad", "pc_grad" and "PCGrad" are one name.
    """
    if isinstance(identifier, Balancer):
        return identifier
    methods = {
        cls.__name__.lower(): cls
        for key, cls in keras.saving.get_custom_objects().items()
        if key.startswith("mtl_keras>") and isinstance(cls, type) and issubclass(cls, Balancer)
    }
    if isinstance(identifier, str):
        name = identifier.lower().replace("_", "").replace("-", "")
        if name in methods:
            return methods[name]()
    raise ValueError(
        "`balancer` must be an object such as mtl.balancers.GradNorm(), or one of the names "
        f"{sorted(methods)}. Received: {identifier!r}."
    )

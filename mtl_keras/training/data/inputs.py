"""Checks the model's inputs on the host, where an error can name the value and its row."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import pandas as pd

from mtl_keras.training import hooks
from mtl_keras.training.graph.graph import Graph, Value


def is_by_name(graph: Graph, x: Any) -> bool:
    """Whether `x` has an entry under the name of each of the model's inputs."""
    return isinstance(x, Mapping) and all(value.symbol.name in x for value in graph.inputs)


def by_input(graph: Graph, x: Any) -> dict[Value, Any]:
    """Pairs `x` with the model's inputs: by name if it has them all, or else in order."""
    names = [value.symbol.name for value in graph.inputs]
    arrays = [x[name] for name in names] if is_by_name(graph, x) else keras.tree.flatten(x)
    return dict(zip(graph.inputs, arrays, strict=False))


def count_rows(x: Any) -> int | None:
    shapes = (leaf.shape for leaf in keras.tree.flatten(x) if getattr(leaf, "shape", ()))
    return next((shape[0] for shape in shapes), None)


def id_limit(layer: object) -> int:
    """The number of valid ids in the layer's last input, or 0 if that holds no ids."""
    if isinstance(layer, keras.layers.Embedding):
        return layer.input_dim
    takes_ids = hooks.find(layer, hooks.TakesIds)
    return takes_ids.id_limit if takes_ids else 0


def check_ids(graph: Graph, x: Any) -> None:
    """Checks the arrays that go straight into a layer that looks up ids."""
    for source, ids in by_input(graph, x).items():
        if not isinstance(ids, np.ndarray | pd.Series) or ids.dtype.kind not in "iuf":
            continue
        for call in graph.calls:
            if call.inputs[-1] is source and (limit := id_limit(call.operation)):
                ids = np.asarray(ids)
                if (bad := ids[~((ids >= 0) & (ids < limit))]).size:
                    raise ValueError(
                        f"Layer {call.operation.name!r} takes ids from 0 to {limit - 1}, but the "
                        f"input {source.symbol.name!r} has {bad[0]}. Correct the ids."
                    )

"""The form in which data sets are returned, and `merge`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

from mtl_keras import frames
from mtl_keras.tasks import Task
from mtl_keras.training.data.label_values import as_array


class Split(NamedTuple):
    """Inputs, and a dict of labels by task: `model.fit(*split)`."""

    x: Any
    y: dict[str, np.ndarray]

    def take(self, rows: Any) -> Split:
        x = (
            self.x.iloc[rows]
            if hasattr(self.x, "iloc")
            else keras.tree.map_structure(lambda a: a[rows], self.x)
        )
        return Split(x, {name: labels[rows] for name, labels in self.y.items()})

    def divide(self, share: float, seed: int) -> tuple[Split, Split]:
        """The rest and a random `share` of the rows."""
        rows = np.arange(len(next(iter(self.y.values()))))
        rest, part = train_test_split(rows, test_size=share, random_state=seed)
        return self.take(rest), self.take(part)


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Tasks and three splits. `info` holds whatever else there is, such as a vocabulary."""

    tasks: Sequence[Task]
    train: Split
    validation: Split
    test: Split
    info: dict[str, Any] = dataclasses.field(default_factory=dict, kw_only=True)

    @classmethod
    def from_rows(cls, tasks: Sequence[Task], rows: Split, seed: int, **info: Any) -> Dataset:
        """Splits 70 : 15 : 15."""
        train, held_out = rows.divide(0.3, seed)
        return cls(tasks, train, *held_out.divide(0.5, seed), info=info)


def merge(
    parts: Mapping[str, tuple[Any, Any]], *, task_ids: str | None = None, seed: int | None = 0
) -> Split:
    """Joins tasks that each have their own rows. A task's label is NaN in the others' rows.

    Args:
        parts: (x, labels) by task name. Each x is an array, a table or a dict of arrays.
        task_ids: If given, x becomes a dict (an array goes under "x") with each row's position in
            `parts` under this name, for `mtl.models.routing`.
        seed: For shuffling, without which `validation_split` would see only the last task. None
            keeps the order.

    Example:
        >>> x, y = mtl.datasets.merge({"a": ([[1.0]], [5.0]), "b": ([[2.0]], [7.0])}, seed=None)
        >>> y["a"].tolist()
        [5.0, nan]
    """
    if not isinstance(parts, Mapping) or not parts:
        raise ValueError(
            f"`parts` must be a dict of (x, labels) by task name. Received: {parts!r}."
        )
    labels = {name: as_array(y, f"Task {name!r}") for name, (_, y) in parts.items()}
    for name, (x, _) in parts.items():
        rows = len(next(iter(x.values())) if isinstance(x, Mapping) else x)
        if rows != len(labels[name]):
            raise ValueError(
                f"Task {name!r} has {len(labels[name])} labels for {rows} rows. Pass one for each."
            )
    owners = np.repeat(np.arange(len(parts), dtype="int32"), [len(y) for y in labels.values()])
    y = {}
    for index, (name, own) in enumerate(labels.items()):
        dtype = np.result_type(own, np.float32) if own.dtype.kind in "biuf" else object
        y[name] = np.full((len(owners), *own.shape[1:]), np.nan, dtype)
        y[name][owners == index] = own
    x = _join([frames.to_pandas(x) for x, _ in parts.values()])
    if task_ids is not None and isinstance(x, pd.DataFrame):
        x[task_ids] = owners
    elif task_ids is not None:
        x = {**(x if isinstance(x, Mapping) else {"x": x}), task_ids: owners}
    merged = Split(x, y)
    return (
        merged
        if seed is None
        else merged.take(np.random.default_rng(seed).permutation(len(owners)))
    )


def _join(inputs: list[Any]) -> Any:
    if isinstance(inputs[0], pd.DataFrame):
        return pd.concat(inputs, ignore_index=True)
    if isinstance(inputs[0], Mapping):
        return {key: _join([x[key] for x in inputs]) for key in inputs[0]}
    return np.concatenate(inputs)

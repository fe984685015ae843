"""`table_input`: `keras.Input` for a DataFrame."""

import json
import math
from collections.abc import Sequence
from typing import Any

import keras
import pandas as pd

from mtl_keras import checks
from mtl_keras.tables.columns import infer_kind
from mtl_keras.tables.encoding import Column, check_frame, learn, learn_exact_values
from mtl_keras.tables.layer import ListMean, TableEncoding
from mtl_keras.tasks import Task, check_tasks
from mtl_keras.types import Tensor


def table_input(
    frame: pd.DataFrame,
    tasks: Sequence[Task],
    *,
    categorical: Sequence[Any] = (),
    numeric: Sequence[Any] = (),
    datetime: Sequence[Any] = (),
    exclude: Sequence[Any] = (),
    embedding_units: int = 8,
    bins: int | None = None,
    min_count: int = 5,
    max_tokens: int = 100_000,
    max_length: int = 50,
    name: str = "table",
) -> Tensor:
    """Learns an encoding from these rows, and returns a tensor of features for any builder.

    The model then takes DataFrames in `fit`, `evaluate` and `predict`, also after saving. Columns
    named as the tasks are labels, never features. Other kinds follow the dtypes, except that a
    column named like "id" or "user_id" is categorical.

    Args:
        frame: The training rows, or a sample of them.
        categorical: Columns to treat as categories; likewise `numeric` and `datetime`.
        exclude: Columns to leave out, such as outcomes that are unknown when predicting.
        embedding_units: The width of each category's and each list's vector.
        bins: For each number. By default from 4 to 48, growing with the number of rows.
        min_count: In a column with over 100 values, rarer ones share the unknown slot.
        max_tokens: The most values kept for one column; the commonest win.
        max_length: The most items kept of a list; the last ones win.
        name: Tells two tables in one model apart.

    Example:
        >>> frame = pd.DataFrame({"city": ["a", "b"], "age": [30, None], "click": [1, 0]})
        >>> tasks = [mtl.Task.binary("click")]
        >>> model = mtl.models.shared_bottom(mtl.table_input(frame, tasks), tasks)
        >>> model.predict(frame[["age", "city"]], verbose=0)["click"].shape
        (2, 1)
    """
    labels = [task.name for task in check_tasks(tasks)]
    chosen = {
        "categorical": categorical,
        "numeric": numeric,
        "datetime": datetime,
        "exclude": exclude,
    }
    check_frame(frame, list(getattr(frame, "columns", ())))
    overrides = _overrides(frame, labels, chosen)
    limits = {
        "bins": min(max(round(math.sqrt(len(frame)) / 8), 4), 48) if bins is None else bins,
        "min_count": min_count,
        "max_tokens": max_tokens,
        "max_length": max_length,
    }
    limits = {key: checks.whole_number(key, value) for key, value in limits.items()}
    checks.whole_number("bins", limits["bins"], maximum=checks.MOST_UNITS)
    checks.whole_number("embedding_units", embedding_units, maximum=checks.MOST_UNITS)
    # In a fixed order, so that the order of the columns cannot change the model.
    features = sorted(
        (c for c in frame.columns if c not in labels and overrides.get(c) != "exclude"), key=str
    )
    columns = [
        learn(frame[c], overrides.get(c) or infer_kind(frame[c]), **limits) for c in features
    ]
    columns = [column for column in columns if _varies(column)]
    numbers = [frame[column["name"]] for column in columns if column["kind"] == "number"]
    columns += filter(None, (learn_exact_values(column, min_count) for column in numbers))
    if not columns:
        raise ValueError(
            f"The table has no feature whose value varies: {list(frame.columns)} are labels, "
            "excluded or constant. Add a feature column, or pass more rows."
        )
    return _features(TableEncoding(json.dumps(columns), name=name), embedding_units)


def _features(encoding: TableEncoding, units: int) -> Tensor:
    parts = []
    for group, x in zip(encoding.encoder.shapes, encoding(encoding.make_inputs()), strict=True):
        if group != "numbers":
            name = encoding.input_name(group)
            vectors = keras.layers.Embedding(
                encoding.encoder.num_ids[group], units, name=f"{name}_embedding"
            )(x)
            vectors = ListMean(name=f"{name}_mean")([vectors, x]) if group == "lists" else vectors
            x = keras.layers.Flatten(name=f"{name}_flat")(vectors)
        parts.append(x)
    return (
        keras.layers.Concatenate(name=f"{encoding.name}_features")(parts)
        if len(parts) > 1
        else parts[0]
    )


def _overrides(
    frame: pd.DataFrame, labels: Sequence[str], chosen: dict[str, Any]
) -> dict[Any, str]:
    kinds = {"categorical": "category", "numeric": "number"}
    overrides: dict[Any, str] = {}
    for argument, names in chosen.items():
        for name in [names] if isinstance(names, str) else names:
            if name not in frame.columns:
                raise ValueError(
                    f"`{argument}` names {name!r}, but the columns are {list(frame.columns)[:50]}."
                )
            if name in labels and argument != "exclude":
                raise ValueError(
                    f"`{argument}` names {name!r}, which is a task's label, and a label must never "
                    "be a feature. Remove it from the list."
                )
            if overrides.setdefault(name, kinds.get(argument, argument)) != kinds.get(
                argument, argument
            ):
                raise ValueError(
                    f"Column {name!r} is in `{argument}` and in another list. Choose one."
                )
    return overrides


def _varies(column: Column) -> bool:
    if "bins" not in column:
        return bool(column["tokens"])
    return any(len(bins["edges"]) + bins["had_nulls"] > 1 for bins in column["bins"])

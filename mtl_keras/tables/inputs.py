"""`table_input`: `keras.Input` for a table."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import pandas as pd

from mtl_keras import checks, frames
from mtl_keras.tables.encoding import columns_of, plain_name
from mtl_keras.tables.kinds import infer_kind
from mtl_keras.tables.layer import ListMean, TableEncoding, WordSum
from mtl_keras.tables.learning import Learned, Limits, learn
from mtl_keras.tasks import Task, check_tasks
from mtl_keras.types import Tensor

# For each argument, the kind of a column of single values, and of a column of lists.
_KINDS = {
    "categorical": ("category", "list"),
    "numeric": ("number", "vector"),
    "datetime": ("datetime", "datetime"),
    "text": ("text", "text"),
}


def table_input(
    frame: Any,
    tasks: Sequence[Task],
    *,
    categorical: Sequence[Any] = (),
    numeric: Sequence[Any] = (),
    datetime: Sequence[Any] = (),
    text: Sequence[Any] = (),
    exclude: Sequence[Any] = (),
    embedding_units: int = 8,
    bins: int | None = None,
    min_count: int = 5,
    max_tokens: int = 100_000,
    max_length: int = 50,
    name: str = "table",
) -> Tensor:
    """Learns an encoding from these rows, and returns a tensor of features for any builder.

    The model then takes tables in `fit`, `evaluate` and `predict`, also after saving. Columns
    named as the tasks are labels, never features. Every other column is used, or refused, or left
    out with a warning if it is a constant or a row id. `model.columns` shows what became of each.

    Args:
        frame: The training rows, or a sample of them, in pandas, Polars or Arrow.
        categorical: Columns to treat as categories, or as lists of ids; likewise `numeric` for
            numbers or vectors, `datetime`, and `text` for free text. The others' kinds are inferred
            from their values, and from names like "user_id".
        exclude: Columns to leave out, such as outcomes that are unknown when predicting.
        embedding_units: The width of each category's and list's vector. A text's is four times it.
        bins: For each number. By default from 4 to 48, growing with the number of rows.
        min_count: In a column with over 100 values, rarer ones share the unknown slot.
        max_tokens: The most values kept for one column, where the commonest win, and the most
            buckets for a text's words.
        max_length: The most items kept of a list, from its end, or words of a text, from its start.
        name: Tells two tables in one model apart.

    Raises:
        ValueError: If a column has cells that do not suit its kind, such as "?" among numbers.

    Example:
        >>> frame = pd.DataFrame({"city": ["a", "b"], "age": [30, None], "click": [1, 0]})
        >>> tasks = [mtl.Task.binary("click")]
        >>> model = mtl.models.shared_bottom(mtl.table_input(frame, tasks), tasks)
        >>> model.predict(frame[["age", "city"]], verbose=0)["click"].shape
        (2, 1)
    """
    frame = frames.as_frame(frame)
    names = [plain_name(column) for column in frame.columns]
    arguments = {"categorical": categorical, "numeric": numeric, "datetime": datetime, "text": text}
    chosen = _chosen(names, {**arguments, "exclude": exclude})
    labels = _labels(frame, [task.name for task in check_tasks(tasks)], chosen)
    columns = columns_of(_without_blank_rows(frame, labels), names)
    rows = len(next(iter(columns.values()), ()))
    bins = min(max(round(math.sqrt(rows) / 8), 4), 48) if bins is None else bins
    limits = Limits(
        checks.whole_number("bins", bins, maximum=checks.MOST_UNITS),
        checks.whole_number("min_count", min_count),
        checks.whole_number("max_tokens", max_tokens),
        checks.whole_number("max_length", max_length),
    )
    checks.whole_number("embedding_units", embedding_units, maximum=checks.MOST_UNITS)
    # In a fixed order, so that the order of the columns cannot change the model.
    features = sorted((c for c in names if c not in labels and chosen.get(c) != "exclude"), key=str)
    learned = {
        c: learn(columns[c], _kind(columns[c], chosen.get(c)), limits, c in chosen)
        for c in features
    }
    description = [{"name": c, **reading} for c in features for reading in learned[c].readings]
    description.sort(key=lambda column: "is_number" in column)
    if not description:
        raise ValueError(
            f"The table has no feature whose value varies: {names[:50]} are labels, excluded, "
            "constant or row ids. Add a feature column, or pass more rows."
        )
    _warn(learned)
    summary = [_summarise(c, columns[c], learned.get(c), c in labels) for c in names]
    encoding = TableEncoding(json.dumps(description), json.dumps(summary), name=name)
    return _features(encoding, embedding_units)


def _features(encoding: TableEncoding, units: int) -> Tensor:
    parts = []
    for group, x in zip(encoding.encoder.shapes, encoding(encoding.make_inputs()), strict=True):
        if group != "numbers":
            name = encoding.input_name(group)
            width = 4 * units if group == "texts" else units
            embed = keras.layers.Embedding(
                encoding.encoder.num_ids[group], width, name=f"{name}_embedding"
            )
            vectors = embed(x)
            if group == "lists":
                vectors = ListMean(name=f"{name}_mean")([vectors, x])
            elif group == "texts":
                vectors = WordSum(name=f"{name}_sum")([vectors, x])
            x = keras.layers.Flatten(name=f"{name}_flat")(vectors)
        parts.append(x)
    return (
        keras.layers.Concatenate(name=f"{encoding.name}_features")(parts)
        if len(parts) > 1
        else parts[0]
    )


def _chosen(names: Sequence[Any], arguments: Mapping[str, Any]) -> dict[Any, str]:
    """For each column that an argument names, that argument."""
    chosen: dict[Any, str] = {}
    known = set(names)
    for argument, given in arguments.items():
        is_one = isinstance(given, str) or (isinstance(given, tuple) and given in known)
        for name in map(plain_name, [given] if is_one else given):
            if name not in known:
                raise ValueError(f"`{argument}` names {name!r}, but the columns are {names[:50]}.")
            if chosen.setdefault(name, argument) != argument:
                raise ValueError(
                    f"Column {name!r} is in `{argument}` and in another list. Choose one."
                )
    return chosen


def _labels(frame: pd.DataFrame, tasks: Sequence[str], chosen: Mapping[Any, str]) -> set[Any]:
    """The columns that hold labels."""
    tops = frame.columns.get_level_values(0)
    labels = {plain_name(name) for name in frame.columns[tops.isin(tasks)]}
    for name in labels:
        if chosen.get(name, "exclude") != "exclude":
            raise ValueError(
                f"`{chosen[name]}` names {name!r}, which is a task's label, and a label must never "
                "be a feature. Remove it from the list."
            )
    if not labels and (problem := frames.misread_header(frame)):
        raise ValueError(problem)
    absent = [task for task in tasks if task not in frame.columns]
    others = [name for name in frame.columns if name not in chosen and name not in labels]
    if absent and (renames := frames.lookalikes(absent, others)):
        raise ValueError(
            f"The columns {list(renames)} look like the labels of {list(renames.values())}, but "
            f"would be features. Call `rename(columns={renames})`; or if they are features, name "
            "them in `numeric=` or `categorical=`."
        )
    return labels


def _without_blank_rows(frame: pd.DataFrame, labels: set[Any]) -> pd.DataFrame:
    """A spreadsheet's empty rows have no label, so they must not shape the encoding."""
    for _, column in frame.items():
        if plain_name(column.name) in labels:
            suspects = column.isna().to_numpy(copy=True)
            suspects[suspects] = frame[suspects].isna().all(axis=1)
            return frame[~suspects] if suspects.any() else frame
    return frame


def _kind(column: pd.Series, argument: str | None) -> str:
    return _KINDS[argument][frames.holds_lists(column)] if argument else infer_kind(column)


def _warn(learned: Mapping[Any, Learned]) -> None:
    lines = [f"Column {name!r} {own.doubt}." for name, own in learned.items() if own.doubt]
    left_out = sorted((own.reason, str(name)) for name, own in learned.items() if own.reason)
    if left_out:
        shown = ", ".join(f"{name!r} ({reason})" for reason, name in left_out[::-1][:10])
        more = f" and {len(left_out) - 10} more" if len(left_out) > 10 else ""
        lines.append(
            f"These columns can teach nothing, and are left out: {shown}{more}. See "
            "`model.columns`. Name them in `exclude=`, or pass rows in which they vary and repeat."
        )
    if lines:
        checks.warn(" ".join(lines))


def _summarise(
    name: Any, column: pd.Series, learned: Learned | None, is_label: bool
) -> dict[str, Any]:
    """A row of `model.columns`."""
    if learned is None:
        kind, reason = ("label", "") if is_label else ("left out", "it is excluded")
        return {"name": name, "kind": kind, "nulls": column.isna().mean(), "reason": reason}
    kind = learned.readings[0]["kind"] if learned.readings else "left out"
    facts = {fact: getattr(learned, fact) for fact in ("values", "nulls", "rare", "reason")}
    return {"name": name, "kind": kind, **facts}

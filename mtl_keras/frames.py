"""Tables from any library, as pandas DataFrames, and what to say when one is wrong."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from mtl_keras import spelling

_LISTS = (list, tuple, np.ndarray)


def to_pandas(x: Any) -> Any:
    """A Polars or Arrow table as a DataFrame. Anything else is returned as it is."""
    is_table = hasattr(type(x), "__arrow_c_stream__") and hasattr(type(x), "columns")
    if not is_table or isinstance(x, pd.DataFrame):
        return x
    import narwhals

    table = narwhals.from_native(x, pass_through=True)
    if not isinstance(table, narwhals.DataFrame):  # Such as Arrow's RecordBatch.
        table = narwhals.from_arrow(x, backend="pyarrow")
    # As floats, long ids in a column with nulls would lose digits.
    return table.to_arrow().to_pandas(integer_object_nulls=True)


def as_frame(x: Any) -> pd.DataFrame:
    frame = to_pandas(x)
    if not isinstance(frame, pd.DataFrame):
        raise ValueError(
            "The table must be a pandas DataFrame, a Polars DataFrame or an Arrow table. "
            f"Received: {type(x).__name__}. Convert it, or if it is lazy, call `.collect()`."
        )
    return frame


def is_null(cell: Any) -> bool:
    return pd.api.types.is_scalar(cell) and pd.isna(cell)


def holds_lists(cells: Iterable[Any]) -> bool:
    return isinstance(next((cell for cell in cells if not is_null(cell)), None), _LISTS)


def as_lists(column: pd.Series) -> list[Any]:
    """Each row's list. A null is an empty one."""
    rows = column.tolist()
    for index, value in enumerate(rows):
        if not isinstance(value, _LISTS):
            if not is_null(value):
                fix = "If they are stored as text, read them with `converters=` and json.loads."
                refuse(column.iloc[[index]], "lists", fix)
            rows[index] = ()
    return rows


def refuse(cells: pd.Series, expected: str, fix: str) -> NoReturn:
    """Names the first few different cells, with their rows' labels."""
    head = cells.iloc[:1000]
    rows: dict[str, Any] = {}
    for row, value in zip(head.index.tolist(), head.tolist(), strict=True):
        rows.setdefault(f"{value!r:.60}", row)
    shown = [f"{value} in row {row!r}" for value, row in list(rows.items())[:3]]
    more = f" and {len(cells) - len(shown):,} more such cells" if len(cells) > len(shown) else ""
    raise ValueError(
        f"Column {cells.name!r} must hold {expected}, but has {', '.join(shown)}{more}. {fix}"
    )


def lookalikes(names: Iterable[Any], columns: Sequence[Any]) -> dict[Any, Any]:
    """The columns whose names differ from these only in case and spaces, each with its name."""

    def key(name: Any) -> str:
        return re.sub(r"[\s_\ufeff]+", "", spelling.fold(str(name)))

    wanted = {key(name): name for name in names}
    return {column: wanted[key(column)] for column in columns if key(column) in wanted}


def misread_header(frame: pd.DataFrame) -> str | None:
    """How to read the file again, if the columns' names show that `read_csv` got it wrong."""
    names = [str(name) for name in frame.columns]
    if len(names) == 1 and (separators := re.findall(r"[;\t|]", names[0])):
        return f"The table has one column, {names[0]!r}. Read it with sep={separators[0]!r}."
    is_untitled = 2 * sum(name.startswith("Unnamed: ") for name in names) > len(names) > 2
    # Where the header is short, `read_csv` makes an index of the first columns.
    is_short = len(names) <= 2 < frame.index.nlevels and not any(frame.index.names)
    if is_untitled or is_short:
        return (
            f"The table's header, {names[:3]}, looks like a line above the real one. Read it "
            "with `skiprows=`."
        )
    return None


def how_to_find(frame: pd.DataFrame, missing: Sequence[Any]) -> str:
    """What to tell a user whose table lacks these columns."""
    if renames := lookalikes(missing, list(frame.columns)):
        return f"Rename its columns with `rename(columns={renames})`."
    return misread_header(frame) or f"It has {list(frame.columns)[:50]}."

"""What all pictures share: colours, and figures that show in a notebook without pyplot."""

import io
import os
from typing import Any

import numpy as np
from matplotlib import colormaps, colors
from matplotlib.figure import Figure
from matplotlib.text import Text

type FilePath = str | os.PathLike[str] | None


class Picture(Figure):
    """A matplotlib figure that a notebook shows when it ends a cell."""

    def png(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()

    _repr_png_ = png


def grid(
    rows: int, columns: int, width: float = 3.8, height: float = 2.8
) -> tuple[Picture, np.ndarray]:
    figure = Picture(figsize=(columns * width, rows * height), dpi=100, layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False)
    for panel in axes.flat:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def panels(count: int, columns: int = 3, **size: float) -> tuple[Picture, list[Any]]:
    """`count` panels, in rows of up to `columns`."""
    figure, axes = grid(-(-count // columns), min(count, columns), **size)
    for unused in axes.flat[count:]:
        unused.remove()
    return figure, list(axes.flat[:count])


def finish(figure: Picture, path: FilePath) -> Picture:
    for text in figure.findobj(Text):
        text.set_parse_math(False)  # A "$" in a task's name is only a dollar sign.
    if path is not None:
        figure.savefig(path)
    return figure


def task_colour(index: int, lighten: float = 0.0) -> str:
    """Blue is kept for what is shared."""
    palette = [colormaps["tab10"](i) for i in (1, 2, 4, 3, 8, 6, 5, 9)]
    rgb = np.array(palette[index % len(palette)][:3])
    return colors.to_hex(tuple(rgb + lighten * (1 - rgb)))

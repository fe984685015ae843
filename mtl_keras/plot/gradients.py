"""The picture of a diagnosis."""

from typing import Any

import numpy as np

from mtl_keras.analysis.diagnosis import Diagnosis, diagnose
from mtl_keras.plot.style import FilePath, Picture, finish, panels, task_colour


def conflicts(source: Any, x: Any = None, y: Any = None, path: FilePath = None) -> Picture:
    """Each task's gradient norm on the shared weights, and the mean cosine of each pair.

    Args:
        source: What `mtl.diagnose` returned, or a model to diagnose on `x` and `y`.
    """
    if isinstance(source, Diagnosis) and x is not None:
        x, path = None, x  # conflicts(diagnosis, "file.png")
    found = source if isinstance(source, Diagnosis) else diagnose(source, x, y)
    names, cosines = list(found.norms.index), found.cosines.to_numpy()
    places, side = np.arange(len(names)), max(3.4, 0.45 * len(names))
    figure, (bars, matrix) = panels(2, width=side + 1.2, height=side)
    bars.barh(places, found.norms, color=[task_colour(i) for i in range(len(names))])
    bars.set(title="gradient norm on the shared weights", ylim=(len(names) - 0.5, -0.5))
    image = matrix.imshow(cosines, cmap="RdBu", vmin=-1, vmax=1)
    figure.colorbar(image, ax=matrix)
    matrix.set_title("mean cosine (below 0 is conflict)")
    matrix.set_xticks(places, names, rotation=45, ha="right")
    for panel in (bars, matrix):
        panel.set_yticks(places, names)
    for (row, column), value in np.ndenumerate(cosines) if len(names) <= 12 else ():
        colour = "white" if abs(value) > 0.6 else "black"
        matrix.text(column, row, f"{value:.2f}", ha="center", va="center", color=colour, size=8)
    return finish(figure, path)

"""Pictures of a routing network's choices."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from mtl_keras.layers import Routing
from mtl_keras.plot.style import FilePath, Picture, finish, panels, task_colour
from mtl_keras.training.model import MultiTaskModel


def routes(model: MultiTaskModel, x: Any, path: FilePath = None) -> Picture:
    """Each task's commonest path, the blocks in use at each depth, and the policy over training.

    The last panel shows the epochs since the model was made or loaded.
    """
    chosen = model.routes(x)
    layer = next(layer for layer in reversed(model.layers) if isinstance(layer, Routing))
    history = layer.router.history
    figure, axes = panels(3 if history else 2, width=4.4, height=3.8)
    _paths(axes[0], chosen, layer.num_blocks)
    _usage(axes[1], np.concatenate(list(chosen.values())), layer.num_blocks)
    if history:
        _policies(axes[2], history, layer)
    return finish(figure, path)


def _paths(panel: Any, chosen: Mapping[str, np.ndarray], num_blocks: int) -> None:
    lines = []
    for index, rows in enumerate(chosen.values()):
        paths, counts = np.unique(rows, axis=0, return_counts=True)
        shift = 0.5 * ((index + 0.5) / len(chosen) - 0.5)  # Keeps equal paths apart.
        style = "o-" if index < 8 else "s--"
        depths = np.arange(rows.shape[1]) + 1
        lines += panel.plot(
            depths, paths[counts.argmax()] + shift, style, color=task_colour(index), markersize=4
        )
    _label_blocks(panel, "each task's path", len(depths), num_blocks)
    panel.grid(axis="y", color="0.92")
    panel.figure.legend(
        lines, list(chosen), loc="outside left center", frameon=False, fontsize="small"
    )


def _usage(panel: Any, rows: np.ndarray, num_blocks: int) -> None:
    shares = np.stack(
        [np.bincount(column + 1, minlength=num_blocks + 1) for column in rows.T], 1
    ) / len(rows)
    extent = (0.5, rows.shape[1] + 0.5, -1.5, num_blocks - 0.5)
    image = panel.imshow(shares, cmap="Blues", vmin=0, origin="lower", extent=extent, aspect="auto")
    panel.figure.colorbar(image, ax=panel, label="share of rows")
    in_use = ", ".join(map(str, (shares[1:] > 0).sum(axis=0)))
    _label_blocks(panel, f"blocks in use: {in_use}", rows.shape[1], num_blocks)


def _policies(panel: Any, history: Any, layer: Routing) -> None:
    by_depth = [np.stack(epochs) for epochs in zip(*history, strict=True)]
    final = [p[:, np.arange(p.shape[1]), p[-1].argmax(axis=1)] for p in by_depth]
    is_by_task = layer.router.agents == "per_task" and layer.router.policy == "tabular"
    for agent, curve in enumerate(np.mean(final, axis=0).T):
        colour = task_colour(agent) if is_by_task else "0.3"
        panel.plot(np.arange(len(curve)) + 1, curve, ".-" if agent < 8 else ".--", color=colour)
    panel.set(
        title="policy over training",
        xlabel="epoch",
        ylabel="mean probability of the final choices",
        ylim=(0, 1.02),
    )
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))


def _label_blocks(panel: Any, title: str, depth: int, num_blocks: int) -> None:
    panel.set(
        title=title,
        xlabel="depth",
        ylabel="block",
        xticks=range(1, depth + 1),
        ylim=(-1.5, num_blocks - 0.5),
    )
    panel.set_yticks(range(-1, num_blocks), ["PASS", *map(str, range(num_blocks))])

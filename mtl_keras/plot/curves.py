"""Training curves."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from mtl_keras.plot.style import FilePath, Picture, finish, grid, task_colour


def history(history: Any, path: FilePath = None) -> Picture:
    """A row for each task: its loss, its metrics and, under a balancer, its weight.

    Args:
        history: What `fit` returned, or its `history` dict.
        path: A file to write, in any format that matplotlib knows.
    """
    logs = getattr(history, "history", history)
    keys = list(logs) if isinstance(logs, Mapping) else []
    tasks = [
        key[:-5]
        for key in keys
        if key.endswith("_loss") and key.removeprefix("val_") not in set(keys) - {key}
    ]
    if not tasks:
        raise ValueError(
            "`history` must be what a MultiTaskModel's `fit` returned, with a '<task>_loss' for "
            f"each task. Received: {keys or history!r}."
        )
    # Keras sorts the logs by name. Restore the tasks' order, and put losses first and weights last.
    declared = [task.name for task in getattr(getattr(history, "model", None), "tasks", ())]
    figures: dict[str, list[str]] = {task: [] for task in [*declared, *tasks] if task in tasks}
    for key in sorted(keys, key=lambda key: key.endswith("_weight") - key.endswith("_loss")):
        # The longest match keeps "click_rate_auc" from going to a task named "click".
        task = max((task for task in tasks if key.startswith(f"{task}_")), key=len, default=None)
        if task is not None and np.ndim(logs[key]) == 1:
            figures[task].append(key)
    figure, axes = grid(len(tasks), max(map(len, figures.values())), height=2.4)
    first_epoch = getattr(history, "epoch", [0])[0] + 1
    for index, (row, own) in enumerate(zip(axes, figures.values(), strict=True)):
        for panel, key in zip(row, own, strict=False):
            _curves(panel, key, logs[key], logs.get(f"val_{key}"), first_epoch, task_colour(index))
        for unused in row[len(own) :]:
            unused.remove()
    return finish(figure, path)


def _curves(
    panel: Any, title: str, train: Sequence[float], validation: Any, start: int, colour: str
) -> None:
    epochs = np.arange(len(train)) + start
    panel.plot(epochs, train, ".-", color=colour, label="training")
    if validation:
        every = len(train) // len(validation)
        panel.plot(
            epochs[every - 1 :: every][: len(validation)],
            validation,
            ".--",
            color="0.35",
            label="validation",
        )
        panel.legend(frameon=False)
    panel.set(title=title, xlabel="epoch")
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))

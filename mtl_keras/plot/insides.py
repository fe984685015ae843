"""Pictures of what a trained model does with data: its features and its gates."""

from typing import Any

import keras
import numpy as np
from sklearn.decomposition import PCA

from mtl_keras.plot.style import FilePath, Picture, finish, panels, task_colour
from mtl_keras.training.model import MultiTaskModel


def representation(model: MultiTaskModel, x: Any, y: Any = None, path: FilePath = None) -> Picture:
    """The shared features' first two principal components, coloured by each task's labels.

    Rows with no label for a task are grey in its panel.
    """
    labels = model.read_labels(x, y)
    parts = keras.tree.flatten(model.representation(x))
    features = np.concatenate([np.reshape(part, (len(part), -1)) for part in parts], axis=1)
    features = np.pad(features.astype("float64"), [(0, 0), (0, max(0, 2 - features.shape[1]))])
    pca = PCA(2, random_state=0)
    points = pca.fit_transform(features)
    figure, axes = panels(len(labels), height=3.4)
    for panel, (task, values) in zip(axes, labels.items(), strict=True):
        values = values.reshape(len(points), -1)[:, 0]
        known = np.isfinite(values)
        panel.scatter(*points[~known].T, s=6, color="0.85")
        colours = "coolwarm" if task.is_classification else "viridis"
        if task.has_class_ids:
            colours = "tab10" if task.units <= 10 else "turbo"
        dots = panel.scatter(*points[known].T, c=values[known], s=8, cmap=colours)
        if task.is_classification and len(classes := np.unique(values[known])) <= 10:
            names = [
                str(task.class_names[int(c)]) if task.has_class_ids else f"{c:g}" for c in classes
            ]
            panel.legend(
                dots.legend_elements(num=None)[0],
                names,
                fontsize="small",
                ncols=1 + len(names) // 6,
            )
        else:
            figure.colorbar(dots, ax=panel)
        first, second = (f"{share:.0%} of variance" for share in pca.explained_variance_ratio_)
        panel.set(title=task.name, xlabel=f"PC 1, {first}", ylabel=f"PC 2, {second}")
    return finish(figure, path)


def gates(model: MultiTaskModel, x: Any, path: FilePath = None) -> Picture:
    """Each task's mean weight on each expert, with the 10th to 90th percentile across rows."""
    weights = model.gates(x)
    figure, axes = panels(len(weights))
    for index, (panel, (name, values)) in enumerate(zip(axes, weights.items(), strict=True)):
        values = np.reshape(values, (-1, values.shape[-1]))
        experts = np.arange(values.shape[1]) + 1
        panel.bar(experts, values.mean(axis=0), color=task_colour(index))
        panel.vlines(experts, *np.percentile(values, [10, 90], axis=0), color="0.25")
        panel.set(title=name, xlabel="expert", ylabel="gate weight", xticks=experts, ylim=(0, 1))
    return finish(figure, path)

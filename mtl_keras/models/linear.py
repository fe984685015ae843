"""Regularised linear models."""

from collections.abc import Sequence

import keras

from mtl_keras import checks
from mtl_keras.models.blocks import assemble, check
from mtl_keras.tasks import Task
from mtl_keras.ties import Tie
from mtl_keras.training.model import MultiTaskModel
from mtl_keras.types import Tensor


def linear(
    x: Tensor,
    tasks: Sequence[Task],
    *,
    penalty: str = "mean",
    strength: float = 0.01,
    ridge: float = 0.0,
) -> MultiTaskModel:
    """A linear model for each task, tied by a penalty. Suits many tasks with few rows each.

    See `mtl.Tie` for the formulas. Each task's loss is a mean over its own rows.

    Args:
        penalty: "mean" pulls the tasks' weights towards their mean (Evgeniou and Pontil 2004).
            "l21" drops a feature for all tasks at once (Obozinski et al. 2006). "trace_norm"
            keeps them in a small subspace (Argyriou et al. 2007).
        strength: The penalty's weight.
        ridge: The weight of an added sum |w_t|^2.
    """
    check(x, tasks)
    checks.one_of("penalty", penalty, ["mean", "l21", "trace_norm"])
    regularizer = keras.regularizers.L2(ridge) if checks.number("ridge", ridge, 0) else None
    tied = [t.head_layer(kernel_initializer="zeros", kernel_regularizer=regularizer) for t in tasks]
    outputs = {task.name: head(x) for task, head in zip(tasks, tied, strict=True)}
    return assemble(
        x, outputs, tasks, "linear", ties=[Tie(tied, penalty, strength)], representation=x
    )

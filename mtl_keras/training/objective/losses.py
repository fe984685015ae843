"""Turns a loss, however it is spelled, into one that gives a value for each label."""

import dataclasses
from typing import Any

from keras import losses, ops

from mtl_keras.tasks import Task
from mtl_keras.types import Tensor

_BINARY = (losses.BinaryCrossentropy, losses.BinaryFocalCrossentropy)
_ONE_HOT = (losses.CategoricalCrossentropy, losses.CategoricalFocalCrossentropy)
_CATEGORICAL = (*_ONE_HOT, losses.SparseCategoricalCrossentropy)
_RAW_TARGETS = (
    losses.Poisson,
    losses.MeanSquaredLogarithmicError,
    losses.MeanAbsolutePercentageError,
)
# These depend only on the difference, so they mean the same in standard units.
_DISTANCES = (losses.MeanSquaredError, losses.MeanAbsoluteError, losses.Huber, losses.LogCosh)
# These average over the last axis, so a label can be missing from part of a row.
_ELEMENTWISE = (*_BINARY, *_RAW_TARGETS, *_DISTANCES)
_CLASSES = {
    cls.__name__.lower(): cls
    for cls in (*_ELEMENTWISE, *_CATEGORICAL, losses.CategoricalHinge, losses.KLDivergence)
}


class TaskLoss:
    """One task's loss.

    Args:
        rank: That of the task's output.

    Attributes:
        source: The Keras loss, or the user's function.
        is_known: Whether it is one of Keras's own that treats each vector on the last axis alone.
        elementwise: Whether there is even a value for each unit of that vector.
        activation: "sigmoid" or "softmax" if the loss is a cross-entropy.
        reads_logits: Whether `__call__` expects logits instead of predictions.
        standardizes: Whether it is computed in standard units, if the task has any.
    """

    def __init__(self, task: Task, identifier: Any, rank: int) -> None:
        self.source = loss = _resolve(task, identifier)
        self.reduction = getattr(loss, "reduction", "sum_over_batch_size")
        is_stock = getattr(loss, "__module__", "").startswith("keras.")
        self.is_known = type(loss) in (*_ELEMENTWISE, *_CATEGORICAL) and loss.get_config().get(
            "axis", -1
        ) in (-1, rank - 1)
        self.elementwise = self.is_known and type(loss) in _ELEMENTWISE
        self.activation = None
        if self.is_known and type(loss) in _BINARY:
            self.activation = "sigmoid"
        elif self.is_known and type(loss) in _CATEGORICAL:
            self.activation = "softmax"
        self.reads_logits = bool(self.activation and loss.get_config()["from_logits"])
        self.wants_one_hot = self.elementwise or isinstance(
            loss, (*_ONE_HOT, losses.CategoricalHinge, losses.KLDivergence)
        )
        self.standardizes = type(loss) in _DISTANCES or not is_stock
        self._check_suits(task, is_stock)

    def describe(self, task: Task, units: int) -> Task:
        """Fills in what the loss says about a task that was declared by name only."""
        if (ignored := getattr(self.source, "ignore_class", None)) is not None:
            task = dataclasses.replace(task, ignore_label=ignored)
        if task.kind != "custom" or not self.is_known:
            return task
        kinds = {"softmax": "multiclass", "sigmoid": "binary" if units == 1 else "multilabel"}
        return dataclasses.replace(
            task, kind=kinds.get(self.activation or "", "regression"), units=units
        )

    def use_logits(self) -> None:
        config = {**self.source.get_config(), "from_logits": True}
        self.source, self.reads_logits = type(self.source).from_config(config), True

    def __call__(self, labels: Tensor, outputs: Tensor) -> Tensor:
        loss = self.source
        if self.is_known and type(loss) is losses.SparseCategoricalCrossentropy:
            if len(labels.shape) == len(outputs.shape):
                return ops.categorical_crossentropy(labels, outputs, self.reads_logits)
            return ops.sparse_categorical_crossentropy(labels, outputs, self.reads_logits)
        function = loss.call if isinstance(loss, losses.Loss) else loss
        if self.elementwise:
            return function(labels[..., None], outputs[..., None])
        return function(labels, outputs)

    def _check_suits(self, task: Task, is_stock: bool) -> None:
        name = getattr(self.source, "__name__", type(self.source).__name__)
        if task.standardize and isinstance(self.source, _RAW_TARGETS):
            raise ValueError(
                f"The loss {name} needs raw targets, but task {task.name!r} is standardised. "
                f"Declare it as Task.regression({task.name!r}, standardize=False)."
            )
        if task.standardize_is_default and not is_stock:
            raise ValueError(
                f"Task {task.name!r} has a loss of your own, {name}, so it must say which units "
                f"that loss gets. Declare it as Task.regression({task.name!r}, standardize=False) "
                "for the labels' own, or with standardize=True for (label - mean) / std."
            )
        if self.activation and task.kind != "custom" and self.activation != task.activation:
            raise ValueError(
                f"The loss {name} does not suit the {task.kind} task {task.name!r}. "
                f"Leave it out to get {task.loss!r}, or declare the task as another kind."
            )


def _resolve(task: Task, identifier: Any) -> Any:
    """The loss as an object of Keras's where there is one, or else as the user gave it."""
    try:
        loss = losses.get(identifier)
    except ValueError as error:
        raise ValueError(
            f"`loss` for task {task.name!r} must be a Keras loss, its name, or a function. "
            f"Received: {identifier!r}."
        ) from error
    if getattr(loss, "__module__", "").startswith("keras.") and hasattr(loss, "__name__"):
        loss = _CLASSES.get(loss.__name__.replace("_", "").lower(), loss)
    return loss() if isinstance(loss, type) else loss

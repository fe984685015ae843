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
# These average over the last axis, so a label can be missing from part of a row.
_ELEMENTWISE = (
    *_BINARY,
    *_RAW_TARGETS,
    losses.MeanSquaredError,
    losses.MeanAbsoluteError,
    losses.Huber,
    losses.LogCosh,
)
_CLASSES = {
    cls.__name__.lower(): cls
    for cls in (*_ELEMENTWISE, *_CATEGORICAL, losses.CategoricalHinge, losses.KLDivergence)
}


class TaskLoss:
    """One task's loss.

    Attributes:
        source: The Keras loss, or the user's function.
        activation: "sigmoid" or "softmax" if the loss is a cross-entropy.
        reads_logits: Whether `__call__` expects logits instead of predictions.
        elementwise: Whether there is a value for each unit, rather than for each vector.
    """

    def __init__(self, task: Task, identifier: Any) -> None:
        try:
            loss = losses.get(identifier)
        except ValueError as error:
            raise ValueError(
                f"`loss` for task {task.name!r} must be a Keras loss, its name, or a function. "
                f"Received: {identifier!r}."
            ) from error
        loss = loss() if isinstance(loss, type) else loss
        if getattr(loss, "__module__", "").startswith("keras.") and hasattr(loss, "__name__"):
            loss = _CLASSES.get(loss.__name__.replace("_", ""), lambda: loss)()
        self.source = loss
        self.reduction = getattr(loss, "reduction", None)
        self.elementwise = type(loss) in _ELEMENTWISE
        self.activation = (
            "sigmoid"
            if type(loss) in _BINARY
            else "softmax"
            if type(loss) in _CATEGORICAL
            else None
        )
        self.reads_logits = bool(self.activation and loss.get_config()["from_logits"])
        self.wants_one_hot = self.elementwise or isinstance(
            loss, (*_ONE_HOT, losses.CategoricalHinge, losses.KLDivergence)
        )
        self._check_suits(task)

    def describe(self, task: Task, units: int) -> Task:
        """Fills in what the loss says about a task that was declared by name only."""
        if (ignored := getattr(self.source, "ignore_class", None)) is not None:
            task = dataclasses.replace(task, ignore_label=ignored)
        if task.kind != "custom" or not (self.activation or self.elementwise):
            return task
        kinds = {"softmax": "multiclass", "sigmoid": "binary" if units == 1 else "multilabel"}
        return dataclasses.replace(
            task, kind=kinds.get(self.activation or "", "regression"), units=units
        )

    @property
    def settings(self) -> object:
        """Equal for losses that compute the same, row by row. None if that is not known."""
        if type(self.source) not in (*_ELEMENTWISE, *_CATEGORICAL):
            return None
        config = self.source.get_config() | {"name": None}
        return (type(self.source), repr(config)) if config.get("axis", -1) == -1 else None

    def use_logits(self) -> None:
        config = {**self.source.get_config(), "from_logits": True}
        self.source, self.reads_logits = type(self.source).from_config(config), True

    def __call__(self, labels: Tensor, outputs: Tensor) -> Tensor:
        loss = self.source
        if type(loss) is losses.SparseCategoricalCrossentropy:
            if len(labels.shape) == len(outputs.shape):
                return ops.categorical_crossentropy(labels, outputs, self.reads_logits)
            return ops.sparse_categorical_crossentropy(labels, outputs, self.reads_logits)
        function = loss.call if isinstance(loss, losses.Loss) else loss
        if self.elementwise:
            return function(labels[..., None], outputs[..., None])
        return function(labels, outputs)

    def _check_suits(self, task: Task) -> None:
        name = type(self.source).__name__
        if task.standardize and isinstance(self.source, _RAW_TARGETS):
            raise ValueError(
                f"The loss {name} needs raw targets, but task {task.name!r} is standardised. "
                f"Declare it as Task.regression({task.name!r}, standardize=False)."
            )
        if self.activation and task.kind != "custom" and self.activation != task.activation:
            raise ValueError(
                f"The loss {name} does not suit the {task.kind} task {task.name!r}. "
                f"Leave it out to get {task.loss!r}, or declare the task as another kind."
            )

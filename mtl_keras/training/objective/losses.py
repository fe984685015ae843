"""Turns a loss, however it is spelled, into one that gives a value for each label."""

import dataclasses
from typing import Any

from keras import losses, ops

from mtl_keras.tasks import Task, Undeclared
from mtl_keras.tasks.regression import NEED_POSITIVE
from mtl_keras.types import Tensor

_BINARY = (losses.BinaryCrossentropy, losses.BinaryFocalCrossentropy)
_ONE_HOT = (losses.CategoricalCrossentropy, losses.CategoricalFocalCrossentropy)
_CATEGORICAL = (*_ONE_HOT, losses.SparseCategoricalCrossentropy)
_RAW_TARGETS = (*NEED_POSITIVE, losses.MeanAbsolutePercentageError)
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
        source: The Keras loss, the kind's own, or the user's function.
        is_own: Whether it is the kind's own, which reads the parameters of the task's head.
        is_users: Whether it is neither that nor one of Keras's.
        is_known: Whether it is known to treat each vector on the last axis alone.
        elementwise: Whether there is even a value for each unit of that vector.
        activation: "sigmoid" or "softmax" if the loss is a cross-entropy.
        reads_logits: Whether `__call__` expects logits instead of predictions.
        standardizes: Whether it is computed in standard units, if the task has any.
        needs_positive: Whether it is NaN, or has no gradient, on a negative prediction.
    """

    def __init__(self, task: Task, identifier: Any, rank: int) -> None:
        self.is_own = callable(task.loss) and identifier == task.loss
        self.source = loss = identifier if self.is_own else _resolve(task, identifier)
        self.name = getattr(loss, "__name__", type(loss).__name__)
        self.reduction = getattr(loss, "reduction", "sum_over_batch_size")
        self.is_users = not (self.is_own or getattr(loss, "__module__", "").startswith("keras."))
        is_listed = type(loss) in (*_ELEMENTWISE, *_CATEGORICAL)
        is_listed = is_listed and loss.get_config().get("axis", -1) in (-1, rank - 1)
        self.is_known = is_listed or self.is_own
        self.elementwise = is_listed and type(loss) in _ELEMENTWISE
        self.activation = None
        if is_listed and type(loss) in _BINARY:
            self.activation = "sigmoid"
        elif is_listed and type(loss) in _CATEGORICAL:
            self.activation = "softmax"
        self.reads_logits = bool(self.activation and loss.get_config()["from_logits"])
        self.wants_one_hot = (
            self.is_own
            or self.elementwise
            or isinstance(loss, (*_ONE_HOT, losses.CategoricalHinge, losses.KLDivergence))
        )
        is_distance = type(loss) in _DISTANCES
        self.standardizes = self.is_own or is_distance or (self.is_users and not task.is_linked)
        self.needs_positive = isinstance(loss, NEED_POSITIVE)
        self._check_suits(task)

    def describe(self, task: Task, units: int) -> Task:
        """Fills in what the loss says about a task that was declared by name only."""
        if (ignored := getattr(self.source, "ignore_class", None)) is not None:
            task = dataclasses.replace(task, ignore_label=ignored)
        if isinstance(task, Undeclared) and self.is_known:
            return task.behind(self.activation, units)
        return task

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

    def _check_suits(self, task: Task) -> None:
        task.check_loss(self.source, self.name)
        if self.is_own or self.is_users or isinstance(task, Undeclared):
            return
        # Keras's losses compare labels and predictions of one shape.
        if self.activation not in (None, task.activation) or task.label_units not in (
            0,
            task.units,
        ):
            default = repr(task.loss) if isinstance(task.loss, str) else "the kind's own"
            raise ValueError(
                f"The loss {self.name} does not suit the {task.kind} task {task.name!r}. "
                f"Leave it out to get {default}, or declare the task as another kind."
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

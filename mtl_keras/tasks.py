"""What a model is asked to predict."""

import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from mtl_keras import checks
from mtl_keras.layers.head import Head
from mtl_keras.naming import layer_name
from mtl_keras.saving import register
from mtl_keras.types import Tensor

Label = str | int | float | bool

_ACTIVATIONS = {"binary": "sigmoid", "multilabel": "sigmoid", "multiclass": "softmax"}
_LOSSES = {"sigmoid": "binary_crossentropy", "softmax": "sparse_categorical_crossentropy"}
_METRICS = {
    "binary": ("auc",),
    "multilabel": ("auc",),
    "multiclass": ("accuracy",),
    "regression": ("rmse",),
    "custom": (),
}


@register
@dataclasses.dataclass(frozen=True, repr=False)
class Task:
    """One thing to predict: its name, head, default loss and metrics, and how to read labels.

    Make one with `Task.binary`, `.multiclass`, `.multilabel` or `.regression`. A label of NaN,
    None, NA or blank text means "no label". All four also take:

    Args:
        given: Name of a binary task. Only rows where its label is 1 count for this task.
        ignore_label: Another value that means "no label", such as -1.

    Example:
        >>> tasks = [mtl.Task.binary("click"), mtl.Task.regression("spend", given="click")]
        >>> [task.main_metric for task in tasks]
        ['auc', 'rmse']
    """

    name: str
    kind: str
    units: int = 1
    given: str | None = None
    ignore_label: Label | None = None
    classes: tuple[Label, ...] | None = None
    positive: Label | None = None
    entire_space: bool = False
    standardize: bool = False
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    standardize_is_default: bool = dataclasses.field(default=False, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise ValueError(
                f"A task's `name` must be a non-empty string. Received: {self.name!r}."
            )
        checks.one_of("kind", self.kind, _METRICS)
        if self.entire_space and self.given is None:
            raise ValueError(f"Task {self.name!r} has `entire_space=True`, so it needs `given=`.")
        for field in ("ignore_label", "positive", "classes", "mean", "std"):
            object.__setattr__(self, field, _plain(getattr(self, field)))

    @classmethod
    def binary(
        cls,
        name: str,
        *,
        positive: Label | None = None,
        given: str | None = None,
        ignore_label: Label | None = None,
        entire_space: bool = False,
    ) -> Self:
        """Yes or no. Labels are 0 and 1, booleans, or probabilities.

        Args:
            positive: The label that means yes. Every other label then means no; but once
                training has seen only one other, a third is refused.
            entire_space: Train on P(given) P(this task) over all rows, not only on those where
                `given` is 1, as ESMM does. Predictions and metrics stay conditional.
        """
        return cls(
            name, "binary", 1, given, ignore_label, positive=positive, entire_space=entire_space
        )

    @classmethod
    def multiclass(
        cls,
        name: str,
        classes: int | Sequence[Label],
        *,
        given: str | None = None,
        ignore_label: Label | None = None,
    ) -> Self:
        """One class out of several. Labels are class ids, the values in `classes`, or one-hot.

        Args:
            classes: A count, or the class values in the order of the prediction's columns.
        """
        if isinstance(classes, numbers.Number | str):
            count = checks.whole_number("classes", classes, minimum=2, maximum=checks.MOST_CLASSES)
            return cls(name, "multiclass", count, given, ignore_label)
        values = tuple(classes)  # type: ignore[arg-type]
        if len(set(values)) != len(values) or len(values) < 2 or any(v != v for v in values):
            raise ValueError(
                f"`classes` of task {name!r} must list two or more values, each once and none "
                f"of them NaN. Received: {list(values)[:20]}."
            )
        return cls(name, "multiclass", len(values), given, ignore_label, classes=values)

    @classmethod
    def multilabel(
        cls,
        name: str,
        num_labels: int,
        *,
        given: str | None = None,
        ignore_label: Label | None = None,
    ) -> Self:
        """Several yes-or-no answers. Labels are 0 and 1, shaped (rows, num_labels)."""
        units = checks.whole_number("num_labels", num_labels, maximum=checks.MOST_CLASSES)
        return cls(name, "multilabel", units, given, ignore_label)

    @classmethod
    def regression(
        cls,
        name: str,
        units: int = 1,
        *,
        standardize: bool | None = None,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        given: str | None = None,
        ignore_label: Label | None = None,
    ) -> Self:
        """One or more numbers. Predictions and metrics are in the labels' own units.

        Args:
            standardize: Compute the loss on `(label - mean) / std`, so that a target's unit does
                not decide how much the task counts. That is the default, but a task with a loss
                of your own must say True or False.
            mean: With `std`, the statistics to use; by default those of the first `fit`.
        """
        units = checks.whole_number("units", units, maximum=checks.MOST_CLASSES)
        is_default = checks.one_of("standardize", standardize, [None, True, False]) is None
        standardize = is_default or bool(standardize)
        if (mean is None) != (std is None) or (mean is not None and not standardize):
            raise ValueError(
                f"Task {name!r} needs both `mean` and `std` with `standardize=True`, or neither. "
                f"Received: mean={mean!r}, std={std!r}, standardize={standardize!r}."
            )
        task = cls(name, "regression", units, given, ignore_label, standardize=standardize)
        if mean is None:
            return dataclasses.replace(task, standardize_is_default=is_default)
        return dataclasses.replace(
            task,
            mean=tuple(checks.number("mean", v) for v in _per_unit("mean", mean, units)),
            std=tuple(checks.positive("std", v) for v in _per_unit("std", std, units)),
        )

    @property
    def activation(self) -> str | None:
        """The function that closes a classification task's head."""
        return _ACTIVATIONS.get(self.kind)

    @property
    def is_classification(self) -> bool:
        return self.activation is not None

    @property
    def loss(self) -> str | None:
        """The default loss."""
        if self.activation:
            return _LOSSES[self.activation]
        return "mean_squared_error" if self.kind == "regression" else None

    @property
    def metrics(self) -> tuple[str, ...]:
        """The default metrics, main one first."""
        return _METRICS[self.kind]

    @property
    def main_metric(self) -> str:
        return (*self.metrics, "loss")[0]

    def head(self, features: Tensor, **options: Any) -> Tensor:
        """Makes this task's output from the last axis of `features`.

        Args:
            **options: Passed to the `Dense` layer, such as `kernel_regularizer`.
        """
        return self.head_layer(**options)(features)

    def head_layer(self, **options: Any) -> Head:
        """The layer that `head` calls."""
        options.setdefault("name", layer_name(self.name))
        return Head(self.units, activation=self.activation, rescale=self.standardize, **options)

    def get_config(self) -> dict[str, Any]:
        return {
            field.name: getattr(self, field.name)
            for field in dataclasses.fields(self)
            if getattr(self, field.name) is not field.default
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config)

    def __repr__(self) -> str:
        shown = {k: v for k, v in self.get_config().items() if k != "standardize_is_default"}
        return f"Task({', '.join(f'{key}={value!r}' for key, value in shown.items())})"


def check_tasks(tasks: Any) -> tuple[Task, ...]:
    """Returns `tasks` as a tuple once their names are distinct and each `given` makes sense."""
    is_list = isinstance(tasks, list | tuple) and len(tasks) > 0
    if not is_list or not all(isinstance(task, Task) for task in tasks):
        raise ValueError(
            "`tasks` must be a list of one or more tasks, such as [mtl.Task.binary('click')]. "
            f"Received: {tasks!r}."
        )
    by_name: dict[str, Task] = {}
    for task in tasks:
        if task.name in by_name:
            raise ValueError(f"`tasks` has two tasks named {task.name!r}. Rename one of them.")
        by_name[task.name] = task
    for task in tasks:
        conditions(task, by_name)
    return tuple(tasks)


def conditions(task: Task, by_name: dict[str, Task]) -> list[Task]:
    """The tasks that `task` is `given`, directly or through others, nearest first."""
    chain = [task]
    while (given := chain[-1].given) is not None:
        options = [t.name for t in by_name.values() if t.kind == "binary" and t not in chain]
        if given not in options:
            raise ValueError(
                f"Task {chain[-1].name!r} has given={given!r}, which must name another binary "
                f"task and must not lead back to itself. Use one of {options}."
            )
        chain.append(by_name[given])
    return chain[1:]


def _per_unit(argument: str, value: Any, units: int) -> list[Any]:
    values = np.ravel(value).tolist()
    if len(values) not in (1, units):
        raise ValueError(f"`{argument}` must be one number or {units}. Received: {value!r}.")
    return values * (units // len(values))


def _plain(value: Any) -> Any:
    """NumPy scalars and lists become values that can be hashed and saved."""
    if isinstance(value, list | tuple):
        return tuple(_plain(item) for item in value)
    return value.item() if isinstance(value, np.generic) else value

"""What every kind of task has, and what a new kind must say."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self, cast

import keras
import numpy as np

from mtl_keras import checks
from mtl_keras.layers.head import Head, LinkedHead, Unset
from mtl_keras.naming import layer_name
from mtl_keras.tasks import reading
from mtl_keras.tasks.scores import Score
from mtl_keras.types import Shape, Tensor

if TYPE_CHECKING:
    from mtl_keras import tasks

Label = str | int | float | bool


@dataclasses.dataclass(frozen=True, repr=False)
class Task:
    """One thing to predict: its name, head, loss and scores, and how to read its labels.

    Make one with `Task.binary`, `.multiclass`, `.multilabel`, `.ordinal`, `.regression`, `.count`,
    `.quantile`, `.zero_inflated` or `.direction`. Each of those is a subclass, and so is a kind of
    your own, which writes `loss` and `scores`, and changes the attributes below as it needs.

    Args:
        name: The key of its output, labels and logs.
        given: Name of a binary task. Only rows where its label is 1 count for this task.
        ignore_label: A value that means "no label", such as -1, besides NaN, None and blank text.
        main_metric: The score that `compare` ranks by. It is also logged and reported.

    Attributes:
        units: The width of a prediction.
        label_units: How many numbers make one label; or 0, if each unit has a label of its own.
        head_units: How many parameters the head computes from the features; 0 for `units`.
        num_constants: How many further parameters it learns, which are the same for every row.
        loss: A method `loss(labels, parameters)` that gives a value for each label, in
            `keras.ops` and on the last axis only. Or the name of a Keras loss on the predictions.
        scores: The `Score`s that `report` gives by default. The first is the main one.
        more_scores: Those that it gives on request.
        label_rule: The sentence that explains `is_valid` in an error.
        num_classes: How many classes a label chooses among, if any.
        has_class_ids: Whether a label picks one of the units.
        is_standardized: Whether the loss gets labels and parameters as `(value - mean) / std`.

    Example:
        >>> tasks = [mtl.Task.binary("click"), mtl.Task.regression("spend", given="click")]
        >>> [task.main_metric for task in tasks]
        ['auc', 'rmse']
    """

    name: str
    _: dataclasses.KW_ONLY
    given: str | None = None
    ignore_label: Label | None = None
    main_metric: str = ""

    # Without annotations, so that a kind can make any of them an argument.
    units, label_units, head_units, num_constants, num_classes = 1, 0, 0, 0, 0
    has_class_ids = is_standardized = entire_space = False
    label_rule = "Labels must be finite numbers."
    scores = more_scores = cast(Mapping[str, Score], {})
    class_names = cast(Sequence[Label], ())
    positive = cast(Label | None, None)
    statistics = cast(tuple[Any, Any] | None, None)

    kind: ClassVar[str]
    loss: ClassVar[Any] = None
    activation: ClassVar[str | None] = None

    binary: ClassVar[type["tasks.Binary"]]
    multiclass: ClassVar[type["tasks.Multiclass"]]
    multilabel: ClassVar[type["tasks.Multilabel"]]
    ordinal: ClassVar[type["tasks.Ordinal"]]
    regression: ClassVar[type["tasks.Regression"]]
    count: ClassVar[type["tasks.Count"]]
    quantile: ClassVar[type["tasks.Quantile"]]
    zero_inflated: ClassVar[type["tasks.ZeroInflated"]]
    direction: ClassVar[type["tasks.Direction"]]

    def __init_subclass__(cls) -> None:
        cls.kind = vars(cls).get("kind", cls.__name__)
        if "__init__" in vars(cls):
            raise TypeError(
                f"{cls.__name__} has an `__init__`, whose arguments would not be saved. Declare "
                "them as fields, under @dataclasses.dataclass(frozen=True)."
            )

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise ValueError(
                f"A task's `name` must be a non-empty string. Received: {self.name!r}."
            )
        self._set(**{f.name: _plain(getattr(self, f.name)) for f in dataclasses.fields(self)})
        try:
            self.settle()
            self._set(main_metric=self.main_metric or self.default_metric)
            if self.main_metric != self.default_metric:
                ranking = [name for name, score in self.all_scores.items() if score.direction]
                checks.one_of("main_metric", self.main_metric, ranking)
        except ValueError as error:
            raise ValueError(f"Task {self.name!r}: {error}") from None

    # What a kind may write.

    def link(self, parameters: Tensor) -> Tensor:
        """The predictions, from the head's parameters. It acts on the last axis only."""
        return keras.activations.get(self.activation)(parameters)

    def is_valid(self, labels: np.ndarray) -> np.ndarray:
        """For each label that is present, whether this kind admits it."""
        return np.ones(len(labels), bool)

    def starting_bias(self, labels: np.ndarray, weights: np.ndarray) -> Any:
        """The parameters that fit these labels best if they are the same for every row.

        Args:
            labels: A row for each labelled row or position; in standard units, if there are any.
            weights: One for each label. Where a unit's label is missing, both are 0.
        """
        return 0.0

    def read(self, values: np.ndarray, shape: Shape) -> np.ndarray:
        """The labels of an output of this shape, as float32 with NaN for "no label"."""
        if self.label_units:
            vectors = reading.shaped(self, values, (*shape[:-1], self.label_units))
            return reading.vectors(self, vectors)
        return reading.numbers(self, reading.shaped(self, values, shape), self.ignore_label)

    def count_classes(self, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """For a kind with classes, each one's total weight, with the classes on the first axis."""
        raise NotImplementedError

    def spreads(self, labels: np.ndarray) -> Any:
        """For a standardised kind, a factor on each unit's deviation, from standardised labels."""
        return 1.0

    def check_loss(self, loss: Any, name: str) -> None:
        """May refuse a loss that `compile` was given for this task."""

    def settle(self) -> None:
        """Checks the arguments, and sets the attributes that follow from them."""

    # What follows from that.

    @property
    def default_metric(self) -> str:
        return next(iter(self.scores), "loss")

    @property
    def all_scores(self) -> dict[str, Score]:
        return {**self.more_scores, **self.scores}

    @property
    def metrics(self) -> tuple[str, ...]:
        """What is logged by default, the main metric first."""
        return tuple(dict.fromkeys([self.main_metric, self.default_metric])) if self.scores else ()

    @property
    def is_classification(self) -> bool:
        return self.num_classes > 0

    @property
    def is_linked(self) -> bool:
        """Whether it has a head of its own. Otherwise any Keras layer can be its output."""
        return callable(self.loss) or type(self).link is not Task.link

    def has_vectors(self, labels: Shape, outputs: Shape) -> bool:
        """Whether, in labels of this shape, the whole last axis makes one label."""
        return len(labels) == len(outputs) if self.has_class_ids else self.label_units > 0

    def head(self, features: Tensor, **options: Any) -> Tensor:
        """Makes this task's output from the last axis of `features`.

        The first training starts its bias at the best constant for the labels, unless the bias has
        been set or loaded by then.

        Args:
            **options: Passed to the `Dense` layer, such as `kernel_regularizer`.
        """
        return self.head_layer(**options)(features)

    def head_layer(self, **options: Any) -> Head:
        """The layer that `head` calls."""
        options = {"name": layer_name(self.name), "bias_initializer": Unset(), **options}
        if self.is_linked:
            return LinkedHead(self, **options)
        return Head(self.units, activation=self.activation, rescale=self.is_standardized, **options)

    def refuse(self, problem: str, fix: str) -> NoReturn:
        """Raises a ValueError that names the task."""
        raise ValueError(f"Task {self.name!r} {problem}. {fix}")

    def get_config(self) -> dict[str, Any]:
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        return {k: getattr(self, k) for k in defaults if getattr(self, k) is not defaults[k]}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config)

    def __repr__(self) -> str:
        config = self.get_config()
        if self.main_metric == self.default_metric:
            del config["main_metric"]
        shown = [repr(config.pop("name")), *(f"{key}={value!r}" for key, value in config.items())]
        maker = f"Task.{self.kind}" if hasattr(Task, self.kind) else type(self).__name__
        return f"{maker}({', '.join(shown)})"

    def _set(self, **attributes: Any) -> None:
        vars(self).update(attributes)


def _plain(value: Any) -> Any:
    """NumPy's values and any collection become values that can be hashed and saved."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if hasattr(value, "__iter__") and not isinstance(value, str | bytes):
        return tuple(map(_plain, value))
    return value

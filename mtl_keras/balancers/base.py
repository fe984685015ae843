"""The state and life cycle that all balancers share, and the loss balancers' base."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from mtl_keras import checks
from mtl_keras.balancers.batch import Batch
from mtl_keras.saving import constructor_arguments
from mtl_keras.tasks import Task
from mtl_keras.types import Tensor

LOSS_FLOOR = 1e-8


class Balancer:
    """Holds a method's mathematics and state. Subclass `LossBalancer` or `GramBalancer`.

    Store each constructor argument in an attribute of the same name, and saving needs no code.

    Attributes:
        needs_positive_losses: If true, a negative loss stops training with a message.
        lowest_losses: Moves that bound from 0; one number, or one for each task.
        tasks: The tasks being balanced, set before `build`.
        variables: The method's state, which is saved with the model.
    """

    needs_positive_losses = False
    lowest_losses: Any = 0.0
    tasks: tuple[Task, ...] = ()
    variables: Sequence[keras.Variable] = ()

    def bind(self, tasks: Sequence[Task], sizes: Sequence[int] = ()) -> None:
        """Starts afresh on these tasks; `sizes` are those of the shared variables."""
        self.tasks, self.sizes = tuple(tasks), tuple(sizes)
        self.variables = ()
        self._per_task: list[keras.Variable] = []
        self.build()

    def build(self) -> None:
        """Creates the state with `add_variable` and `add_seed`."""

    @property
    def num_tasks(self) -> int:
        return len(self.tasks)

    @property
    def task_names(self) -> list[str]:
        return [task.name for task in self.tasks]

    def per_task(
        self, argument: str, value: Any, default: float, minimum: float = -math.inf
    ) -> np.ndarray:
        """Reads an option that is one number or a dict by task, in the tasks' order."""
        given = checks.by_task(argument, value, self.task_names)
        values = [given.get(name, default) for name in self.task_names]
        return np.array([checks.number(argument, v, minimum) for v in values], "float32")

    def add_variable(
        self,
        name: str,
        initial: Any = 0.0,
        shape: tuple[int, ...] = (),
        *,
        per_task: bool = True,
        dtype: str = "float32",
    ) -> keras.Variable:
        """Makes a piece of state.

        A `per_task` variable is shaped (tasks, *shape). A task's entry keeps its value through
        any batch in which that task is not active, whatever is assigned to it. For whole numbers
        use the `dtype` "int": on a GPU, TensorFlow keeps "int32" variables out of XLA's reach.
        """
        value = np.full((self.num_tasks, *shape) if per_task else shape, initial, dtype)
        variable = keras.Variable(value, dtype=dtype, trainable=False, autocast=False, name=name)
        self.variables = (*self.variables, variable)
        if per_task:
            self._per_task.append(variable)
        return variable

    def add_seed(self, seed: int | None) -> keras.random.SeedGenerator:
        """Makes a source of random numbers for `keras.random` that resumes after saving."""
        generator = keras.random.SeedGenerator(seed)
        self.variables = (*self.variables, generator.state)
        return generator

    @contextlib.contextmanager
    def changing_only(self, active: Tensor) -> Iterator[None]:
        """Undoes what the block did to the state of the tasks that are not active."""
        before = [ops.copy(variable.value) for variable in self._per_task]
        yield
        for variable, old in zip(self._per_task, before, strict=True):
            keep = ops.reshape(active, (-1,) + (1,) * (len(variable.shape) - 1))
            variable.assign(ops.where(keep, variable.value, old))

    def end_epoch(self, losses: Tensor, active: Tensor) -> None:
        """Called by `fit` with each task's mean loss, and whether it trained in the epoch."""

    def get_config(self) -> dict[str, Any]:
        arguments = constructor_arguments(self)
        return {name: keras.saving.serialize_keras_object(v) for name, v in arguments.items()}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**{k: keras.saving.deserialize_keras_object(v) for k, v in config.items()})

    def __repr__(self) -> str:
        arguments = ", ".join(f"{k}={v!r}" for k, v in constructor_arguments(self).items())
        return f"{type(self).__name__}({arguments})"


class LossBalancer(Balancer):
    """Chooses the w of sum(w_i L_i), so its weights reach the trunk and the heads.

    Attributes:
        needs_gradient_norms: If true, `batch.norms` is filled in.
        needs_losses_after_step: If true, the batch is run again for `after_step`.

    Example:
        >>> class InverseLoss(mtl.balancers.LossBalancer):
        ...     def weights(self, batch):
        ...         return 1 / keras.ops.maximum(batch.losses, 1e-8)
    """

    needs_gradient_norms = False
    needs_losses_after_step = False

    def weights(self, batch: Batch) -> Tensor:
        """Returns this step's weight for each task, and updates the state."""
        raise NotImplementedError

    def example_losses(self, task: Task, losses: Tensor) -> Tensor:
        """May reshape a task's loss on each example before it is averaged for training."""
        return losses

    def after_step(self, batch: Batch, losses: Tensor) -> None:
        """Receives the same batch's losses under the updated model."""

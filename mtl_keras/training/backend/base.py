"""What each backend provides. The defaults suit one whose variables are changed in place."""

import abc
import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import keras
from keras import ops

from mtl_keras.sparse import is_sparse
from mtl_keras.types import Logs, Tensor

Cotangents = Sequence[Tensor | None]
ByTask = Cotangents | Tensor | None
"""One output's cotangent for each task: a list, or a stack with a first axis of tasks."""
State = Callable[[], Sequence[Sequence[keras.Variable]]]
"""Returns a step's variables, grouped as in the `state` of Keras's steps on JAX."""


class Pullback(Protocol):
    """Backward passes from one recorded forward pass. None stands for zeros."""

    def __call__(self, cotangents: Cotangents, wanted: Sequence[int]) -> list[Tensor | None]:
        """The gradients of the sources numbered in `wanted`."""

    def each(self, cotangents: Sequence[ByTask], tasks: int, wanted: Sequence[int]) -> list[Tensor]:
        """The same for several tasks: for each wanted source, a (tasks, size) matrix."""


def of_task(cotangents: Sequence[ByTask], task: int) -> Cotangents:
    return [None if by_task is None else by_task[task] for by_task in cotangents]


def stack_cotangents(by_task: ByTask) -> Tensor | None:
    """One output's cotangents along a first axis of tasks, or None if no task has one."""
    if not isinstance(by_task, list):
        return by_task
    like = next((cotangent for cotangent in by_task if cotangent is not None), None)
    if like is None:
        return None
    return ops.stack([ops.zeros_like(like) if c is None else c for c in by_task])


def any_entry(stacks: Cotangents, dtype: Any) -> Tensor:
    """A value to fill a buffer with. XLA would make every buffer of zeros at the step's start."""
    stack = next((stack for stack in stacks if stack is not None), None)
    return ops.cast(0 if stack is None else ops.sum(ops.ravel(stack)[:1]), dtype)


class Backend(abc.ABC):
    # Differentiating.

    @abc.abstractmethod
    def differentiate[Extras](
        self,
        function: Callable[[list[Tensor]], tuple[list[Tensor], Extras]],
        sources: Sequence[keras.Variable | Tensor],
    ) -> tuple[list[Tensor], Extras, Pullback]:
        """Runs `function` once on the sources' values. Only its first result has gradients."""

    def reassign(self, weight: keras.Variable, value: Tensor) -> tuple[Tensor, list[Tensor]]:
        """For a layer that assigns to a trainable weight, as `SpectralNormalization` does.

        Returns what the weight should now read as, and any change to the penalties. As in Keras,
        the weight keeps the new value and gets the gradient there.
        """
        old = ops.cast(weight.value, value.dtype)
        return ops.stop_gradient(value) + (old - ops.stop_gradient(old)), []

    def after(self, results: Any) -> contextlib.AbstractContextManager[Any]:
        """A context for work that should not take its memory until these tensors are computed."""
        return contextlib.nullcontext()

    def dense(self, gradient: Tensor) -> Tensor:
        return gradient

    def sums(self, gradients: Sequence[Tensor]) -> Tensor:
        """A float32 vector, with the sum of each gradient's entries."""
        stored = (g.values if is_sparse(g) else g for g in gradients)
        return ops.stack([ops.cast(ops.sum(values), "float32") for values in stored])

    # Carrying state.

    @abc.abstractmethod
    def apply(
        self,
        optimizer: keras.Optimizer,
        gradients: Sequence[Tensor | None],
        weights: Sequence[keras.Variable],
        when: Tensor,
    ) -> None:
        """Takes an optimizer step if `when` is true. None is for a weight that no loss reaches."""

    @abc.abstractmethod
    def read_only(
        self, function: Callable[..., Any], variables: Sequence[keras.Variable]
    ) -> Callable[..., Any]:
        """Compiles a function that reads these variables and changes none."""

    def run_step(self, step: Callable[[Any], Logs], state: State, *args: Any, **kwargs: Any) -> Any:
        """Runs `step` with the arguments and result that `train_step` has on this backend."""
        return step(*args, **kwargs)

    def keeping_state(self, function: Callable[..., Any], state: State) -> Callable[..., Any]:
        """Makes a train or test function leave the variables whole if it raises."""
        return function

    def sync(self, model: keras.Model) -> None:  # noqa: B027
        """Brings the variables up to date in the middle of `fit`."""

    def variable_scope(self, model: keras.Model) -> contextlib.AbstractContextManager[Any]:
        """A context for making variables that the model's steps will use."""
        return contextlib.nullcontext()

    def make_global_seed(self) -> None:
        """Keras makes its global seed on first use, which it cannot do inside a transaction."""
        with keras.StatelessScope():  # So that the seed does not move on.
            keras.random.uniform(())

    def repeatable(
        self, seed: keras.Variable, step: keras.Variable
    ) -> contextlib.AbstractContextManager[Any]:
        """A context in which draws from outside Keras's seeds depend on these two only."""
        return contextlib.nullcontext()

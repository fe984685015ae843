"""The bases of the methods that replace the shared weights' gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from mtl_keras import checks, draws
from mtl_keras.balancers import float64
from mtl_keras.balancers.base import Balancer
from mtl_keras.balancers.batch import Batch
from mtl_keras.balancers.gram import Gram
from mtl_keras.balancers.jacobian import Block, Products
from mtl_keras.tasks import Task, Undeclared
from mtl_keras.transaction import Transaction
from mtl_keras.types import Tensor


class GradientBalancer(Balancer):
    """Turns the tasks' gradients on the shared weights into one direction.

    Each task's own layers keep their own gradient.

    Attributes:
        needs_losses: If true, `combine` requires `losses`.
        needs_whole_tables: If false, an embedding table's block holds only the batch's rows.
    """

    needs_losses = False
    needs_whole_tables = False

    def direction(self, jacobian: Sequence[Tensor], batch: Batch) -> list[Tensor]:
        """Maps blocks of gradients, each (tasks, n), to blocks of the direction, each (n,).

        Rows of tasks that are not active are 0. Apply `batch.loss_weights` to each task's term.
        """
        raise NotImplementedError

    def own_weights(self, batch: Batch) -> Tensor:
        """The factor on the gradient of each task's own layers."""
        return ops.ones_like(batch.losses)

    def combine(self, jacobian: Any, losses: Any = None) -> Tensor:
        """The direction for a (tasks, parameters) array, in its dtype, for custom loops.

        A method with state starts it on the first call and carries it through later ones.
        """
        if not hasattr(jacobian, "dtype"):
            jacobian = ops.convert_to_tensor(jacobian, keras.config.floatx())
        dtype = keras.backend.standardize_dtype(jacobian.dtype)
        if len(jacobian.shape) != 2 or 0 in tuple(jacobian.shape) or "float" not in dtype:
            raise ValueError(
                "`jacobian` must be floats shaped (tasks, parameters). "
                f"Received: {dtype} shaped {tuple(jacobian.shape)}."
            )
        batch = self._batch_for(jacobian.shape[0], jacobian.shape[1], losses)
        with self.changing_only(batch.active):
            return self._combine(jacobian, dtype, batch)

    def _combine(self, jacobian: Any, dtype: str, batch: Batch) -> Tensor:
        direction = self.direction([ops.convert_to_tensor(jacobian, "float32")], batch)[0]
        with float64.enabled():
            return float64.cast(direction, dtype)

    def _batch_for(self, rows: int, columns: int, losses: Any) -> Batch:
        if losses is None and self.needs_losses:
            raise ValueError(f"{self!r} divides by the losses. Pass `losses`, one for each task.")
        losses = ops.ones(rows) if losses is None else ops.convert_to_tensor(losses, "float32")
        if tuple(losses.shape) != (rows,):
            raise ValueError(f"`losses` must be shaped ({rows},). Received: {tuple(losses.shape)}.")
        if not self.tasks:
            self.bind([Undeclared(str(row)) for row in range(rows)], [columns])
        if self.num_tasks != rows or (self.needs_whole_tables and self.sizes != (columns,)):
            raise ValueError(
                f"`jacobian` is shaped {(rows, columns)}, but this balancer was started on "
                f"{(self.num_tasks, sum(self.sizes))}. Make a new balancer for the new shape."
            )
        return Batch(losses, ops.ones(rows, "bool"), ops.ones(rows))


class EntrywiseBalancer(GradientBalancer):
    """A method that treats each column alone, with a random number. It needs few at a time."""

    generator: keras.random.SeedGenerator

    def entries(self, columns: Tensor, uniform: Tensor, batch: Batch) -> Tensor:
        """Maps gradients shaped (tasks, n), and n numbers from 0 to 1, to n of the direction."""
        raise NotImplementedError

    def direction(self, jacobian: Sequence[Tensor], batch: Batch) -> list[Tensor]:
        return [
            self.entries(block, draws.uniform(ops.shape(block)[1:], self.generator), batch)
            for block in jacobian
        ]


class GramBalancer(GradientBalancer):
    """A method whose direction is J'w, with w a function of the Gram matrix alone.

    Args:
        gradients: "parameters" differentiates the shared weights once for each task.
            "representation" takes the gradients at the shared features instead: an
            approximation that costs one pass through the trunk for any number of tasks.
        update_every: Solve for the weights every this many steps, and whenever the set of
            labelled tasks changes. In between, a step makes one pass through the trunk.

    Example:
        >>> class UnitNorms(mtl.balancers.GramBalancer):
        ...     def weights(self, gram):
        ...         return gram.inverse_norms
        >>> keras.ops.convert_to_numpy(UnitNorms().combine([[2.0, 0.0], [0.0, 5.0]])).tolist()
        [1.0, 1.0]
    """

    def __init__(self, *, gradients: str = "parameters", update_every: int = 1) -> None:
        self.gradients = checks.one_of("gradients", gradients, ["parameters", "representation"])
        self.update_every = checks.whole_number("update_every", update_every)

    def weights(self, gram: Gram) -> Tensor:
        """Returns each task's weight, and updates the state. Compute with `float64.xp`."""
        raise NotImplementedError

    def bind(self, tasks: Sequence[Task], sizes: Sequence[int] = ()) -> None:
        super().bind(tasks, sizes)
        if self.update_every > 1:
            self._age = self.add_variable("age", self.update_every, per_task=False, dtype="int")
            shape = (self.num_tasks,)
            self._solved = self.add_variable("solved", 0, shape, per_task=False)
            self._solved_for = self.add_variable("solved_for", 0, shape, per_task=False)

    def solve(
        self,
        products: Callable[[], Products],
        batch: Batch,
        factors: Tensor | None = None,
    ) -> Tensor:
        """This step's weights in float64.

        Args:
            products: Gives J J'. It runs only when the weights are due.
            factors: Multiply the gradients, one for each task, before the method sees them.
        """
        epsilons = []

        def measure() -> Tensor:
            matrix, epsilon = products()
            epsilons.append(epsilon)
            return matrix

        def skip() -> Tensor:
            with float64.enabled():
                return float64.identity(self.num_tasks)

        def weights(matrix: Tensor) -> Tensor:
            with float64.enabled():
                gram = Gram.of(matrix, batch.active, batch.losses, max(epsilons, default=0.0))
                gram = gram if factors is None else gram.scaled(float64.cast(factors))
                solved = float64.xp.where(gram.active, float64.cast(self.weights(gram)), 0.0)
                # 0 * inf: a method must not hide a gradient that overflowed.
                return solved + 0 * float64.xp.sum(gram.matrix)

        if self.update_every == 1:
            return weights(measure())
        active = ops.cast(batch.active, "float32")
        due = (self._age >= self.update_every) | ops.any(ops.not_equal(active, self._solved_for))
        matrix = ops.cond(due, measure, skip)
        with Transaction() as solving:
            solved = weights(matrix)
            with float64.enabled():
                solved = float64.cast(solved, "float32")
            self._solved.assign(solved)
            self._solved_for.assign(active)
            self._age.assign(0)
        solving.commit(when=due)
        self._age.assign_add(1)
        return ops.convert_to_tensor(self._solved)

    def _combine(self, jacobian: Any, dtype: str, batch: Batch) -> Tensor:
        with float64.enabled():
            precise = float64.cast(jacobian)
            block = Block(precise if dtype == "float64" else float64.cast(jacobian, "float32"))
            weights = float64.cast(self.solve(block.products, batch))
            return float64.cast(float64.xp.sum(weights[:, None] * precise, axis=0), dtype)

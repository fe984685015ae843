"""Decides which optimizer moves which weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras

from mtl_keras import checks
from mtl_keras.schedules import Schedule
from mtl_keras.training.graph.sharing import Sharing, distinct
from mtl_keras.training.step.engine import Engine
from mtl_keras.training.step.gradients import Gradients
from mtl_keras.types import Tensor


class Updates:
    """Jointly, a task's optimizer moves its own weights and the main one moves the rest.

    Under a schedule, the optimizer of the task whose turn it is moves that task's weights and the
    shared ones, and the other tasks' weights stand still.
    """

    def __init__(
        self,
        names: Sequence[str],
        weights: Sequence[keras.Variable],
        sharing: Sharing,
        task_optimizers: Mapping[str, Any] | None,
        schedule: Schedule | None,
    ) -> None:
        if not isinstance(schedule, Schedule | None):
            raise ValueError(
                "`schedule` must be None for joint training, or an object such as "
                f"mtl.schedules.Alternating(). Received: {schedule!r}."
            )
        if not isinstance(task_optimizers, Mapping | None):
            raise ValueError(
                f"`task_optimizers` must be a dict by task name. Received: {task_optimizers!r}."
            )
        if schedule:
            schedule.turns(names)
        given = checks.by_task("task_optimizers", task_optimizers, names)
        self.schedule, self.weights, self._names = schedule, list(weights), names
        self.task_optimizers = {name: keras.optimizers.get(item) for name, item in given.items()}
        self._optimizer_of = {names.index(name): o for name, o in self.task_optimizers.items()}
        self._owners = [(weight, sharing.owner(weight)) for weight in weights]

    def build(self, main: keras.Optimizer, is_scaled: bool) -> None:
        if is_scaled and (self.schedule or self.task_optimizers):
            raise ValueError(
                "Loss scaling works with one optimizer on all weights, so not with `schedule` or "
                "`task_optimizers`. Use the 'mixed_bfloat16' policy, or auto_scale_loss=False."
            )
        groups = self._groups(main)
        for optimizer in self.task_optimizers.values():
            mine = [w for o, weights, _ in groups if o is optimizer for w in weights]
            if optimizer is not main and not optimizer.built and mine:
                optimizer.build(distinct(mine))

    def variables(self, main: keras.Optimizer) -> list[keras.Variable]:
        """The state of the tasks' optimizers; Keras itself tracks the main one's."""
        others = (o for o in self.task_optimizers.values() if o is not main)
        return distinct(variable for optimizer in others for variable in optimizer.variables)

    def apply(
        self,
        main: keras.Optimizer,
        gradients: Gradients,
        when: Tensor,
        active: Tensor,
        engine: Engine,
    ) -> None:
        if self.weights and all(gradients.get(weight) is None for weight in self.weights):
            raise ValueError(
                f"No loss of {self._names} has a gradient for any trainable weight. Compute the "
                "losses from the predictions, with differentiable operations of `keras.ops`."
            )
        for optimizer, weights, turn in self._groups(main):
            own = [gradients.get(weight) for weight in weights]
            if any(gradient is not None for gradient in own):
                allowed = when if turn is None else when & active[turn]
                engine.apply(optimizer, own, weights, allowed)

    def _groups(self, main: keras.Optimizer) -> list[tuple[Any, list[keras.Variable], int | None]]:
        """Each optimizer step: the optimizer, its weights, and the task whose turn it waits for."""
        if self.schedule:
            return [
                (
                    self._optimizer_of.get(task, main),
                    [w for w, o in self._owners if o in (task, None)],
                    task,
                )
                for task in range(len(self._names))
            ]
        by_optimizer: dict[Any, list[keras.Variable]] = {}
        for weight, owner in self._owners:
            optimizer = main if owner is None else self._optimizer_of.get(owner, main)
            by_optimizer.setdefault(optimizer, []).append(weight)
        return [(optimizer, weights, None) for optimizer, weights in by_optimizer.items()]

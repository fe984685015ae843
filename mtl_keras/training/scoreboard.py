"""Everything that `fit` and `evaluate` log."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
from keras import ops

from mtl_keras import checks
from mtl_keras.balancers.batch import Outcome
from mtl_keras.tasks import Task
from mtl_keras.training.joint_metrics import JointMetric, kinship
from mtl_keras.training.means import Means
from mtl_keras.training.metrics import TaskMetric
from mtl_keras.types import Shape, Tensor


class Scoreboard:
    """Averages losses over labelled entries, and holds each task's metrics.

    Args:
        shapes: Those of the tasks' outputs.
        metrics: As given to `compile`; likewise `weighted_metrics`.
        listed: The model's tasks as declared; their default metrics apply.
        loss_weights: Returns the fixed weights with which `loss` is summed.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        shapes: Sequence[Shape],
        listed: Sequence[Task],
        metrics: Any,
        weighted_metrics: Any,
        loss_weights: Callable[[], Tensor],
    ) -> None:
        self._names, self._loss_weights = [task.name for task in tasks], loss_weights
        self._losses = Means(len(tasks) + 1, "loss")
        self._weights = Means(len(tasks), "weights")
        names = [task.name for task in listed]
        plain = {task.name: task.metrics for task in listed} | _lists("metrics", metrics, names)
        weighted = _lists("weighted_metrics", weighted_metrics, names)
        self._metrics: dict[str, tuple[int, TaskMetric]] = {}
        used: set[int] = set()
        for index, task in enumerate(tasks):
            for is_weighted, chosen in ((False, plain), (True, weighted)):
                for identifier in chosen.get(task.name, ()):
                    # One object given for several tasks must not pool them.
                    metric = TaskMetric(task, identifier, is_weighted, copy=id(identifier) in used)
                    used.add(id(identifier))
                    self._add(index, metric)
        self._check_keys()
        groups: dict[object, dict[str, int]] = defaultdict(dict)
        for key, (index, metric) in self._metrics.items():
            groups[kinship(tasks[index], shapes[index], metric) or key][key] = index
        self._joint = [
            JointMetric(self._metrics[min(keys)][1], keys)
            for keys in groups.values()
            if len(keys) > 1
        ]
        self._lone = {
            key: self._metrics[key] for keys in groups.values() if len(keys) == 1 for key in keys
        }

    @property
    def trackers(self) -> list[keras.metrics.Metric]:
        lone = (metric.metric for _, metric in self._lone.values())
        return [self._losses, self._weights, *(joint.metric for joint in self._joint), *lone]

    @property
    def directions(self) -> dict[str, str | None]:
        """For each logged figure, "min" or "max" for the better side."""
        losses = dict.fromkeys(["loss", *(f"{name}_loss" for name in self._names)], "min")
        return {**losses, **{key: metric.direction for key, (_, metric) in self._metrics.items()}}

    def record(
        self,
        totals: Tensor,
        counts: Tensor,
        penalty: Tensor,
        rows: Tensor,
        outcomes: Sequence[Outcome],
    ) -> None:
        rows = ops.reshape(ops.cast(rows, "float32"), (1,))
        self._losses.update_state(
            ops.concatenate([totals, penalty * rows]), ops.concatenate([counts, rows])
        )
        for joint in self._joint:
            joint.update(outcomes)
        for index, metric in self._lone.values():
            metric.update(outcomes[index])

    def record_weights(self, weights: Tensor, active: Tensor) -> None:
        self._weights.update_state(ops.where(active, weights, 0.0), ops.cast(active, "float32"))

    def logs(self, with_weights: bool) -> dict[str, Tensor]:
        means = self._losses.result()
        losses, loss_weights = means[:-1], self._loss_weights()
        counted = ops.where(loss_weights > 0, losses * loss_weights, 0.0)
        logs = {"loss": ops.sum(counted) + means[-1]}
        logs.update(zip((f"{n}_loss" for n in self._names), ops.unstack(losses), strict=True))
        joint = {key: value for metric in self._joint for key, value in metric.results().items()}
        for key, (index, metric) in self._metrics.items():
            result = joint[key] if key in joint else metric.metric.result()
            if isinstance(result, Mapping):
                logs.update({f"{self._names[index]}_{part}": v for part, v in result.items()})
            else:
                logs[key] = result
        if with_weights:
            weights = ops.unstack(self._weights.result())
            logs.update(zip((f"{name}_weight" for name in self._names), weights, strict=True))
        return logs

    def _add(self, index: int, metric: TaskMetric) -> None:
        key = f"{self._names[index]}_{metric.name}"
        if key in self._metrics and metric.weighted:
            key = f"{self._names[index]}_weighted_{metric.name}"
        if key in self._metrics:
            raise ValueError(f"Two metrics would both be logged as {key!r}. Give one a `name=`.")
        self._metrics[key] = index, metric

    def _check_keys(self) -> None:
        keys = [
            *self._metrics,
            *(f"{n}_{part}" for n in self._names for part in ("loss", "weight")),
        ]
        keys += [f"val_{key}" for key in ["loss", *keys]]
        if clashes := [key for key, n in Counter(keys).items() if n > 1]:
            raise ValueError(
                f"Two figures would both be logged as {clashes[0]!r}. Rename the task or metric."
            )


def _lists(argument: str, value: Any, names: Sequence[str]) -> dict[str, list[Any]]:
    """A flat list is for every task; a list of lists follows the tasks' order."""
    is_flat = isinstance(value, list | tuple) and not any(
        isinstance(item, list | tuple | None) for item in value
    )
    chosen = dict.fromkeys(names, value) if is_flat else checks.by_task(argument, value, names)
    return {
        name: list(item) if isinstance(item, list | tuple) else [] if item is None else [item]
        for name, item in chosen.items()
    }

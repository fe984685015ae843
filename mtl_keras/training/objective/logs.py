"""Everything that `fit` and `evaluate` log."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import keras
from keras import ops

from mtl_keras import checks
from mtl_keras.tasks import Task
from mtl_keras.training.objective.means import Means
from mtl_keras.training.objective.measurements import Measurements
from mtl_keras.training.objective.metrics import Scorer, TaskMetric
from mtl_keras.training.objective.objective import Term
from mtl_keras.types import Logs, Tensor


class Logbook:
    """Averages losses over labelled entries, and keeps the metrics.

    Args:
        scorers: They compute `metrics`.
        loss_weights: The fixed weights with which `loss` is summed.

    Attributes:
        means: For each key such as "mean_auc", the metrics that it averages.
    """

    def __init__(
        self,
        names: Sequence[str],
        metrics: Sequence[TaskMetric],
        scorers: Sequence[Scorer],
        loss_weights: keras.Variable,
    ) -> None:
        self.metrics, self._scorers = metrics, scorers
        self._names, self._loss_weights = names, loss_weights
        self._losses = Means(len(names) + 1, "loss")  # The last is the penalties'.
        self._weights = Means(len(names), "weights")
        self._of_losses = [f"{name}_{part}" for name in names for part in ("loss", "weight")]
        keys = [*(metric.key for metric in metrics), *self._of_losses]
        keys += [f"val_{key}" for key in ["loss", *keys]]
        if clashes := [key for key, count in Counter(keys).items() if count > 1]:
            raise ValueError(
                f"Two figures would both be logged as {clashes[0]!r}. Rename the task, or give "
                "the metric a `name=`."
            )
        alike: dict[str, list[TaskMetric]] = defaultdict(list)
        for metric in (metric for metric in metrics if metric.is_one_number):
            alike["mean" + metric.key.removeprefix(metric.term.task.name)].append(metric)
        self.means = {key: own for key, own in alike.items() if len(own) > 1 and key not in keys}

    @property
    def trackers(self) -> list[keras.Metric]:
        return [self._losses, self._weights, *(t for s in self._scorers for t in s.trackers)]

    @property
    def modes(self) -> dict[str, str | None]:
        """For each logged figure, "min" or "max" for the better side."""
        losses = dict.fromkeys(["loss", *(f"{name}_loss" for name in self._names)], "min")
        means = {key: alike[0].mode for key, alike in self.means.items()}
        return {**losses, **{metric.key: metric.mode for metric in self.metrics}, **means}

    @property
    def summarised(self) -> list[str]:
        """The tasks' figures that `loss` and the means stand for."""
        averaged = [metric.key for alike in self.means.values() for metric in alike]
        return [*self._of_losses, *averaged]

    def record(self, losses: Tensor, measurements: Measurements, penalty: Tensor) -> None:
        counts = measurements.vector("count")
        rows = ops.reshape(ops.cast(measurements.rows, "float32"), (1,))
        self._losses.update_state(
            ops.concatenate([losses * counts, penalty * rows]), ops.concatenate([counts, rows])
        )
        for scorer in self._scorers:
            scorer.update(measurements)

    def record_weights(self, weights: Tensor, active: Tensor) -> None:
        self._weights.update_state(ops.where(active, weights, 0.0), ops.cast(active, "float32"))

    def logs(self, with_weights: bool) -> Logs:
        means = self._losses.result()
        losses, loss_weights = means[:-1], ops.convert_to_tensor(self._loss_weights)
        counts = (loss_weights > 0) & (ops.convert_to_tensor(self._losses.sums)[1, :-1] > 0)
        total = ops.sum(ops.where(counts, losses * loss_weights, 0.0)) + means[-1]
        logs = {"loss": ops.where(ops.any(counts), total, math.nan)}
        logs.update(zip((f"{n}_loss" for n in self._names), ops.unstack(losses), strict=True))
        logs = self._with_scores(logs, on_host=False)
        if with_weights:
            weights = ops.unstack(ops.nan_to_num(self._weights.result()))
            logs.update(zip((f"{name}_weight" for name in self._names), weights, strict=True))
        return logs

    def completed(self, logs: Mapping[str, Any]) -> dict[str, Any]:
        """Adds the scores that only the host can compute, unless they are there."""
        if all(metric.key in logs for metric in self.metrics if metric.is_on_host):
            return dict(logs)
        found = self._with_scores(dict(logs), on_host=True)
        return {key: logs[key] if key in logs else float(value) for key, value in found.items()}

    def _with_scores(self, logs: Logs, on_host: bool) -> Logs:
        scorers = (scorer for scorer in self._scorers if scorer.is_on_host == on_host)
        results = {key: own for scorer in scorers for key, own in scorer.results().items()}
        for metric in self.metrics:
            logs.update(results.get(metric.key, ()))
        for key, alike in self.means.items():
            if key not in logs and all(metric.key in logs for metric in alike):
                values = ops.stack([ops.cast(logs[metric.key], "float32") for metric in alike])
                is_defined = ~ops.isnan(values)
                total = ops.sum(ops.where(is_defined, values, 0.0))
                logs[key] = total / ops.sum(ops.cast(is_defined, "float32"))
        return logs


def task_metrics(
    terms: Sequence[Term], listed: Sequence[Task], metrics: Any, weighted_metrics: Any
) -> list[TaskMetric]:
    """Reads the arguments of `compile`. `listed` are the model's tasks, whose defaults apply."""
    names = [task.name for task in listed]
    plain = {task.name: task.metrics for task in listed} | _lists("metrics", metrics, names)
    weighted = _lists("weighted_metrics", weighted_metrics, names)
    found: list[TaskMetric] = []
    used: set[int] = set()
    for term in terms:
        own: list[TaskMetric] = []
        for is_weighted, chosen in ((False, plain), (True, weighted)):
            for identifier in chosen.get(term.task.name, ()):
                # One object given for several tasks must not pool them.
                metric = TaskMetric(term, identifier, is_weighted, copy=id(identifier) in used)
                used.add(id(identifier))
                if is_weighted and any(other.key == metric.key for other in own):
                    metric.key = f"{term.task.name}_weighted_{metric.name}"
                own.append(metric)
        task = term.task
        if task.main_metric not in (task.default_metric, *(metric.name for metric in own)):
            own.append(TaskMetric(term, task.main_metric, weighted=False, copy=False))
        found += own
    return found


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

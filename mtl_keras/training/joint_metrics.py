"""A metric given by name, for several like tasks in one update."""

from collections.abc import Sequence

import keras
from keras import metrics, ops

from mtl_keras.balancers.batch import Outcome
from mtl_keras.tasks import Task
from mtl_keras.training.auc import AUC
from mtl_keras.training.means import Means
from mtl_keras.training.metrics import TaskMetric
from mtl_keras.training.objective import align
from mtl_keras.training.stacks import is_fixed
from mtl_keras.types import Shape, Tensor

# Each entry's score, for the metrics that are a mean of one.
_SCORES = {
    metrics.BinaryAccuracy: lambda y, p: ops.equal(y, ops.cast(p > 0.5, "float32")),
    metrics.SparseCategoricalAccuracy: lambda y, p: ops.equal(y, ops.argmax(p, axis=-1)),
    metrics.MeanAbsoluteError: lambda y, p: ops.abs(y - p),
    metrics.MeanSquaredError: lambda y, p: ops.square(y - p),
    metrics.RootMeanSquaredError: lambda y, p: ops.square(y - p),
}


def kinship(task: Task, shape: Shape, metric: TaskMetric) -> object:
    """Equal for metrics that one `JointMetric` can stand in for; None if none can."""
    cls = type(metric.metric)
    takes_class_ids = cls is metrics.SparseCategoricalAccuracy
    is_known = (cls is AUC or cls in _SCORES) and takes_class_ids == (task.kind == "multiclass")
    if metric.is_by_name and is_known and task.kind != "custom" and is_fixed(shape):
        return cls, metric.weighted, task.kind, task.units, tuple(shape)
    return None


class JointMetric:
    """Gives the same figures as each task's own copy of `like` would.

    Attributes:
        tasks: For each logged key, its task's index.
    """

    def __init__(self, like: TaskMetric, tasks: dict[str, int]) -> None:
        self.tasks, self._weighted, self._cls = tasks, like.weighted, type(like.metric)
        self.metric: keras.metrics.Metric = (
            AUC(like.metric.num_labels, len(tasks))
            if self._cls is AUC
            else Means(len(tasks), like.name)
        )

    def update(self, outcomes: Sequence[Outcome]) -> None:
        mine = [outcomes[index] for index in self.tasks.values()]
        labels = ops.stack([outcome.labels for outcome in mine])
        predictions = ops.stack([outcome.predictions for outcome in mine])
        weights = ops.stack([outcome.counted(self._weighted) for outcome in mine])
        if self._cls is AUC:
            self.metric.update_state(labels, predictions, align(weights, predictions, ops.min))
            return
        scores = ops.cast(_SCORES[self._cls](labels, predictions), "float32")
        entries = list(range(1, len(weights.shape)))
        self.metric.update_state(ops.sum(scores * weights, entries), ops.sum(weights, entries))

    def results(self) -> dict[str, Tensor]:
        result = self.metric.result()
        result = ops.sqrt(result) if self._cls is metrics.RootMeanSquaredError else result
        return dict(zip(self.tasks, ops.unstack(result, len(self.tasks)), strict=True))

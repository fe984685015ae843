"""Dynamic task prioritisation."""

from collections.abc import Callable, Mapping

from keras import ops

from mtl_keras import checks
from mtl_keras.balancers.base import LossBalancer
from mtl_keras.balancers.batch import Batch, Outcome
from mtl_keras.saving import register
from mtl_keras.tasks import Task
from mtl_keras.types import Tensor

Score = Callable[[Tensor, Tensor], Tensor]


@register
class DTP(LossBalancer):
    """Gives more weight to tasks, and optionally examples, that are still difficult.

    With FL(p; gamma) = -(1 - p)^gamma log p and K_i a running score in [0, 1], w_i = FL(K_i;
    gamma). Guo et al. 2018, "Dynamic Task Prioritization for Multitask Learning".

    Args:
        gamma: How quickly a task loses weight as it improves; one number, or a dict by task.
        example_gamma: Above 0, an example's loss l becomes FL(exp(-l); example_gamma). For
            cross-entropy, exp(-l) is the true class's probability. Logged losses stay plain.
        kpi: The score, or a dict of them by task: "balanced_accuracy", "accuracy", or a function
            of (labels, predictions) that scores each label from 0 to 1. For numbers both
            names mean the share of errors under half a standard deviation, and for quantiles and
            directions the mean of exp(-loss).
        smoothing: The share of the running score that each batch replaces.
    """

    def __init__(
        self,
        *,
        gamma: float | Mapping[str, float] = 1.0,
        example_gamma: float = 0.0,
        kpi: str | Score | Mapping[str, str | Score] = "balanced_accuracy",
        smoothing: float = 0.1,
    ) -> None:
        for value in gamma.values() if isinstance(gamma, Mapping) else [gamma]:
            checks.number("gamma", value, minimum=0)
        for score in kpi.values() if isinstance(kpi, Mapping) else [kpi]:
            if not callable(score):
                checks.one_of("kpi", score, ["balanced_accuracy", "accuracy"])
        self.gamma, self.kpi = gamma, kpi
        self.example_gamma = checks.number("example_gamma", example_gamma, minimum=0)
        self.smoothing = checks.number("smoothing", checks.positive("smoothing", smoothing), 0, 1)

    def build(self) -> None:
        kpis = checks.by_task("kpi", self.kpi, self.task_names)
        self.gammas = self.per_task("gamma", self.gamma, default=1.0)
        self.kpis = [kpis.get(name, "balanced_accuracy") for name in self.task_names]
        self.groups = 2 * max(task.units if task.is_classification else 1 for task in self.tasks)
        # One running score for each class, so that a class too rare for most batches still counts.
        self.scores = self.add_variable("scores", -1.0, (self.groups,))

    def weights(self, batch: Batch) -> Tensor:
        tallies = [
            self._tally(*pair, batch) for pair in zip(batch.outcomes, self.kpis, strict=True)
        ]
        earned, counted = ops.unstack(batch.total(ops.stack(tallies)), 2, axis=2)
        latest = ops.divide_no_nan(earned, counted)
        blended = self.scores + self.smoothing * (latest - self.scores)
        updated = ops.where(self.scores < 0, latest, blended)
        self.scores.assign(ops.where(counted > 0, updated, self.scores.value))
        seen = ops.cast(self.scores >= 0, "float32")
        kpis = ops.divide_no_nan(ops.sum(self.scores * seen, axis=1), ops.sum(seen, axis=1))
        kpis = ops.clip(kpis, 1e-6, 1 - 1e-6)
        return -ops.power(1 - kpis, self.gammas) * ops.log(kpis)

    def example_losses(self, task: Task, losses: Tensor) -> Tensor:
        if self.example_gamma == 0:
            return losses
        # The floor keeps the gradient finite at a loss of 0 when example_gamma is below 1.
        return ops.power(ops.maximum(-ops.expm1(-losses), 1e-12), self.example_gamma) * losses

    def _tally(self, outcome: Outcome, kpi: str | Score, batch: Batch) -> Tensor:
        """Points earned and labels counted in each group, shaped (groups, 2)."""
        groups = ops.zeros_like(outcome.mask, dtype="int32")
        if callable(kpi):
            points = ops.reshape(kpi(outcome.labels, outcome.predictions), ops.shape(outcome.mask))
        elif outcome.task.is_classification:
            points = outcome.correct()
            groups = _classes(outcome) if kpi == "balanced_accuracy" else groups
        elif outcome.task.label_units:
            points = ops.exp(-ops.relu(outcome.losses))
        else:
            points = ops.abs(outcome.labels - outcome.predictions) < 0.5 * _deviation(
                outcome, batch
            )
        pairs = ops.stack([ops.cast(points, "float32") * outcome.mask, outcome.mask], axis=-1)
        return ops.segment_sum(ops.reshape(pairs, (-1, 2)), ops.reshape(groups, (-1,)), self.groups)


def _classes(outcome: Outcome) -> Tensor:
    if outcome.task.has_class_ids:
        return outcome.labels
    return ops.cast(outcome.labels > 0.5, "int32") + 2 * ops.arange(
        outcome.task.units, dtype="int32"
    )


def _deviation(outcome: Outcome, batch: Batch) -> Tensor:
    """The target's standard deviation if the model holds it, else that of this batch."""
    if outcome.deviation is not None:
        return outcome.deviation
    count = ops.maximum(batch.total(ops.sum(outcome.mask)), 1.0)
    centred = (outcome.labels - batch.total(ops.sum(outcome.labels)) / count) * outcome.mask
    deviation = ops.sqrt(batch.total(ops.sum(ops.square(centred))) / count)
    return ops.where(deviation > 0, deviation, 1.0)

"""The engine with the fast parts."""

import importlib
from collections.abc import Sequence

import keras

from mtl_keras.training.fast import metrics
from mtl_keras.training.fast.forward import FusedForward
from mtl_keras.training.fast.grouping import Grouping
from mtl_keras.training.fast.staging import Staging
from mtl_keras.training.graph.executor import Values
from mtl_keras.training.graph.sharing import Sharing
from mtl_keras.training.objective.metrics import Scorer, TaskMetric
from mtl_keras.training.step.engine import Engine, Forward
from mtl_keras.training.step.stage import Stage
from mtl_keras.types import Tensor


class FastEngine(Engine):
    def __init__(self) -> None:
        self._grouping: Grouping | None = None
        self._stagings: dict[object, Staging] = {}

    def forward(self, sharing: Sharing, copies: Sequence[tuple[Tensor, Tensor]] = ()) -> Forward:
        if self._grouping is None or self._grouping.sharing is not sharing:
            self._grouping = Grouping(sharing)
        return FusedForward(self._grouping, copies)

    def stages(
        self, sharing: Sharing, values: Values, wanted: Sequence[keras.Variable]
    ) -> list[Stage]:
        if (key := (sharing, len(wanted))) not in self._stagings:
            self._stagings[key] = Staging(sharing, wanted)
        return self._stagings[key].stages(values)

    def scorers(self, task_metrics: Sequence[TaskMetric]) -> Sequence[Scorer]:
        return metrics.fuse(task_metrics)

    def optimizer(self, optimizer: keras.Optimizer) -> keras.Optimizer:
        if keras.backend.backend() != "tensorflow":
            return optimizer
        return importlib.import_module(f"{__package__}.tensorflow_adam").fuse(optimizer)

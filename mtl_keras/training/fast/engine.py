"""The engine with the fast parts."""

import importlib
from collections.abc import Sequence
from types import ModuleType

import keras

from mtl_keras import devices
from mtl_keras.training.fast import metrics
from mtl_keras.training.fast.embeddings import large_tables
from mtl_keras.training.fast.forward import FusedForward
from mtl_keras.training.fast.grouping import Grouping
from mtl_keras.training.fast.staging import Staging
from mtl_keras.training.graph.executor import Values
from mtl_keras.training.graph.sharing import Sharing
from mtl_keras.training.objective.metrics import Scorer, TaskMetric
from mtl_keras.training.step.engine import Engine, Forward, Wanted
from mtl_keras.training.step.stage import Stage
from mtl_keras.types import Tensor

_BACKEND = keras.backend.backend()


class FastEngine(Engine):
    def __init__(self) -> None:
        self._grouping: Grouping | None = None
        self._stagings: dict[object, Staging] = {}

    def forward(self, sharing: Sharing, copies: Sequence[tuple[Tensor, Tensor]] = ()) -> Forward:
        if self._grouping is None or self._grouping.sharing is not sharing:
            self._grouping = Grouping(sharing)
        return FusedForward(self._grouping, copies)

    def whole(self, sharing: Sharing, values: Values, optimizer: keras.Optimizer) -> Stage:
        calls = sharing.trunk + sharing.heads
        if _BACKEND == "jax" and _module("jax_tables").suits(optimizer):
            return _module("jax_tables").RowStage(
                calls, large_tables(sharing, calls, values), values
            )
        return Stage(calls)

    def stages(self, sharing: Sharing, values: Values, wanted: Wanted) -> list[Stage]:
        if (key := (sharing, len(wanted.weights), wanted.only_products)) not in self._stagings:
            self._stagings[key] = Staging(sharing, wanted)
        return self._stagings[key].stages(values)

    def scorers(self, task_metrics: Sequence[TaskMetric]) -> Sequence[Scorer]:
        return metrics.fuse(task_metrics)

    def sums(self, gradients: Sequence[Tensor]) -> Tensor:
        if _BACKEND == "tensorflow":
            return _module("tensorflow_gradients").sums(gradients)
        return super().sums(gradients)

    def apply(
        self,
        optimizer: keras.Optimizer,
        gradients: Sequence[Tensor | None],
        weights: Sequence[keras.Variable],
        when: Tensor,
    ) -> None:
        if _BACKEND == "jax" and _module("jax_tables").suits(optimizer):
            _module("jax_tables").apply(optimizer, gradients, weights, when)
        elif _BACKEND != "jax" and _is_plain_adam(optimizer):  # On JAX, XLA fuses Keras's own.
            _module(f"{_BACKEND}_adam").apply(optimizer, gradients, weights, when)
        else:
            super().apply(optimizer, gradients, weights, when)


def _is_plain_adam(optimizer: keras.Optimizer) -> bool:
    cls = type(optimizer)  # On PyTorch, a subclass of the public one.
    is_stock = cls.__module__.startswith("keras.") and cls.__name__ in ("Adam", "AdamW")
    is_spread = devices.replicas() > 1 or keras.distribution.distribution() is not None
    return is_stock and optimizer.built and not (optimizer.amsgrad or is_spread)


def _module(name: str) -> ModuleType:
    """One that imports a backend's own library."""
    return importlib.import_module(f"{__package__}.{name}")

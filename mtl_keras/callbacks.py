"""Callbacks that switch a balancer on from `fit`, and one that logs gradient conflicts."""

from typing import Any

import keras
import numpy as np

from mtl_keras import balancers
from mtl_keras.training.conflicts import ConflictMeter, mean_over_batches
from mtl_keras.training.model import MultiTaskModel


class _Balancing(keras.callbacks.Callback):
    """Gives the model this balancer until the next `compile`. Arguments are the balancer's."""

    method: type[balancers.LossBalancer]

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.balancer = self.method(**options)

    def set_model(self, model: keras.Model) -> None:
        name = self.method.__name__
        _require_multi_task(model, name)
        if model.balancer is None:
            model.use_balancer(self.balancer)
        elif repr(model.balancer) != repr(self.balancer):
            raise ValueError(
                f"The {name} callback asks for {self.balancer!r}, but the model already uses "
                f"{model.balancer!r}. Drop the callback, or compile again without a balancer. To "
                "use two, pass a pair to `compile(balancer=...)`."
            )
        self.balancer = model.balancer
        super().set_model(model)


class GradNorm(_Balancing):
    """Switches on `mtl.balancers.GradNorm`, with its arguments, until the next `compile`."""

    method = balancers.GradNorm


class DWA(_Balancing):
    """Switches on `mtl.balancers.DWA`, with its arguments, until the next `compile`."""

    method = balancers.DWA


class Uncertainty(_Balancing):
    """Switches on `mtl.balancers.Uncertainty`, with its arguments, until the next `compile`."""

    method = balancers.Uncertainty


class Conflicts(keras.callbacks.Callback):
    """After each epoch, logs how the tasks' gradients on the shared weights relate.

    It adds `<task>_gradient_norm` (unweighted), `mean_cosine` over pairs of tasks, and
    `conflict_rate`, the share of pairs and batches with a negative cosine.

    Args:
        x: With `y`, rows to measure on, as for `fit`.
    """

    def __init__(self, x: Any, y: Any = None, *, batch_size: int = 256, batches: int = 8) -> None:
        super().__init__()
        self._arguments = x, y, batch_size, batches

    def on_train_begin(self, logs: Any = None) -> None:
        _require_multi_task(self.model, "Conflicts")
        self._meter = ConflictMeter(self.model, *self._arguments)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        found = self._meter()
        for name, norm in zip(found.names, mean_over_batches(found.norms), strict=True):
            logs[f"{name}_gradient_norm"] = float(norm)
        pairs = found.cosines[:, ~np.eye(len(found.names), dtype=bool)].ravel()
        logs["mean_cosine"] = float(mean_over_batches(pairs[:, None])[0])
        logs["conflict_rate"] = float((pairs < 0).sum() / max(np.isfinite(pairs).sum(), 1))


def _require_multi_task(model: keras.Model, name: str) -> None:
    if not isinstance(model, MultiTaskModel):
        raise TypeError(
            f"The {name} callback works inside the training step, which a {type(model).__name__} "
            "keeps closed. Replace keras.Model(inputs, outputs) with "
            "mtl.MultiTaskModel(inputs, outputs)."
        )

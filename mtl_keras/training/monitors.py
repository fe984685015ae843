"""Serves callbacks such as `EarlyStopping`, which act on one of the logged figures."""

from collections.abc import Iterable
from typing import Any, NoReturn

import keras
import numpy as np

from mtl_keras.training.compiled import Compilation
from mtl_keras.training.data.labels import ByTask
from mtl_keras.training.objective.auc import AUC


class Monitors(keras.callbacks.Callback):
    """Tells them which way is better, and refuses a figure that is undefined.

    To such a callback NaN is never an improvement, so it would stop training or never save.
    """

    def __init__(self, compilation: Compilation, callbacks: Iterable[Any]) -> None:
        super().__init__()
        self._compilation, modes = compilation, compilation.logbook.modes
        self._watchers: dict[str, Any] = {}
        for callback in callbacks:
            if isinstance(key := getattr(callback, "monitor", None), str):
                if getattr(callback, "mode", None) == "auto":
                    callback.mode = modes.get(key) or modes.get(key.removeprefix("val_")) or "auto"
                if getattr(callback, "save_best_only", True):
                    self._watchers[key] = callback

    def check_validation_labels(self, labels: ByTask) -> None:
        """Refuses before the first step where the labels show that a figure will be undefined."""
        metrics = self._compilation.logbook.metrics
        for name, own in labels.items():
            own_metrics = [metric for metric in metrics if metric.term.task.name == name]
            keys = [f"{name}_loss", *(metric.key for metric in own_metrics)]
            for key in (key for key in keys if f"val_{key}" in self._watchers):
                present = own[np.isfinite(own)]
                if not present.size:
                    self._refuse(f"val_{key}", f"no validation row has a label for {name!r}")
                is_auc = any(m.key == key and type(m.metric) is AUC for m in own_metrics)
                if is_auc and present.min() == present.max():
                    self._refuse(f"val_{key}", f"the validation rows have one class of {name!r}")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        for key in self._watchers.keys() & logs.keys():
            if np.isnan(logs[key]).any():
                self._refuse(key, "its rows have no label, one class only, or NaN predictions")

    def _refuse(self, key: str, reason: str) -> NoReturn:
        raise ValueError(
            f"{type(self._watchers[key]).__name__} monitors {key!r}, which is undefined: {reason}. "
            "Monitor another figure, or pass rows on which this one is defined."
        )

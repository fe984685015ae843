"""What `fit` does around the steps: checks before them, and reports after each epoch."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np

from mtl_keras.training.feeds import Feed
from mtl_keras.training.label_values import refuse
from mtl_keras.training.labels import Packed, labels_of
from mtl_keras.training.plan import Plan
from mtl_keras.training.scales import TargetScale

# A stream's target statistics come from this many labels, if that many batches hold them.
_STREAM_LABELS, _STREAM_BATCHES = 4096, 512
_NO_LABEL = "Give it labels, or leave it out with a loss weight of 0 or `model.select`."


class Supervisor(keras.callbacks.Callback):
    """Runs before users' callbacks, so that a checkpoint holds the balancer's finished epoch.

    Args:
        is_stream: Whether the labels could not be checked beforehand.
        whole_epochs: Whether one epoch shows every label there is.
    """

    def __init__(self, plan: Plan, is_stream: bool, whole_epochs: bool) -> None:
        super().__init__()
        self._plan, self._is_stream, self._whole_epochs = plan, is_stream, whole_epochs
        self._trained: list[np.ndarray] = []

    def on_train_begin(self, logs: Any = None) -> None:
        self._plan.faults.clear()
        self._expected = self._plan.loss_weights.numpy() > 0

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        plan = self.model._plan  # On JAX, reading `self.model` brings the variables up to date.
        trained = report_faults(plan)
        plan.epochs.assign(epoch + 1)
        losses = keras.ops.convert_to_tensor([logs[f"{n}_loss"] for n in plan.names], "float32")
        active = keras.ops.convert_to_tensor(trained)
        for balancer in plan.balancing.all:
            with balancer.changing_only(active):
                balancer.end_epoch(losses, active)
        for step in plan.sharing.learners:
            step.operation.end_epoch()
        self._trained.append(trained)
        self._expected &= plan.loss_weights.numpy() > 0
        if self._whole_epochs:
            self.on_train_end()

    def on_train_end(self, logs: Any = None) -> None:
        if self._is_stream and self._trained and not self._plan.updates.schedule:
            idle = self._expected & ~np.any(self._trained, axis=0)
            if idle.any():
                refuse(
                    self._plan.objective.tasks[idle.argmax()],
                    "had no label in any batch",
                    _NO_LABEL,
                )


def report_faults(plan: Plan) -> np.ndarray:
    names = [type(b).__name__ for b in plan.balancing.all if b.needs_positive_losses]
    return plan.faults.report(" with ".join(names))


def require_labels(plan: Plan, packed: Packed) -> None:
    """Refuses training arrays in which a task has nothing to learn from."""
    for term, weight in zip(plan.objective.terms, plan.loss_weights.numpy(), strict=True):
        labels, task = labels_of(packed, term.index), term.task
        if weight > 0 and np.isnan(labels).all():
            where = f" where {task.given!r} is 1" if task.given else ""
            refuse(task, f"has no label in any training row{where}", _NO_LABEL)
        if weight > 0 and task.positive is not None and not (labels == 1).any():
            refuse(
                task,
                f"has positive={task.positive!r}, which is not among its training labels",
                "Check its spelling, spaces and type.",
            )


def fit_scales(plan: Plan, feed: Feed) -> list[TargetScale]:
    """Takes the statistics of each standardised target that has none yet, and returns those."""
    weights = plan.loss_weights.numpy()
    waiting = [term for term in plan.objective.terms if term.scale and not term.scale.is_fitted]
    counts = dict.fromkeys((term.index for term in waiting), 0)

    def enough(packed: Packed) -> bool:
        for index in counts:
            counts[index] += np.isfinite(labels_of(packed, index)).sum()
        return min(counts.values()) >= _STREAM_LABELS

    batches = feed.first_labels(enough, _STREAM_BATCHES) if waiting else []
    found = []
    for term in waiting if batches else []:
        labels = np.concatenate([labels_of(packed, term.index).ravel() for packed in batches])
        if term.scale and np.isfinite(labels).any():
            found.append((term.scale, labels))
        elif weights[term.index] > 0:
            refuse(
                term.task,
                f"has no label in the first {len(batches)} batches, so it cannot be standardised",
                "If its labels come later, pass `mean=` and `std=` to Task.regression.",
            )
    for scale, labels in found:
        scale.fit(labels)
    return [scale for scale, _ in found]


def mend_backups(callbacks: Iterable[Any]) -> None:
    """`BackupAndRestore` writes the weights, then the epoch. A kill between would repeat an epoch.

    The weights file knows its own epoch, so that one is believed.
    """
    for callback in callbacks:
        is_backup = isinstance(callback, keras.callbacks.BackupAndRestore)
        if is_backup and callback.save_freq == "epoch" and h5py.is_hdf5(callback._weights_path):
            with h5py.File(callback._weights_path) as file:
                epoch = int(file["vars/epochs.0"][()])
            Path(callback._training_metadata_path).write_text(
                json.dumps({"epoch": epoch, "batch": 0})
            )


def direct_monitors(plan: Plan, callbacks: Iterable[Any]) -> None:
    """Tells callbacks left at `mode="auto"` which way is better."""
    directions = plan.scoreboard.directions
    for callback in callbacks:
        if getattr(callback, "mode", None) == "auto" and isinstance(
            getattr(callback, "monitor", None), str
        ):
            monitor = callback.monitor
            known = directions.get(monitor) or directions.get(monitor.removeprefix("val_"))
            callback.mode = known or "auto"

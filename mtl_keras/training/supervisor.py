"""What `fit` does between epochs: it reports on the steps, and ends the balancers' epoch."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np

from mtl_keras import keras_internals
from mtl_keras.training.backend import backend
from mtl_keras.training.compiled import Compilation
from mtl_keras.training.objective.label_checks import NO_LABEL


class Supervisor(keras.callbacks.Callback):
    """Runs before users' callbacks, so that a checkpoint holds the balancer's finished epoch.

    Args:
        is_stream: Whether the labels could not be checked beforehand.
        whole_epochs: Whether one epoch shows every label there is.
    """

    def __init__(self, compilation: Compilation, is_stream: bool, whole_epochs: bool) -> None:
        super().__init__()
        self._compilation = compilation
        self._is_stream, self._whole_epochs = is_stream, whole_epochs

    def on_train_begin(self, logs: Any = None) -> None:
        self._compilation.faults.clear()
        self._expected = self._compilation.loss_weights.numpy() > 0
        self._trained, self._missed = np.zeros((2, len(self._expected)), "int64")
        self._epochs = 0

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        compilation = self._compilation
        backend.sync(self.model)
        trained, missed = compilation.report_faults()
        compilation.epochs.assign(epoch + 1)
        means = np.nan_to_num([logs.get(f"{name}_loss", 0.0) for name in compilation.names])
        losses = keras.ops.convert_to_tensor(means, "float32")
        active = keras.ops.convert_to_tensor(trained > 0)
        for balancer in compilation.balancing.all:
            with balancer.changing_only(active):
                balancer.end_epoch(losses, active)
        for call in compilation.sharing.learners:
            call.operation.end_epoch()
        self._trained += trained
        self._missed += missed
        self._epochs += 1
        self._expected &= compilation.loss_weights.numpy() > 0
        if self._whole_epochs and not compilation.updates.schedule:
            self.on_train_end()

    def on_train_end(self, logs: Any = None) -> None:
        idle = self._expected & (self._trained == 0)
        tasks = self._compilation.objective.tasks
        if self._compilation.updates.schedule:
            if (starved := idle & (self._missed > 1)).any():
                tasks[starved.argmax()].refuse(
                    f"never trained, as none of the {self._missed[starved][0]} batches in its "
                    "turns had a label for it",
                    "Shuffle the batches, or use another `schedule`.",
                )
        elif self._is_stream and self._epochs and idle.any():
            tasks[idle.argmax()].refuse("had no label in any batch", NO_LABEL)


def mend_backups(callbacks: Iterable[keras.callbacks.Callback]) -> None:
    """`BackupAndRestore` writes the weights, then the epoch. A kill between would repeat an epoch.

    The weights file knows its own epoch, so that one is believed.
    """
    for callback in callbacks:
        if isinstance(callback, keras.callbacks.BackupAndRestore) and callback.save_freq == "epoch":
            weights, metadata = keras_internals.backup_paths(callback)
            if h5py.is_hdf5(weights):
                with h5py.File(weights) as file:
                    epoch = int(file["vars/epochs.0"][()])
                Path(metadata).write_text(json.dumps({"epoch": epoch, "batch": 0}))

"""The progress bar."""

import shutil
from typing import Any

import keras

from mtl_keras.training.objective.logs import Logbook

# The training figures of about five tasks. Keras's own bar wraps long before that.
_LONGEST_LINE = 240
_CHARACTERS_A_FIGURE = len(" - : 0.1234")


class ProgressBar(keras.callbacks.ProgbarLogger):
    """Keras's bar, but with the means in place of more tasks' figures than fit a line.

    It also does not count past the end when an epoch's last call is short.
    """

    def __init__(self, logbook: Logbook) -> None:
        super().__init__()
        width = sum(
            len(key) + _CHARACTERS_A_FIGURE for key in logbook.modes if key not in logbook.means
        )
        fits = width <= max(shutil.get_terminal_size().columns, _LONGEST_LINE)
        hidden = [] if fits else logbook.summarised
        self._hidden = {*hidden, *(f"val_{key}" for key in hidden)}

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        super().on_train_batch_end(self._within(batch), self._shown(logs))

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        super().on_test_batch_end(self._within(batch), self._shown(logs))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_end(epoch, self._shown(logs))

    def on_test_end(self, logs: Any = None) -> None:
        super().on_test_end(self._shown(logs))

    def _shown(self, logs: Any) -> dict[str, Any]:
        return {key: value for key, value in (logs or {}).items() if key not in self._hidden}

    def _within(self, batch: int) -> int:
        return min(batch, self.target - 1) if self.target else batch

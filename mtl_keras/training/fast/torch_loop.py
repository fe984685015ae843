"""The loop on PyTorch. Nothing is compiled, but the logs are computed only once a call."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch

from mtl_keras.training.backend.base import State
from mtl_keras.training.data.sources import Arrays
from mtl_keras.training.fast.batches import Batches
from mtl_keras.training.fast.loop import Loop, Phase
from mtl_keras.types import Logs

_MOST_STEPS_A_CALL = 8  # Keras holds all of a call's batches at once.


class BackendLoop(Loop):
    @property
    def takes_super_batches(self) -> bool:
        return False

    def most_steps(self, phases: Sequence[Phase], has_streams: bool) -> int:
        # A stream may fill the same array again for its next batch.
        are_arrays = all(isinstance(phase.source, Arrays) for phase in phases)
        return _MOST_STEPS_A_CALL if are_arrays and not self.model.jit_compile else 1

    def for_keras(self, phase: Phase) -> tuple[Any, Any, Any]:
        """The shuffle of Keras's own loader would depend on the number of steps a call."""
        if not phase.arrays or self.model.jit_compile or keras.distribution.distribution():
            return super().for_keras(phase)
        return Batches(phase.arrays, phase.batch_size, phase.steps, phase.shuffle), None, None

    def function(
        self,
        step: Callable[[Any], None],
        logs: Callable[[], Logs],
        state: State,
        by_keras: Callable[..., Any],
        xla: Callable[[], bool],
    ) -> Callable[..., Any]:
        @torch.no_grad()
        def execute(batches: Sequence[Any]) -> Logs:
            for batch in batches:
                step(batch)
            return logs()

        return by_keras if self.model.jit_compile else execute

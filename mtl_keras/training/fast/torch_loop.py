"""The loop on PyTorch. Nothing is compiled, but the logs are computed only once a call."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from mtl_keras.training.backend.base import State
from mtl_keras.training.data.sources import Arrays
from mtl_keras.training.fast.loop import Loop, Phase
from mtl_keras.types import Logs

_MOST_STEPS_A_CALL = 8  # Keras holds all of a call's batches at once.


class BackendLoop(Loop):
    @property
    def takes_super_batches(self) -> bool:
        return False

    def most_steps(self, phases: Sequence[Phase], has_streams: bool) -> int:
        # A stream may fill the same array again for its next batch.
        are_whole_arrays = all(isinstance(p.source, Arrays) and not p.steps for p in phases)
        if self.model.jit_compile or not are_whole_arrays:
            return 1
        # After a short last call, Keras's loader would shuffle the next epoch differently.
        common = math.gcd(*(int(phase.steps_an_epoch) for phase in phases))
        return max(n for n in range(1, _MOST_STEPS_A_CALL + 1) if common % n == 0)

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

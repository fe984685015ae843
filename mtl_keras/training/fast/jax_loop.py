"""The compiled loop on JAX."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import keras

from mtl_keras.training.backend import backend
from mtl_keras.training.backend.base import State
from mtl_keras.training.backend.jax import is_slow_in_loops
from mtl_keras.training.fast.batches import SuperBatch, unpack
from mtl_keras.training.fast.loop import Loop, Phase
from mtl_keras.types import Logs, Tensor


class BackendLoop(Loop):
    @property
    def takes_super_batches(self) -> bool:
        return keras.distribution.distribution() is None

    @property
    def draws_by_position(self) -> bool:
        config = jax.config
        return config.jax_threefry_partitionable and "threefry" in config.jax_default_prng_impl

    def most_steps(self, phases: Sequence[Phase], has_streams: bool) -> int:
        pays = (
            self.model.jit_compile and not has_streams and not is_slow_in_loops(self.model.weights)
        )
        return super().most_steps(phases, has_streams) if pays else 1

    def function(
        self,
        step: Callable[[Any], None],
        logs: Callable[[], Logs],
        state: State,
        by_keras: Callable[..., Any],
        xla: Callable[[], bool],
    ) -> Callable[..., Any]:
        def without_logs(batch: Any) -> Logs:
            step(unpack(batch))
            return {}

        def advance(values: Any, batch: Any) -> Any:
            return backend.run_step(without_logs, state, values, batch)[1]

        def with_logs(values: Any) -> tuple[Logs, Any]:
            return backend.run_step(lambda _: logs(), state, values, None)

        def run_stacked(values: Any, stacked: Any, used: Tensor) -> tuple[Logs, Any]:
            def take(index: Tensor, values: Any) -> Any:
                return advance(values, jax.tree.map(lambda array: array[index], stacked))

            is_one = len(jax.tree.leaves(stacked)[0]) == 1
            return with_logs(
                take(0, values) if is_one else jax.lax.fori_loop(0, used, take, values)
            )

        def run_rest(values: Any, batch: Any) -> tuple[Logs, Any]:
            return with_logs(advance(values, batch))

        if xla():
            run_stacked, run_rest = (jax.jit(f, donate_argnums=0) for f in (run_stacked, run_rest))

        def execute(values: Any, iterator: Any) -> tuple[Logs, Any]:
            given = next(iterator)
            if not isinstance(given, SuperBatch):
                return by_keras(values, itertools.chain([given], iterator))
            if given.stacked:
                found, values = run_stacked(values, given.stacked, given.used)
            return run_rest(values, given.rest) if given.rest else (found, values)

        return execute

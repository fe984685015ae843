"""The TensorFlow backend."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from mtl_keras import devices
from mtl_keras.training.backend.base import Backend
from mtl_keras.training.backend.tensorflow_pullback import TapePullback
from mtl_keras.types import Tensor


class TensorFlow(Backend):
    def differentiate[Extras](
        self,
        function: Callable[[list[Tensor]], tuple[list[Tensor], Extras]],
        sources: Sequence[keras.Variable | Tensor],
    ) -> tuple[list[Tensor], Extras, TapePullback]:
        # A copy of each tensor keeps apart the gradients of two sources that are the same tensor.
        watched = [s.value if isinstance(s, keras.Variable) else tf.identity(s) for s in sources]
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch(watched)
            outputs, extras = function(watched)
        return outputs, extras, TapePullback(tape, outputs, watched)

    def after(self, results: Any) -> contextlib.AbstractContextManager[Any]:
        return tf.control_dependencies(list(filter(tf.is_tensor, tf.nest.flatten(results))))

    def dense(self, gradient: Tensor) -> Tensor:
        return tf.convert_to_tensor(gradient)

    def apply(
        self,
        optimizer: keras.Optimizer,
        gradients: Sequence[Tensor | None],
        weights: Sequence[keras.Variable],
        when: Tensor,
    ) -> None:
        def step(gradients: Sequence[Tensor | None]) -> None:
            optimizer.apply(gradients, weights)

        if devices.replicas() == 1:
            tf.cond(when, lambda: step(gradients), lambda: None)
            return

        def step_everywhere(strategy: Any, gradients: Any, when: Any) -> None:
            def run() -> None:
                strategy.extended.call_for_each_replica(step, args=(gradients,))

            tf.cond(strategy.experimental_local_results(when)[0], run, lambda: None)

        # The gradients are already global. Keras clips on each replica and then sums, so one
        # replica gets all of it.
        context = tf.distribute.get_replica_context()
        first = tf.equal(context.replica_id_in_sync_group, 0)
        shares = [
            None if g is None else tf.math.scalar_mul(tf.cast(first, g.dtype), g) for g in gradients
        ]
        context.merge_call(step_everywhere, args=(shares, when))

    def read_only(
        self, function: Callable[..., Any], variables: Sequence[keras.Variable]
    ) -> Callable[..., Any]:
        return tf.function(function, autograph=False)

    def variable_scope(self, model: keras.Model) -> contextlib.AbstractContextManager[Any]:
        if devices.is_distributed(model):
            return model.distribute_strategy.scope()
        return contextlib.nullcontext()


backend = TensorFlow()

"""The TensorFlow backend."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from mtl_keras import devices
from mtl_keras.training.backend import tensorflow_adam
from mtl_keras.training.backend.tensorflow_pullback import Pullback
from mtl_keras.training.runs import Run
from mtl_keras.types import Tensor


def differentiate(function: Callable[..., Any], sources: Sequence[Any]) -> tuple[Any, Any, Any]:
    # A copy of each tensor keeps apart the gradients of two sources that are the same tensor.
    watched = [s._value if isinstance(s, keras.Variable) else tf.identity(s) for s in sources]
    with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch(watched)
        outputs, extras = function(watched)
    return outputs, extras, Pullback(tape, outputs, watched)


def repeatable(seed: Any, step: Any) -> Any:
    return contextlib.nullcontext()


def read_only(function: Callable[..., Any], variables: Sequence[Any]) -> Callable[..., Any]:
    return tf.function(function, autograph=False)


def dense(gradient: Tensor) -> Tensor:
    return tf.convert_to_tensor(gradient)


def stored_values(gradient: Tensor) -> Tensor:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient


def apply(
    optimizer: keras.Optimizer, gradients: list[Tensor], variables: list[Any], when: Tensor
) -> None:
    def step(gradients: list[Tensor]) -> None:
        optimizer.apply(gradients, variables)

    if devices.replicas() == 1:
        with tensorflow_adam.in_place(optimizer):
            tf.cond(when, lambda: step(gradients), lambda: None)
        return

    def step_everywhere(strategy: Any, gradients: Any, when: Any) -> None:
        def run() -> None:
            strategy.extended.call_for_each_replica(step, args=(gradients,))

        tf.cond(strategy.experimental_local_results(when)[0], run, lambda: None)

    # The gradients are already global. Keras clips on each replica and then sums, so one
    # replica gets all of it.
    context = tf.distribute.get_replica_context()
    first = tf.cast(tf.equal(context.replica_id_in_sync_group, 0), "float32")
    gradients = [tf.math.scalar_mul(tf.cast(first, g.dtype), g) for g in gradients]
    context.merge_call(step_everywhere, args=(gradients, when))


class Trainer(keras.Model):
    """Runs many steps in one call, and computes the logs only after the last."""

    @property
    def _takes_runs(self) -> bool:
        return (
            not tf.distribute.has_strategy()
            and self.distribute_strategy is tf.distribute.get_strategy()
        )

    def _loops_well(self, has_streams: bool) -> bool:
        return True

    def _variable_scope(self) -> Any:
        strategy = self.distribute_strategy
        return strategy.scope() if strategy.num_replicas_in_sync > 1 else contextlib.nullcontext()

    def _sync(self) -> None:
        """Variables are always up to date."""

    def train_step(self, data: Any) -> dict[str, Tensor]:
        self._train_on(*data[:2])
        return self._logs(training=True)

    def test_step(self, data: Any) -> dict[str, Tensor]:
        self._test_on(*data[:2])
        return self._logs(training=False)

    def make_train_function(self, force: bool = False) -> None:
        if force or self.train_function is None:
            self.train_function: Any = self._loop(self._train_on, self._wants_xla(), training=True)

    def make_test_function(self, force: bool = False) -> None:
        if force or self.test_function is None:
            self.test_function: Any = self._loop(self._test_on, self.jit_compile, training=False)

    def _loop(self, step: Callable[..., None], xla: bool, training: bool) -> Callable[..., Any]:
        def traced(function: Callable[..., Any], xla: bool = False) -> Any:
            if self.run_eagerly:
                return function
            # TensorFlow counts traces by code, so it would warn about every fifth model's.
            own = functools.partial(function)
            return tf.function(own, jit_compile=xla, reduce_retracing=True, autograph=False)

        strategy = self.distribute_strategy
        inner = traced(step, xla)

        def run(batch: Any) -> None:
            if self.run_eagerly or strategy.num_replicas_in_sync > 1:
                strategy.run(step, args=tuple(batch[:2]))
            else:
                # Calling `inner` itself from inside a graph would trace it twice.
                strategy.run(inner.get_concrete_function(*batch[:2]), args=tuple(batch[:2]))

        @traced
        def run_one(batch: Any) -> dict[str, Tensor]:
            run(batch)
            return self._logs(training)

        @traced
        def run_many(iterator: Any, limit: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
            def advance(done: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
                batch = iterator.get_next_as_optional()
                more = batch.has_value()
                tf.cond(more, lambda: run(batch.get_value()), lambda: None)
                return done + tf.cast(more, "int32"), more

            start = (tf.constant(0), tf.constant(True))
            done, _ = tf.while_loop(
                lambda done, more: more & (done < limit), advance, start, parallel_iterations=1
            )
            return done, self._logs(training)

        @functools.partial(traced, xla=xla)
        def run_stacked(stacked: Any, used: Tensor) -> None:
            def advance(done: Tensor) -> list[Tensor]:
                step(*tf.nest.map_structure(lambda array: tf.gather(array, done), stacked))
                return [done + 1]

            tf.while_loop(lambda done: done < used, advance, [0], parallel_iterations=1)

        # One short batch an epoch is not worth compiling for, unless the user asks.
        run_rest = traced(step, self.jit_compile)
        logs_now = traced(lambda: self._logs(training))
        constant = functools.cache(tf.constant)

        def execute(iterator: Any) -> dict[str, Tensor]:
            if isinstance(iterator, tf.data.Iterator | tf.distribute.DistributedIterator):
                done, logs = run_many(iterator, constant(self.steps_per_execution))
                if not done.numpy():
                    raise StopIteration
                return logs
            given = next(iterator)
            if not isinstance(given, Run):
                return run_one(given)
            if given.stacked:
                run_stacked(_tensors(given.stacked), constant(int(given.used)))
            if given.rest:
                run_rest(*_tensors(given.rest))
            return logs_now()

        return execute


def _tensors(arrays: Any) -> Any:
    return tf.nest.map_structure(tf.convert_to_tensor, arrays)

"""The compiled loop on TensorFlow."""

import functools
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import tensorflow as tf

from mtl_keras import keras_internals
from mtl_keras.training.backend.base import State
from mtl_keras.training.fast.batches import SuperBatch, unpack
from mtl_keras.training.fast.dropout import drawing_as_without_xla
from mtl_keras.training.fast.loop import Loop
from mtl_keras.types import Logs, Tensor


class BackendLoop(Loop):
    @property
    def takes_super_batches(self) -> bool:
        is_default = self.model.distribute_strategy is tf.distribute.get_strategy()
        return is_default and not tf.distribute.has_strategy()

    @property
    def draws_by_position(self) -> bool:
        return not self.model.jit_compile  # XLA's own generator need not.

    def function(
        self,
        step: Callable[[Any], None],
        logs: Callable[[], Logs],
        state: State,
        by_keras: Callable[..., Any],
        xla: Callable[[], bool],
    ) -> Callable[..., Any]:
        functions = functools.cache(functools.partial(self._function, step, logs))
        return lambda iterator: functions(xla())(iterator)

    def _function(
        self, step: Callable[[Any], None], logs: Callable[[], Logs], xla: bool
    ) -> Callable[..., Any]:
        model, strategy = self.model, self.model.distribute_strategy
        if xla and not model.jit_compile:
            step = drawing_as_without_xla()(step)
        compiled_step = self._traced(step, xla)

        def run(batch: Any) -> None:
            # Keras passes an optional input that is absent as an empty Optional.
            batch = tf.nest.map_structure(_without_optional, batch)
            if model.run_eagerly or strategy.num_replicas_in_sync > 1:
                strategy.run(step, args=(batch,))
            else:
                # Calling `compiled_step` itself from inside a graph would trace it twice.
                strategy.run(compiled_step.get_concrete_function(batch), args=(batch,))

        @self._traced
        def run_one(batch: Any) -> Logs:
            run(batch)
            return logs()

        @self._traced
        def run_stream(iterator: Any, limit: Tensor) -> tuple[Tensor, Logs]:
            def advance(done: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
                batch = iterator.get_next_as_optional()
                more = batch.has_value()
                tf.cond(more, lambda: run(batch.get_value()), lambda: None)
                return done + tf.cast(more, "int32"), more

            start = (tf.constant(0), tf.constant(True))
            done, _ = tf.while_loop(
                lambda done, more: more & (done < limit), advance, start, parallel_iterations=1
            )
            return done, logs()

        @functools.partial(self._traced, xla=xla)
        def run_stacked(stacked: Any, used: Tensor, is_light: bool) -> None:
            _repeat(lambda index: step(_batch(stacked, index)), used, is_light)

        @self._traced
        def run_only(stacked: Any) -> Logs:
            """For one step a call, a loop and a second call would each cost much of a step."""
            step(_batch(stacked, 0))
            return logs()

        # One short batch an epoch is not worth compiling for, unless the user asks.
        run_single = self._traced(lambda batch: step(unpack(batch)), model.jit_compile)
        logs_now, constant = self._traced(logs), functools.cache(tf.constant)

        def execute(iterator: Any) -> Logs:
            if isinstance(iterator, tf.data.Iterator | tf.distribute.DistributedIterator):
                done, found = run_stream(iterator, constant(model.steps_per_execution))
                if not done.numpy():
                    raise StopIteration
                return found
            given = next(iterator)
            if not isinstance(given, SuperBatch):
                return run_one(given)
            if given.starts_slowly and not xla:
                with keras_internals.without_grappler():
                    return run_super_batch(given)
            return run_super_batch(given)

        def run_super_batch(given: SuperBatch) -> Logs:
            if given.stacked and len(tf.nest.flatten(given.stacked)[0]) == 1 and not xla:
                return run_only(_tensors(given.stacked))
            if given.stacked and given.starts_slowly and not xla:
                for index in range(given.used):
                    run_single(_tensors(tf.nest.map_structure(itemgetter(index), given.stacked)))
            elif given.stacked:
                run_stacked(_tensors(given.stacked), constant(int(given.used)), given.is_light)
            if given.rest:
                run_single(_tensors(given.rest))
            return logs_now()

        return execute

    def _traced(self, function: Callable[..., Any], xla: bool = False) -> Any:
        if self.model.run_eagerly:
            return function
        # TensorFlow counts traces by code, so it would warn about every fifth model's.
        own = functools.partial(function)
        return tf.function(own, jit_compile=xla, reduce_retracing=True, autograph=False)


def _repeat(body: Callable[[Tensor], None], count: Tensor, is_light: bool) -> None:
    """A loop, which around a light step on a CPU stays one operation.

    TensorFlow turns a loop into several operations for each variable. That suits a heavy step, but
    slows a light one. It does not when it traces for its single-threaded executor. That executor
    is never run here, since it can hang.
    """

    def advance(done: Tensor) -> list[Tensor]:
        with tf.experimental.function_executor_type(None):
            body(done)
        return [done + 1]

    on_cpu = all(device.device_type == "CPU" for device in tf.config.get_visible_devices())
    executor = "SINGLE_THREADED_EXECUTOR" if is_light and on_cpu else None
    with tf.experimental.function_executor_type(executor):
        tf.while_loop(lambda done: done < count, advance, [0], parallel_iterations=1)


def _batch(stacked: Any, index: Tensor) -> Any:
    return unpack(tf.nest.map_structure(lambda array: tf.gather(array, index), stacked))


def _tensors(arrays: Any) -> Any:
    return tf.nest.map_structure(tf.convert_to_tensor, arrays)


def _without_optional(leaf: Any) -> Any:
    return None if isinstance(leaf, tf.experimental.Optional) else leaf

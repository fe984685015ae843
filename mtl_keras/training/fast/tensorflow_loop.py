"""The compiled loop on TensorFlow."""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from mtl_keras import keras_internals
from mtl_keras.training.backend.base import State
from mtl_keras.training.fast.batches import SuperBatch, unpack
from mtl_keras.training.fast.dropout import drawing_as_without_xla
from mtl_keras.training.fast.loop import Loop
from mtl_keras.types import Logs, Tensor

_SUITED: weakref.WeakKeyDictionary[tf.Graph, bool] = weakref.WeakKeyDictionary()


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
        def run_stacked(stacked: Any, used: Tensor) -> None:
            def advance(done: Tensor) -> list[Tensor]:
                step(unpack(tf.nest.map_structure(lambda array: tf.gather(array, done), stacked)))
                return [done + 1]

            tf.while_loop(lambda done: done < used, advance, [0], parallel_iterations=1)

        # One short batch an epoch is not worth compiling for, unless the user asks.
        run_rest = self._traced(lambda batch: step(unpack(batch)), model.jit_compile)
        logs_now, constant = self._traced(logs), functools.cache(tf.constant)
        on_cpu = all(device.device_type == "CPU" for device in tf.config.get_visible_devices())

        def execute(iterator: Any) -> Logs:
            if isinstance(iterator, tf.data.Iterator | tf.distribute.DistributedIterator):
                done, found = run_stream(iterator, constant(model.steps_per_execution))
                if not done.numpy():
                    raise StopIteration
                return found
            given = next(iterator)
            if not isinstance(given, SuperBatch):
                return run_one(given)
            is_light = given.is_light and on_cpu and not (xla or model.run_eagerly)
            if given.stacked:
                _call(run_stacked, is_light, _tensors(given.stacked), constant(int(given.used)))
            if given.rest:
                _call(run_rest, is_light, _tensors(given.rest))
            return logs_now()

        return execute

    def _traced(self, function: Callable[..., Any], xla: bool = False) -> Any:
        if self.model.run_eagerly:
            return function
        # TensorFlow counts traces by code, so it would warn about every fifth model's.
        own = functools.partial(function)
        return tf.function(own, jit_compile=xla, reduce_retracing=True, autograph=False)


def _call(function: Any, is_light: bool, *arguments: Any) -> None:
    """Keeps a light step on one thread: handing an operation over takes longer than running it."""
    if is_light:
        with tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR"):
            function = function.get_concrete_function(*arguments)
            if _suits_one_thread(function.graph):
                function(*arguments)
                return
    function(*arguments)


def _suits_one_thread(graph: tf.Graph) -> bool:
    """It would wait for ever on a nested function, and cannot run a loop traced for threads."""
    if graph not in _SUITED:
        whole = graph.as_graph_def()
        nodes = itertools.chain(whole.node, *(f.node_def for f in whole.library.function))
        _SUITED[graph] = not any(
            "Call" in node.op or "Py" in node.op or keras_internals.is_lowered(node)
            for node in nodes
        )
    return _SUITED[graph]


def _tensors(arrays: Any) -> Any:
    return tf.nest.map_structure(tf.convert_to_tensor, arrays)


def _without_optional(leaf: Any) -> Any:
    return None if isinstance(leaf, tf.experimental.Optional) else leaf

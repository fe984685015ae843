"""The JAX backend."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras

from mtl_keras.training.runs import Run
from mtl_keras.transaction import Transaction
from mtl_keras.types import Tensor

_STATE = (
    "trainable_variables",
    "non_trainable_variables",
    "optimizer_variables",
    "metrics_variables",
)


class _Pullback:
    def __init__(self, vjp: Callable[..., Any], outputs: list[Tensor], unroll: bool) -> None:
        self._vjp, self._outputs, self._unroll = vjp, outputs, unroll

    def __call__(self, cotangents: Sequence[Any], wanted: Sequence[int]) -> list[Tensor | None]:
        (gradients,) = self._vjp(self._filled(cotangents))
        return [gradients[i] for i in wanted]

    def each(self, cotangents: Sequence[Sequence[Any]], wanted: Sequence[int]) -> list[Tensor]:
        stacked = [jnp.stack(seeds) for seeds in zip(*map(self._filled, cotangents), strict=True)]

        def one_task(_: None, seeds: list[Tensor]) -> tuple[None, list[Tensor]]:
            return None, list(map(jnp.ravel, self(seeds, wanted)))

        return jax.lax.scan(one_task, None, stacked, unroll=self._unroll)[1]

    def _filled(self, cotangents: Sequence[Any]) -> list[Tensor]:
        pairs = zip(self._outputs, cotangents, strict=True)
        return [jnp.zeros_like(o) if c is None else jnp.asarray(c, o.dtype) for o, c in pairs]


def differentiate(function: Callable[..., Any], sources: Sequence[Any]) -> tuple[Any, Any, Any]:
    changed: list[keras.Variable] = []

    def pure(values: list[Tensor]) -> tuple[Any, Any]:
        pairs = zip(sources, values, strict=True)
        with Transaction((s, v) for s, v in pairs if isinstance(s, keras.Variable)) as scope:
            outputs, extras = function(values)
            changed.extend(scope.changed.values())
            return list(outputs), (extras, [variable.value for variable in changed])

    values = [s.value if isinstance(s, keras.Variable) else s for s in sources]
    outputs, vjp, (extras, updates) = jax.vjp(pure, values, has_aux=True)
    for variable, value in zip(changed, updates, strict=True):
        variable.assign(value)
    return outputs, extras, _Pullback(vjp, outputs, unroll=_is_slow_in_loops(sources))


def _is_slow_in_loops(sources: Sequence[Any]) -> bool:
    """On a CPU, XLA runs convolutions many times slower inside a loop."""
    has_filters = any(isinstance(s, keras.Variable) and len(s.shape) > 2 for s in sources)
    return has_filters and jax.default_backend() == "cpu"


def repeatable(seed: Any, step: Any) -> Any:
    return contextlib.nullcontext()


def read_only(function: Callable[..., Any], variables: Sequence[Any]) -> Callable[..., Any]:
    @jax.jit
    def pure(values: list[Tensor], *arguments: Any) -> Any:
        with Transaction(zip(variables, values, strict=True)):
            return function(*arguments)

    return lambda *arguments: pure([variable.value for variable in variables], *arguments)


def dense(gradient: Tensor) -> Tensor:
    return gradient


stored_values = dense


def apply(
    optimizer: keras.Optimizer, gradients: list[Tensor], variables: list[Any], when: Tensor
) -> None:
    with Transaction() as step:
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            # Its `apply` assigns inside a `cond`, which JAX cannot trace.
            held = [*variables, *optimizer.variables]
            state, values = ([v.value for v in group] for group in (optimizer.variables, variables))
            values, state = optimizer.stateless_apply(state, gradients, values)
            for variable, value in zip(held, [*values, *state], strict=True):
                variable.assign(value)
        else:
            optimizer.apply(gradients, variables)
    step.commit(when)


class Trainer(keras.Model):
    """Runs the step as a pure function of the variables' values."""

    steps_per_execution: int

    @property
    def _takes_runs(self) -> bool:
        return keras.distribution.distribution() is None

    def _loops_well(self, has_streams: bool) -> bool:
        return self.jit_compile and not has_streams and not _is_slow_in_loops(self.weights)

    def _variable_scope(self) -> Any:
        return contextlib.nullcontext()

    def _sync(self) -> None:
        """During `fit`, the values live outside the variables."""
        self.state_sync()

    def train_step(self, state: Any, data: Any) -> tuple[Any, Any]:
        return self._pure_step(self._train_on, state, data, training=True)

    def test_step(self, state: Any, data: Any) -> tuple[Any, Any]:
        return self._pure_step(self._test_on, state, data, training=False)

    def _pure_step(
        self, step: Callable[..., None], state: Any, data: Any, training: bool
    ) -> tuple[Any, Any]:
        groups = [self.trainable_variables, self.non_trainable_variables, self.metrics_variables]
        if training:
            groups.insert(2, self.optimizer.variables)
        pairs = [
            p for g, values in zip(groups, state, strict=True) for p in zip(g, values, strict=True)
        ]
        with Transaction(pairs):
            step(*data[:2])
            return self._logs(training), tuple([v.value for v in group] for group in groups)

    def _run_stacked(self, state: Any, stacked: Any, used: Tensor) -> tuple[Any, Any]:
        training = len(state) == len(_STATE)
        step = self.train_step if training else self.test_step

        def advance(done: Tensor, state: Any) -> Any:
            return step(state, jax.tree.map(lambda array: array[done], stacked))[1]

        is_one = len(jax.tree.leaves(stacked)[0]) == 1
        state = advance(0, state) if is_one else jax.lax.fori_loop(0, used, advance, state)
        return self._pure_step(lambda: None, state, (), training)

    def _make_function(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        steps = self.steps_per_execution
        if self._plan and self._plan.arguments["steps_per_execution"] == "auto":
            self.steps_per_execution = 1  # Only `Runs` then hold several steps.
        by_keras = super()._make_function(step, *args, **kwargs)
        self.steps_per_execution = steps
        # A new function each time: JAX would reuse the trace of an equal bound method.
        run_stacked, run_rest = functools.partial(self._run_stacked), functools.partial(step)
        if self.jit_compile and not self.run_eagerly:
            run_stacked, run_rest = (jax.jit(f, donate_argnums=0) for f in (run_stacked, run_rest))

        def keeping_state(state: Any, iterator: Any) -> Any:
            try:
                given = next(iterator)
                if not isinstance(given, Run):
                    return by_keras(state, itertools.chain([given], iterator))
                if given.stacked:
                    logs, state = run_stacked(state, given.stacked, given.used)
                return run_rest(state, given.rest) if given.rest else (logs, state)
            except Exception:
                # Keras has emptied the variables by now, and would leave the model without weights.
                names = _STATE if len(state) == 4 else (*_STATE[:2], _STATE[3])
                self._jax_state = dict(zip(names, state, strict=False))
                self._jax_state_synced = False
                self.state_sync()
                raise

        return keeping_state

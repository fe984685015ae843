"""The JAX backend, where a step is a pure function of the variables' values."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras

from mtl_keras.sparse import is_sparse
from mtl_keras.training.backend.base import (
    Backend,
    ByTask,
    Cotangents,
    State,
    any_entry,
    of_task,
    stack_cotangents,
)
from mtl_keras.transaction import Transaction
from mtl_keras.types import Logs, Tensor


class _Pullback:
    def __init__(
        self, vjp: Callable[..., Any], outputs: list[Tensor], sources: list[Tensor], unroll: bool
    ) -> None:
        self._vjp, self._outputs, self._sources, self._unroll = vjp, outputs, sources, unroll

    def __call__(self, cotangents: Cotangents, wanted: Sequence[int]) -> list[Tensor | None]:
        (gradients,) = self._vjp(self._filled(cotangents))
        return [gradients[i] for i in wanted]

    def each(self, cotangents: Sequence[ByTask], tasks: int, wanted: Sequence[int]) -> list[Tensor]:
        stacked = list(map(stack_cotangents, cotangents))

        def write(task: Tensor, blocks: list[Tensor]) -> list[Tensor]:
            rows = zip(blocks, self(of_task(stacked, task), wanted), strict=True)
            return [block.at[task].set(jnp.ravel(row)) for block, row in rows]

        sources = (self._sources[i] for i in wanted)
        blocks = [jnp.full((tasks, s.size), any_entry(stacked, s.dtype)) for s in sources]
        return jax.lax.fori_loop(0, tasks, write, blocks, unroll=self._unroll)

    def _filled(self, cotangents: Cotangents) -> list[Tensor]:
        pairs = zip(self._outputs, cotangents, strict=True)
        return [jnp.zeros_like(o) if c is None else jnp.asarray(c, o.dtype) for o, c in pairs]


class Jax(Backend):
    def differentiate[Extras](
        self,
        function: Callable[[list[Tensor]], tuple[list[Tensor], Extras]],
        sources: Sequence[keras.Variable | Tensor],
    ) -> tuple[list[Tensor], Extras, _Pullback]:
        changed: list[keras.Variable] = []

        def pure(values: list[Tensor]) -> tuple[list[Tensor], Any]:
            pairs = zip(sources, values, strict=True)
            with Transaction((s, v) for s, v in pairs if isinstance(s, keras.Variable)) as scope:
                outputs, extras = function(values)
                changed.extend(v for v in scope.changed.values() if not v.trainable)
                return list(outputs), (extras, [variable.value for variable in changed])

        values = [s.value if isinstance(s, keras.Variable) else s for s in sources]
        outputs, vjp, (extras, updates) = jax.vjp(pure, values, has_aux=True)
        for variable, value in zip(changed, updates, strict=True):
            variable.assign(value)
        return outputs, extras, _Pullback(vjp, outputs, values, unroll=is_slow_in_loops(sources))

    def reassign(self, weight: keras.Variable, value: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Here Keras differentiates through the assignment, penalises its value, and drops it."""
        if weight.regularizer is None:
            return value, []
        return value, [weight.regularizer(value) - weight.regularizer(weight.value)]

    def dense(self, gradient: Tensor) -> Tensor:
        if not is_sparse(gradient):
            return gradient
        return jax.ops.segment_sum(gradient.values, gradient.indices, gradient.dense_shape[0])

    def apply(
        self,
        optimizer: keras.Optimizer,
        gradients: Sequence[Tensor | None],
        weights: Sequence[keras.Variable],
        when: Tensor,
    ) -> None:
        pairs = zip(gradients, weights, strict=True)
        filled = [jnp.zeros(w.shape, w.dtype) if g is None else self.dense(g) for g, w in pairs]
        with Transaction() as step:
            if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
                # Its `apply` assigns inside a `cond`, which JAX cannot trace.
                state, values = _values([optimizer.variables, weights])
                values, state = optimizer.stateless_apply(state, filled, values)
                for variable, value in _pairs([optimizer.variables, weights], [state, values]):
                    variable.assign(value)
            else:
                optimizer.apply(filled, weights)
        step.commit(when)

    def read_only(
        self, function: Callable[..., Any], variables: Sequence[keras.Variable]
    ) -> Callable[..., Any]:
        @jax.jit
        def pure(values: list[Tensor], *arguments: Any) -> Any:
            with Transaction(zip(variables, values, strict=True)):
                return function(*arguments)

        return lambda *arguments: pure([variable.value for variable in variables], *arguments)

    def run_step(self, step: Callable[[Any], Logs], state: State, *args: Any, **kwargs: Any) -> Any:
        groups = state()

        def pure(state: Any, data: Any) -> tuple[Logs, Any]:
            with Transaction(_pairs(groups, state)):
                return step(data), _values(groups)

        return pure(*args, **kwargs)

    def keeping_state(self, function: Callable[..., Any], state: State) -> Callable[..., Any]:
        def guarded(values: Any, iterator: Any) -> Any:
            try:
                return function(values, iterator)
            except Exception:
                # Keras has emptied the variables by now, and would leave the model without weights.
                for variable, value in _pairs(state(), values):
                    variable.assign(value)
                raise

        return guarded

    def sync(self, model: keras.Model) -> None:
        model.jax_state_sync()

    def make_global_seed(self) -> None:
        """On JAX, Keras refuses the global seed inside a step."""


def is_slow_in_loops(variables: Sequence[Any]) -> bool:
    """On a CPU, XLA runs convolutions many times slower inside a loop."""
    has_filters = any(isinstance(v, keras.Variable) and len(v.shape) > 2 for v in variables)
    return has_filters and jax.default_backend() == "cpu"


def _values(groups: Sequence[Sequence[keras.Variable]]) -> tuple[list[Tensor], ...]:
    return tuple([variable.value for variable in group] for group in groups)


def _pairs(
    groups: Sequence[Sequence[keras.Variable]], values: Sequence[Sequence[Tensor]]
) -> Iterator[tuple[keras.Variable, Tensor]]:
    for group, own in zip(groups, values, strict=True):
        yield from zip(group, own, strict=True)


backend = Jax()

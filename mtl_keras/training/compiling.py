"""`compile`, and the changes that a compiled model admits."""

from collections.abc import Callable, Mapping
from typing import Any

import keras

from mtl_keras import checks
from mtl_keras.balancers import Balancer
from mtl_keras.schedules import Schedule
from mtl_keras.training.backend import backend
from mtl_keras.training.compiled import Arguments, Compilation
from mtl_keras.training.steps import Steps


class Compiling(Steps):
    """The part of `MultiTaskModel` that makes its `Compilation` and keeps it up to date."""

    train_function: Callable[..., Any] | None
    test_function: Callable[..., Any] | None
    _is_loading = False

    def compile(
        self,
        optimizer: Any = "rmsprop",
        loss: Any = None,
        loss_weights: Any = None,
        metrics: Any = None,
        weighted_metrics: Any = None,
        run_eagerly: bool = False,
        steps_per_execution: int | str = "auto",
        jit_compile: bool | str = "auto",
        auto_scale_loss: bool = True,
        *,
        balancer: Any = None,
        task_optimizers: Mapping[str, Any] | None = None,
        schedule: Schedule | None = None,
        optimize: bool = True,
    ) -> None:
        """As `keras.Model.compile`. Dicts are by task and may be partial; lists follow `tasks`.

        Args:
            loss_weights: Fixed priorities, which multiply a balancer's. 0 leaves a task out.
            metrics: A task's entry replaces its default metrics. A flat list is for every task.
            steps_per_execution: "auto" runs many steps a call unless a callback watches batches.
            jit_compile: "auto" uses XLA where Keras does, and elsewhere for runs that it shortens.
            balancer: A balancer, its name, or a pair of a loss and a gradient balancer.
            task_optimizers: Optimizers for some tasks' own layers.
            schedule: One of `mtl.schedules`, to step on one task at a time.
            optimize: False takes the plain path, which defines the result: no fused layers,
                losses, metrics or optimizer, and Keras's own loop and defaults.

        Raises:
            ValueError: If an argument does not suit the tasks, or would have no effect.
        """
        arguments = Arguments(
            loss=loss,
            loss_weights=loss_weights,
            metrics=metrics,
            weighted_metrics=weighted_metrics,
            steps_per_execution=steps_per_execution,
            jit_compile=jit_compile,
            balancer=balancer,
            task_optimizers=task_optimizers,
            schedule=schedule,
            optimize=checks.one_of("optimize", optimize, [True, False]),
        )
        steps = 1 if steps_per_execution == "auto" else steps_per_execution
        checks.whole_number("steps_per_execution", steps)
        optimizer = keras.optimizers.get(optimizer)
        is_scaled = isinstance(optimizer, keras.optimizers.LossScaleOptimizer) or (
            auto_scale_loss and self.dtype_policy.name == "mixed_float16"
        )
        with backend.variable_scope(self):
            weights = self.trainable_weights
            compilation = Compilation(self.structure, weights, arguments, self.compilation)
            if not self._is_loading:  # A saved model always opens; `fit` then refuses.
                self._refuse_what_cannot_train(compilation)
            compilation.updates.build(optimizer, is_scaled)
            super().compile(
                optimizer,
                run_eagerly=run_eagerly,
                steps_per_execution=steps,
                jit_compile=jit_compile,
                auto_scale_loss=auto_scale_loss,
            )
        self.compilation = compilation

    @property
    def balancer(self) -> Any:
        """The balancer in use, a pair of them, or None."""
        found = self.compilation.balancing.all if self.compilation else ()
        return found if len(found) == 2 else next(iter(found), None)

    def use_balancer(self, balancer: Balancer) -> None:
        """Switches a balancer on until the next `compile`, keeping the optimizer's state."""
        with backend.variable_scope(self):
            self._compiled("use_balancer").set_balancer(balancer)
        self._retrace()

    def get_loss_weights(self) -> dict[str, float]:
        compilation = self._compiled("get_loss_weights")
        return dict(zip(compilation.names, compilation.loss_weights.numpy().tolist(), strict=True))

    def set_loss_weights(self, loss_weights: Mapping[str, float]) -> None:
        """Changes some tasks' fixed weights, also from a callback, with no recompile."""
        compilation = self._compiled("set_loss_weights")
        current = compilation.loss_weights
        current.assign(compilation.merge_loss_weights(loss_weights, current.numpy()))

    def prepare(self, method: str, with_optimizer: bool = False) -> Compilation:
        """Catches up with layers that were frozen or unfrozen, before `method` runs steps."""
        compilation, weights = self._compiled(method), self.trainable_weights
        self._refuse_what_cannot_train(compilation)
        backend.make_global_seed()
        with backend.variable_scope(self):
            if list(map(id, weights)) != list(map(id, compilation.updates.weights)):
                compilation.arrange(weights)
                self._retrace()
            if with_optimizer and not self.optimizer.built:
                self.optimizer.build(weights)
        return compilation

    def _refuse_what_cannot_train(self, compilation: Compilation) -> None:
        self._refuse_ignored_overrides()
        compilation.refuse_idle_arguments()
        compilation.objective.refuse_negative_predictions()

    def _retrace(self) -> None:
        self.train_function = self.test_function = self.predict_function = None

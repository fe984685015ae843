"""`compile`, `fit` and `evaluate`, by task name."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras

from mtl_keras import checks
from mtl_keras.balancers import Balancer
from mtl_keras.schedules import Schedule
from mtl_keras.training import pacing, step
from mtl_keras.training.backend import backend
from mtl_keras.training.feeds import Feed, count_rows
from mtl_keras.training.labels import LabelReader, Packed
from mtl_keras.training.plan import Plan
from mtl_keras.training.structure import Structure
from mtl_keras.training.supervisor import (
    Supervisor,
    direct_monitors,
    fit_scales,
    mend_backups,
    report_faults,
    require_labels,
)
from mtl_keras.types import Tensor


class Fitting(backend.Trainer):
    """The training half of `MultiTaskModel`."""

    _structure: Structure
    _plan: Plan | None = None
    steps_per_execution: int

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
    ) -> None:
        """As `keras.Model.compile`. Dicts are by task and may be partial; lists follow `tasks`.

        Args:
            loss_weights: Fixed priorities, which multiply a balancer's. 0 leaves a task out.
            metrics: A task's entry replaces its default metrics. A flat list is for every task.
            steps_per_execution: "auto" runs many steps a call unless a callback watches batches.
            jit_compile: "auto" uses XLA where it is faster.
            balancer: A balancer, its name, or a pair of a loss and a gradient balancer.
            task_optimizers: Optimizers for some tasks' own layers.
            schedule: One of `mtl.schedules`, to step on one task at a time.
        """
        arguments = {
            "loss": loss,
            "loss_weights": loss_weights,
            "metrics": metrics,
            "weighted_metrics": weighted_metrics,
            "steps_per_execution": steps_per_execution,
            "jit_compile": jit_compile,
            "balancer": balancer,
            "task_optimizers": task_optimizers,
            "schedule": schedule,
        }
        steps = 1 if steps_per_execution == "auto" else steps_per_execution
        checks.whole_number("steps_per_execution", steps)
        optimizer = keras.optimizers.get(optimizer)
        is_scaled = isinstance(optimizer, keras.optimizers.LossScaleOptimizer) or (
            auto_scale_loss and self.dtype_policy.name == "mixed_float16"
        )
        with self._variable_scope():
            plan = Plan(self._structure, self.trainable_weights, arguments, self._plan)
            plan.updates.build(optimizer, is_scaled)
            super().compile(
                optimizer,
                run_eagerly=run_eagerly,
                steps_per_execution=steps,
                jit_compile=jit_compile,
                auto_scale_loss=auto_scale_loss,
            )
        self._plan = plan

    @property
    def balancer(self) -> Any:
        """The balancer in use, a pair of them, or None."""
        found = self._plan.balancing.all if self._plan else ()
        return found if len(found) == 2 else next(iter(found), None)

    def use_balancer(self, balancer: Balancer) -> None:
        """Switches a balancer on until the next `compile`, keeping the optimizer's state."""
        with self._variable_scope():
            self._compiled("use_balancer").set_balancer(balancer)
        self._retrace()

    def get_loss_weights(self) -> dict[str, float]:
        plan = self._compiled("get_loss_weights")
        return dict(zip(plan.names, plan.loss_weights.numpy().tolist(), strict=True))

    def set_loss_weights(self, loss_weights: Mapping[str, float]) -> None:
        """Changes some tasks' fixed weights, also from a callback, with no recompile."""
        plan = self._compiled("set_loss_weights")
        plan.loss_weights.assign(plan.merge_loss_weights(loss_weights, plan.loss_weights.numpy()))

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: Any = "auto",
        callbacks: Any = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool = True,
        class_weight: Any = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: Any = 1,
    ) -> keras.callbacks.History:
        """As `keras.Model.fit`, with `y`, `sample_weight` and `class_weight` by task."""
        plan = self._ready("fit", training=True)
        for data in (x, validation_data):
            if (
                isinstance(data, Iterator)
                and epochs - initial_epoch > 1
                and not (steps_per_epoch if data is x else validation_steps)
            ):
                raise ValueError(
                    f"An iterator is used up after one epoch, but `epochs` is {epochs}. Pass a "
                    "PyDataset or tf.data.Dataset; for a table, a function that returns the "
                    "chunks; or, if it is endless, `steps_per_epoch` and `validation_steps`."
                )
        feed = self._feed(x, y, sample_weight, class_weight, batch_size, shuffle)
        feeds = [feed]
        if validation_data is not None:
            val_x, val_y, weights = keras.utils.unpack_x_y_sample_weight(validation_data)
            feeds.append(
                self._feed(val_x, val_y, weights, None, validation_batch_size or batch_size)
            )
        elif validation_split:
            if feed.is_stream:
                raise ValueError(
                    f"`validation_split` needs arrays, but `x` is a {type(x).__name__}. "
                    "Pass `validation_data`."
                )
            # Class weights are for training only.
            plain = feed if class_weight is None else self._feed(x, y, sample_weight)
            feeds.append(plain.split(validation_split)[1])
            feeds[0] = feed = feed.split(validation_split)[0]
        if not feed.is_stream:
            require_labels(plan, feed.y)

        limits = (steps_per_epoch, validation_steps)
        if self._takes_runs:
            feed.hold_in_runs(batch_size, steps_per_epoch, shuffle)
            for held_out in feeds[1:]:
                held_out.hold_in_runs(validation_batch_size or batch_size, validation_steps)
        with self._running(feeds, callbacks, verbose, limits) as running, self._scaled(feed):
            direct_monitors(plan, running)
            mend_backups(running)
            return super().fit(
                *feed.for_keras,
                batch_size=batch_size,
                epochs=epochs,
                verbose=verbose,
                callbacks=[Supervisor(plan, feed.is_stream, not steps_per_epoch), *running],
                validation_data=feeds[1].for_keras if feeds[1:] else None,
                shuffle=shuffle and (not feed.is_stream or isinstance(x, keras.utils.PyDataset)),
                initial_epoch=initial_epoch,
                steps_per_epoch=steps_per_epoch,
                validation_steps=validation_steps,
                validation_batch_size=validation_batch_size,
                validation_freq=validation_freq,
            )

    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        verbose: Any = "auto",
        sample_weight: Any = None,
        steps: int | None = None,
        callbacks: Any = None,
        return_dict: bool = False,
        **kwargs: Any,
    ) -> Any:
        """As `keras.Model.evaluate`. A list of results is in the order of `metrics_names`."""
        run = functools.partial(
            super().evaluate, batch_size=batch_size, verbose=verbose, steps=steps, return_dict=True
        )
        if kwargs:  # `fit` is validating, on data that it has packed already.
            return run(x, y, callbacks=callbacks, **kwargs)
        self._ready("evaluate")
        feed = self._feed(x, y, sample_weight, batch_size=batch_size)
        if self._takes_runs:
            feed.hold_in_runs(batch_size, steps)
        with self._running([feed], callbacks, verbose, [steps]) as running:
            return self._results(run(*feed.for_keras, callbacks=running), return_dict)

    def train_on_batch(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        class_weight: Any = None,
        return_dict: bool = False,
    ) -> Any:
        plan = self._ready("train_on_batch", training=True)
        feed = self._feed(x, y, sample_weight, class_weight)
        with self._scaled(feed):
            logs = super().train_on_batch(feed.x, feed.y, return_dict=True)
        report_faults(plan)
        return self._results(logs, return_dict)

    def test_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, return_dict: bool = False
    ) -> Any:
        self._ready("test_on_batch")
        feed = self._feed(x, y, sample_weight)
        return self._results(super().test_on_batch(feed.x, feed.y, return_dict=True), return_dict)

    @property
    def metrics(self) -> list[keras.metrics.Metric]:
        return self._plan.scoreboard.trackers if self._plan else []

    @property
    def metrics_names(self) -> list[str]:
        return list(self._plan.scoreboard.directions) if self._plan else []

    def get_metrics_result(self) -> dict[str, Any]:
        logs = self._compiled("get_metrics_result").scoreboard.logs(with_weights=False)
        return {key: keras.ops.convert_to_numpy(value).tolist() for key, value in logs.items()}

    # What the backend's Trainer calls.

    def _train_on(self, x: Any, packed: Packed) -> None:
        assert self._plan
        step.train_step(self._plan, self.optimizer, self._flat_inputs(x), packed)

    def _test_on(self, x: Any, packed: Packed) -> None:
        assert self._plan
        step.test_step(self._plan, self._flat_inputs(x), packed)

    def _logs(self, training: bool) -> dict[str, Tensor]:
        assert self._plan
        return self._plan.scoreboard.logs(with_weights=training and bool(self._plan.balancing.all))

    def _wants_xla(self) -> bool:
        assert self._plan
        is_auto = self._plan.arguments["jit_compile"] == "auto"
        return self.jit_compile or (is_auto and pacing.suits_xla(self._plan, self.optimizer))

    def _get_metrics_result_or_logs(self, logs: Mapping[str, Any]) -> dict[str, Any]:
        """The step's logs are the running figures already; backends only lose their order."""
        return {key: logs[key] for key in self.metrics_names if key in logs} | dict(logs)

    def _standardize_inputs(self, inputs: Any) -> list[Tensor]:
        """Keras reads a lone input from a dict by name, but warns about it."""
        lone = self._inputs_struct
        if (
            isinstance(inputs, Mapping)
            and isinstance(lone, keras.KerasTensor)
            and lone.name in inputs
        ):
            inputs = inputs[lone.name]
        return super()._standardize_inputs(inputs)

    def _flat_inputs(self, x: Any) -> list[Tensor]:
        flat = self._standardize_inputs(x)
        self._assert_input_compatibility(keras.tree.pack_sequence_as(self._inputs_struct, flat))
        return flat

    def _results(self, logs: Mapping[str, Any], as_dict: bool) -> Any:
        ordered = self._get_metrics_result_or_logs(logs)
        return ordered if as_dict else list(ordered.values())

    def _compiled(self, method: str) -> Plan:
        if self._plan is None:
            raise ValueError(f"Call `compile` before `{method}`.")
        self._sync()
        return self._plan

    def _ready(self, method: str, training: bool = False) -> Plan:
        plan, weights = self._compiled(method), self.trainable_weights
        if list(map(id, weights)) != list(map(id, plan.weights)):
            with self._variable_scope():
                plan.arrange(weights)
            self._retrace()
        if training and not self.optimizer.built:
            with self._variable_scope():
                self.optimizer.build(weights)
        return plan

    def _retrace(self) -> None:
        self.train_function = self.test_function = self.predict_function = None

    def _feed(
        self,
        x: Any,
        y: Any,
        sample_weight: Any,
        class_weight: Any = None,
        batch_size: int | None = None,
        shuffle: bool = False,
    ) -> Feed:
        assert self._plan
        read = functools.partial(self._read, self._plan.label_reader(class_weight))
        cutting = (batch_size or 32, shuffle) if self._structure.table_readers else None
        return Feed(x, y, sample_weight, read, cutting)

    def _read(self, reader: LabelReader, x: Any, y: Any, sample_weight: Any) -> tuple[Any, Packed]:
        x, y = self._structure.read_inputs(x, y)
        return x, reader.read(y, sample_weight, count_rows(x))

    @contextlib.contextmanager
    def _scaled(self, feed: Feed) -> Iterator[None]:
        """Fits the target scales, and forgets them again if training never starts."""
        assert self._plan
        scales, steps = fit_scales(self._plan, feed), int(self._plan.steps.numpy())
        try:
            yield
        except Exception:
            if self._compiled("fit").steps.numpy() == steps:
                for scale in scales:
                    scale.forget()
            raise

    @contextlib.contextmanager
    def _running(
        self, feeds: Sequence[Feed], callbacks: Any, verbose: Any, limits: Sequence[int | None]
    ) -> Iterator[list[keras.callbacks.Callback]]:
        """Sets the pace for one `fit` or `evaluate`, and yields its callbacks."""
        assert self._plan
        callbacks = keras.tree.flatten(getattr(callbacks, "callbacks", callbacks) or [])
        before = self.steps_per_execution
        runs = [feed.runs for feed in feeds if feed.runs]
        if self._plan.arguments["steps_per_execution"] == "auto":
            # With no known end, the bar would count whole calls as if they were full.
            countable = not verbose or limits[0] or feeds[0].has_known_length
            can_loop = self._loops_well(has_streams=len(runs) < len(feeds))
            most = (
                pacing.MOST_STEPS_A_CALL if countable and can_loop and not self.run_eagerly else 1
            )
            most = min([most, *(held.most_steps for held in runs)])
            self.steps_per_execution = pacing.steps_per_call(callbacks, most, limits)
        for feed in feeds:
            feed.set_steps_a_run(self.steps_per_execution)
        if verbose and not any(isinstance(c, keras.callbacks.ProgbarLogger) for c in callbacks):
            callbacks.append(pacing.ProgressBar())
        try:
            yield callbacks
        except Exception:
            for feed in feeds:
                if feed.error:
                    raise feed.error from None
            raise
        finally:
            self.steps_per_execution = before

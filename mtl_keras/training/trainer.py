"""`fit` and `evaluate`, by task name."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras

from mtl_keras.training.backend import backend
from mtl_keras.training.compiling import Compiling
from mtl_keras.training.data.base import Source
from mtl_keras.training.data.inputs import count_rows
from mtl_keras.training.data.reader import Reader
from mtl_keras.training.data.sources import Arrays, source_of
from mtl_keras.training.fast import settings
from mtl_keras.training.fast.batches import Batches
from mtl_keras.training.fast.loop import Loop, Phase, loop_for
from mtl_keras.training.label_watch import LabelWatch, note_batch
from mtl_keras.training.monitors import Monitors
from mtl_keras.training.objective.label_checks import require_labels
from mtl_keras.training.progress import ProgressBar
from mtl_keras.training.starting import started
from mtl_keras.training.supervisor import Supervisor, mend_backups


class Trainer(Compiling):
    """The part of `MultiTaskModel` that checks the data and starts Keras's loop."""

    steps_per_execution: int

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
        """As `keras.Model.fit`, with `y`, `sample_weight` and `class_weight` by task.

        Args:
            y: Where each task has one label a row, it may also be an array shaped (rows, tasks).
            class_weight: "balanced", for all tasks or as one's entry, weighs each class by the
                inverse of its share of the training labels.
            sample_weight: For a table, it may name a column.
        """
        compilation, callbacks = self.prepare("fit", with_optimizer=True), _as_list(callbacks)
        for data, limit in ((x, steps_per_epoch), (validation_data, validation_steps)):
            if isinstance(data, Iterator) and epochs - initial_epoch > 1 and not limit:
                raise ValueError(
                    f"An iterator is used up after one epoch, but `epochs` is {epochs}. Pass a "
                    "PyDataset or tf.data.Dataset; for a table, a function that returns the "
                    "chunks; or, if it is endless, `steps_per_epoch` and `validation_steps`."
                )
        reader = functools.partial(compilation.reader, in_training=True)
        train = self._source("x", (x, y, sample_weight), reader(class_weight), batch_size, shuffle)
        held_out, validation_batch_size = None, validation_batch_size or batch_size
        if validation_data is not None:
            held_out = self._source(
                "validation_data", validation_data, reader(), validation_batch_size
            )
        elif validation_split:
            if not isinstance(train, Arrays):
                raise ValueError(
                    f"`validation_split` needs arrays, but `x` is a {type(x).__name__}. "
                    "Pass `validation_data`."
                )
            # Class weights are for training only.
            train, held_out = train.split(validation_split, reader() if class_weight else None)

        monitors = Monitors(compilation, callbacks)
        watch = LabelWatch(compilation, train, held_out, whole_epochs=not steps_per_epoch)
        if isinstance(train, Arrays):
            require_labels(compilation.trained_terms, train.labels)
        if isinstance(held_out, Arrays):
            monitors.check_validation_labels(held_out.labels)
        mend_backups(callbacks)
        supervisor = Supervisor(compilation, not isinstance(train, Arrays), not steps_per_epoch)
        phases = [Phase(train, batch_size, steps_per_epoch, shuffle, training=True)]
        if held_out is not None:
            phases.append(Phase(held_out, validation_batch_size, validation_steps))
        steps = steps_per_epoch and steps_per_epoch * max(epochs - initial_epoch, 1)
        self._plan_xla(phases[0].rows, (epochs - initial_epoch) * phases[0].steps_an_epoch)
        with started(self, train, steps), self._running(phases, callbacks, verbose) as given:
            (inputs, labels, weights), *validation = given
            return super().fit(
                inputs,
                labels,
                sample_weight=weights,
                batch_size=batch_size,
                epochs=epochs,
                verbose=verbose,
                callbacks=[watch, supervisor, monitors, *callbacks],
                validation_data=validation[0] if validation else None,
                shuffle=shuffle if isinstance(train, Arrays) else False,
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
        if kwargs:  # `fit` is validating, on data that it has read already.
            return run(x, y, sample_weight=sample_weight, callbacks=callbacks, **kwargs)
        # On JAX, Keras would build the optimizer anyway, and use up a batch to do so.
        compilation = self.prepare("evaluate", with_optimizer=keras.backend.backend() == "jax")
        source = self._source("x", (x, y, sample_weight), compilation.reader(), batch_size)
        callbacks = _as_list(callbacks)
        with self._running([Phase(source, batch_size, steps)], callbacks, verbose) as given:
            ((x, y, sample_weight),) = given
            logs = run(x, y, sample_weight=sample_weight, callbacks=callbacks)
        return self._results(logs, return_dict)

    def train_on_batch(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        class_weight: Any = None,
        return_dict: bool = False,
    ) -> Any:
        compilation = self.prepare("train_on_batch", with_optimizer=True)
        reader = compilation.reader(class_weight, in_training=True)
        source = self._source("x", (x, y, sample_weight), reader)
        self._plan_xla(count_rows(source.for_keras[0]), 1)
        with started(self, source):
            logs = super().train_on_batch(*source.for_keras, return_dict=True)
        note_batch(compilation, source)
        compilation.report_faults()
        return self._results(logs, return_dict)

    def test_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, return_dict: bool = False
    ) -> Any:
        source = self._source("x", (x, y, sample_weight), self.prepare("test_on_batch").reader())
        logs = super().test_on_batch(*source.for_keras, return_dict=True)
        return self._results(logs, return_dict)

    def make_train_function(self, force: bool = False) -> None:
        if force or self.train_function is None:
            with self._steps_a_call(1):
                super().make_train_function(force=True)
            self.train_function = self._around(self.train_function, training=True)

    def make_test_function(self, force: bool = False) -> None:
        if force or self.test_function is None:
            with self._steps_a_call(1):
                super().make_test_function(force=True)
            self.test_function = self._around(self.test_function, training=False)

    def _predict(
        self, x: Any, batch_size: int | None, verbose: Any, steps: int | None, callbacks: Any
    ) -> Any:
        with self._steps_a_call(1):  # A callback may call this in the middle of `fit`.
            if self.compilation is None or self.compilation.arguments.optimize:
                is_ours = not (self._overrides("call") or self._overrides("predict_step"))
                if steps is None and is_ours and not callbacks:
                    batch_size = settings.rows_to_predict(self.structure.graph, batch_size)
                if loop_for(self).takes_super_batches and self.steps_per_execution == 1:
                    x = Batches((x,), batch_size, steps) if Batches.can_hold(x) else x
            return super().predict(x, batch_size, verbose, steps, callbacks)

    # Reading the data.

    def _source(
        self,
        argument: str,
        data: Any,
        reader: Reader,
        batch_size: int | None = None,
        shuffle: bool = False,
    ) -> Source:
        compilation = self._compiled("fit")
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        source = source_of(x, y, sample_weight, reader, batch_size, shuffle)
        compilation.require_finite(source, argument)
        return source

    # Keras's loop, or the compiled one in its place.

    def _loop(self) -> Loop | None:
        """The compiled loop leaves out the logs of most steps, so it cannot run a subclass's."""
        is_ours = not (self._overrides("train_step") or self._overrides("test_step"))
        optimizes = self.compilation and self.compilation.arguments.optimize
        return loop_for(self) if optimizes and is_ours else None

    def _around(self, by_keras: Any, training: bool) -> Callable[..., Any]:
        state = self._train_state if training else self._test_state
        if (loop := self._loop()) is None:
            return backend.keeping_state(by_keras, state)
        step, logs = self._train_on if training else self._test_on, lambda: self._logs(training)
        compilation = self._compiled("fit")
        suits_xla = functools.cache(lambda: training and self._suits_xla(loop))

        def xla() -> bool:
            return not self.run_eagerly and (
                self.jit_compile or (compilation.xla_pays and suits_xla())
            )

        return backend.keeping_state(loop.function(step, logs, state, by_keras, xla), state)

    def _plan_xla(self, rows: int | None, steps: float) -> None:
        """Counts earlier steps too, so that a resumed run and a loop of calls are long runs."""
        compilation = self._compiled("fit")
        if not compilation.xla_pays:
            steps += int(compilation.steps.numpy())
            compilation.xla_pays = settings.xla_pays(compilation.step, rows, steps)

    def _suits_xla(self, loop: Loop) -> bool:
        compilation = self._compiled("fit")
        if compilation.arguments.jit_compile != "auto" or not loop.takes_super_batches:
            return False
        optimizers = [self.optimizer, *compilation.updates.task_optimizers.values()]
        losses = [term.loss.source for term in compilation.objective.terms]
        others = [*optimizers, *compilation.balancing.all, *losses, *self.metrics]
        others += compilation.objective.tasks
        return settings.suits_xla(self, self.structure.graph, others)

    @contextlib.contextmanager
    def _running(
        self, phases: Sequence[Phase], callbacks: list[keras.callbacks.Callback], verbose: Any
    ) -> Iterator[list[tuple[Any, Any, Any]]]:
        """Yields what to pass to Keras for each phase of one `fit` or `evaluate`."""
        if loop := self._loop():
            asked = None if self._chooses_steps() else self.steps_per_execution
            steps, given = loop.plan(phases, callbacks, asked, verbose, self._compiled("fit").step)
        else:
            steps, given = 1, [phase.source.for_keras for phase in phases]
        if verbose and not any(isinstance(c, keras.callbacks.ProgbarLogger) for c in callbacks):
            callbacks.append(ProgressBar(self._compiled("fit").logbook))
        try:
            with self._steps_a_call(steps):
                yield given
        except Exception:
            for error in filter(None, (phase.source.reader.error for phase in phases)):
                raise error from None
            raise

    @contextlib.contextmanager
    def _steps_a_call(self, steps: int) -> Iterator[None]:
        """Keras counts batches by `steps_per_execution`. A number of the user's is left alone."""
        before = self.steps_per_execution
        if self._chooses_steps():
            self.steps_per_execution = steps
        try:
            yield
        finally:
            self.steps_per_execution = before

    def _chooses_steps(self) -> bool:
        return bool(self.compilation and self.compilation.arguments.steps_per_execution == "auto")

    def _final_logs(self, logs: Mapping[str, Any]) -> dict[str, Any]:
        return self._results(logs if self._loop() else self._refreshed(logs), as_dict=True)

    def _results(self, logs: Mapping[str, Any], as_dict: bool) -> Any:
        """Backends sort the keys."""
        logbook = self._compiled("evaluate").logbook
        logs, names = logbook.completed(logs), self.metrics_names
        ordered = {key: logs[key] for key in names if key in logs} | logs
        left_out = logbook.means.keys() - names
        return ordered if as_dict else [v for key, v in ordered.items() if key not in left_out]


def _as_list(callbacks: Any) -> list[keras.callbacks.Callback]:
    return keras.tree.flatten(getattr(callbacks, "callbacks", callbacks) or [])

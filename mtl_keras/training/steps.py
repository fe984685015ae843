"""`train_step` and `test_step`, and the logs that they return."""

from collections.abc import Mapping
from typing import Any, NoReturn

import keras
from keras import ops

from mtl_keras import devices, keras_internals
from mtl_keras.training.backend import backend
from mtl_keras.training.compiled import Compilation
from mtl_keras.training.step.step import Data
from mtl_keras.training.structure import Structure
from mtl_keras.types import Logs

_NOT_RUN = ("call", "compute_loss", "compute_metrics")


class Steps(keras_internals.Model):
    """The part of `MultiTaskModel` that Keras's loop calls."""

    structure: Structure
    compilation: Compilation | None = None

    def train_step(self, *args: Any, **kwargs: Any) -> Any:
        """Trains on one batch. A subclass may override it and call `super()`, as in Keras.

        It takes `data`, and returns the logs; on JAX it takes `state` and `data`, and returns the
        logs and the new state. `data` is `(x, y)` or `(x, y, sample_weight)`, where the last two
        are dicts by task of float32 tensors. `y` has class ids for classes, and NaN for "no label".
        """

        def step(data: Any) -> Logs:
            self._train_on(data)
            return self._logs(training=True)

        return backend.run_step(step, self._train_state, *args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        """Evaluates one batch. Its arguments and result are as for `train_step`."""

        def step(data: Any) -> Logs:
            self._test_on(data)
            return self._logs(training=False)

        return backend.run_step(step, self._test_state, *args, **kwargs)

    def compute_loss(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Not available, since each task's loss is kept apart for the balancer."""
        raise NotImplementedError(_not_available("compute_loss"))

    def compute_metrics(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Not available, since the step updates the metrics itself."""
        raise NotImplementedError(_not_available("compute_metrics"))

    @property
    def metrics(self) -> list[keras.Metric]:
        return (self.compilation.logbook.trackers if self.compilation else []) + self._own_metrics()

    @property
    def metrics_names(self) -> list[str]:
        """The order of the list that `evaluate` returns. The means over tasks are not in it."""
        logbook = self.compilation.logbook if self.compilation else None
        names = [key for key in logbook.modes if key not in logbook.means] if logbook else []
        return names + [metric.name for metric in self._own_metrics()]

    def get_metrics_result(self) -> dict[str, Any]:
        logbook = self._compiled("get_metrics_result").logbook
        logs = self._logs(training=False)
        return logbook.completed({k: ops.convert_to_numpy(v).tolist() for k, v in logs.items()})

    def _train_on(self, data: Any) -> None:
        assert self.compilation
        self.compilation.step.train(self.as_data(data), self.optimizer)

    def _test_on(self, data: Any) -> None:
        assert self.compilation
        self.compilation.step.test(self.as_data(data))

    def as_data(self, data: Any) -> Data:
        """A step's `data` as flat inputs, and float32 labels and weights."""
        assert self.compilation
        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        names = self.compilation.names
        is_by_task = isinstance(y, Mapping) and all(name in y for name in names)
        if not (is_by_task and isinstance(weights, Mapping | None)):
            raise ValueError(
                f"In a step's `data`, `y` must be a dict with the keys {names}, and "
                f"`sample_weight` a dict by task or None. Received: {y!r} and {weights!r}."
            )
        labels, weights = (
            {name: ops.convert_to_tensor(own, "float32") for name, own in by_task.items()}
            for by_task in (y, weights or {})
        )
        return Data(self.flat_inputs(x), labels, weights)

    def _train_state(self) -> list[list[keras.Variable]]:
        weights, others, metrics = self._test_state()
        return [weights, others, self.optimizer.variables, metrics]

    def _test_state(self) -> list[list[keras.Variable]]:
        return [self.trainable_variables, self.non_trainable_variables, self.metrics_variables]

    def _own_metrics(self) -> list[keras.Metric]:
        """Those of the layers and of a subclass. Keras lists its own tracker of the loss first."""
        return super().metrics[1:] if self.compiled else super().metrics

    def _logs(self, training: bool) -> Logs:
        assert self.compilation
        logs = self.compilation.logbook.logs(training and bool(self.compilation.balancing.all))
        for metric in self._own_metrics():
            result = metric.result()
            logs.update(result if isinstance(result, Mapping) else {metric.name: result})
        return logs

    def _refreshed(self, logs: Mapping[str, Any]) -> dict[str, Any]:
        """The last step's logs, with the figures that are tracked as they stand now.

        As in Keras, a step that adds keys is believed, unless it saw only one device's rows.
        """
        current = self._logs(training=True)
        if logs.keys() <= current.keys() or devices.is_distributed(self):
            return {key: current.get(key, value) for key, value in logs.items()}
        return dict(logs)

    def _compiled(self, method: str) -> Compilation:
        if self.compilation is None:
            raise ValueError(f"Call `compile` before `{method}`.")
        backend.sync(self)
        return self.compilation

    def _overrides(self, method: str) -> bool:
        return getattr(getattr(self, method), "__func__", None) is not getattr(Steps, method)

    def _refuse_ignored_overrides(self) -> None:
        for method in filter(self._overrides, _NOT_RUN):
            raise ValueError(
                f"{type(self).__name__} overrides `{method}`, which MultiTaskModel never runs in "
                "training: its step runs the layers, losses and metrics task by task. Move that "
                "code into a layer, a loss or a metric, or override `train_step` and `test_step`."
            )
        if self.activity_regularizer is not None:
            raise ValueError(
                "MultiTaskModel takes no `activity_regularizer`. Give it to the output layers."
            )


def _not_available(method: str) -> str:
    return (
        f"MultiTaskModel has no `{method}`: its step runs the losses and metrics task by task. "
        "In a step of your own, call `super().train_step` or `super().test_step`."
    )

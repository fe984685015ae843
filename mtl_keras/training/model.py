"""The model that every builder returns."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import keras
import numpy as np

from mtl_keras import checks
from mtl_keras.saving import register
from mtl_keras.tasks import Task, conditions
from mtl_keras.ties import Tie
from mtl_keras.training import pacing, probes
from mtl_keras.training.chunks import is_chunked
from mtl_keras.training.exporting import export
from mtl_keras.training.graph import ancestors
from mtl_keras.training.runs import Batches
from mtl_keras.training.sharing import Sharing
from mtl_keras.training.stored import FORMAT_VERSION, Stored
from mtl_keras.training.structure import Structure, name_outputs
from mtl_keras.types import Tensor


@register
class MultiTaskModel(Stored):
    """A functional `keras.Model` that trains several tasks by name, under any balancer.

    Args:
        inputs: As for `keras.Model`.
        outputs: Final predictions: a dict by task name, or a list named by its layers.
        tasks: What each output is. Without them, losses come from `compile`, as in Keras.
        representation: The tensor, or list of them, that `representation()` returns. By default,
            the last ones that several tasks use.
        ties: `mtl.Tie` penalties between layers.
        other_tasks: Tasks that are not outputs, but whose labels may be needed for `given`.

    Example:
        >>> tasks = [mtl.Task.binary("click"), mtl.Task.regression("spend")]
        >>> x = keras.Input((8,))
        >>> shared = keras.layers.Dense(16, activation="relu")(x)
        >>> model = mtl.MultiTaskModel(x, [task.head(shared) for task in tasks], tasks)
        >>> model.predict(np.ones((5, 8)), verbose=0)["click"].shape
        (5, 1)
    """

    # Keras reloads a functional subclass only if its signature has this form.
    def __init__(
        self,
        inputs: Any,
        outputs: Any,
        tasks: Sequence[Task] | None = None,
        *args: Any,
        representation: Any = None,
        ties: Sequence[Tie] = (),
        other_tasks: Sequence[Task] = (),
        **kwargs: Any,
    ) -> None:
        outputs, tasks = name_outputs(outputs, tasks, other_tasks)
        super().__init__(inputs, outputs, *args, **kwargs)
        if isinstance(representation, keras.KerasTensor):
            representation = [representation]
        # Keras copies the graph when `inputs` are not `keras.Input`s.
        outputs = {name: self.output[name] for name in outputs}
        self._structure = Structure(self, outputs, tasks, other_tasks, representation or (), ties)

    @property
    def tasks(self) -> list[Task]:
        return list(self._structure.tasks)

    @property
    def shared_weights(self) -> list[keras.Variable]:
        """The trainable weights that more than one task trains."""
        structure = self._structure
        reads = [[structure.graph.value_of(structure.outputs[t.name])] for t in self.tasks]
        marked = [structure.graph.value_of(symbol) for symbol in structure.representation]
        return (
            self._plan.sharing if self._plan else Sharing(structure.graph, reads, marked)
        ).shared_weights

    @property
    def losses(self) -> list[Tensor]:
        return super().losses + [group.penalty() for group in self._structure.tied]

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: Any = "auto",
        steps: int | None = None,
        callbacks: Any = None,
    ) -> dict[str, np.ndarray]:
        """As `keras.Model.predict`. Returns probabilities, or values in the targets' units."""
        if batch_size is None and steps is None and not callbacks:
            batch_size = pacing.rows_to_predict(self)
        options = (batch_size, verbose, steps, callbacks)
        if self._structure.table_readers and is_chunked(x):
            parts = [
                self.predict(chunk, *options) for chunk in (x() if callable(x) else x) if len(chunk)
            ]
            return {
                name: np.concatenate([part[name] for part in parts])
                for name in self._structure.outputs
            }
        running = self.steps_per_execution
        if self._plan and self._plan.arguments["steps_per_execution"] == "auto":
            self.steps_per_execution = 1  # A callback may call this in the middle of `fit`.
        try:
            x = self._structure.read_inputs(x)[0]
            if self._takes_runs and self.steps_per_execution == 1 and Batches.can_hold(x):
                x = Batches((x,), batch_size, steps)
            predictions = super().predict(x, *options)
        finally:
            self.steps_per_execution = running
        return {name: predictions[name] for name in self._structure.outputs}

    def predict_on_batch(self, x: Any) -> dict[str, np.ndarray]:
        predictions = super().predict_on_batch(self._structure.read_inputs(x)[0])
        return {name: predictions[name] for name in self._structure.outputs}

    def select(self, names: Sequence[str]) -> "MultiTaskModel":
        """An uncompiled model of these tasks only, on the same weights."""
        structure = self._structure
        names = [names] if isinstance(names, str) else list(names)
        by_name = {task.name: task for task in (*structure.tasks, *structure.other_tasks)}
        checks.task_names("names", names, list(structure.outputs))
        if not names:
            raise ValueError(f"`names` is empty. Choose from {list(structure.outputs)}.")
        tasks = [by_name.get(name, Task(name, "custom")) for name in names]
        tasks = [
            task
            if all(given.name in names for given in conditions(task, by_name))
            else dataclasses.replace(task, entire_space=False)
            for task in tasks
        ]
        outputs = {name: structure.outputs[name] for name in names}
        kept = ancestors(map(structure.outer_graph.value_of, outputs.values()))
        layers = {value.step.operation.name for value in kept if value.step}
        ties = [
            Tie(tied, tie.penalty, tie.strength)
            for tie in structure.ties
            if len(tied := [name for name in tie.layers if name in layers]) > 1
        ]
        selected = MultiTaskModel(
            probes.inputs_behind(self, list(outputs.values())),
            outputs,
            tasks,
            representation=[
                s for s in structure.representation if structure.outer_graph.value_of(s) in kept
            ],
            ties=ties,
            other_tasks=[task for name, task in by_name.items() if name not in names],
            name=self.name,
        )
        selected._structure.scales = {n: s for n, s in structure.scales.items() if n in names}
        return selected

    def export(
        self,
        filepath: Any,
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        input_signature: Any = None,
        **kwargs: Any,
    ) -> None:
        """As `keras.Model.export`. A table model's SavedModel takes the raw columns."""
        export(self, filepath, format, verbose, input_signature, kwargs)

    def encode(self, frame: Any) -> dict[str, np.ndarray]:
        """A table as the arrays that the network takes, and so its ONNX and LiteRT exports."""
        if not self._structure.table_readers:
            raise ValueError(
                "This model reads no table. Build it on `mtl.table_input(frame, tasks)`."
            )
        return self._structure.read_inputs(frame)[0]

    def read_labels(self, x: Any, y: Any = None) -> dict[Task, np.ndarray]:
        """Each task's labels as training sees them: numbers or class ids, and NaN for none."""
        return probes.labels(self, x, y)

    def representation(self, x: Any, batch_size: int = 256) -> Any:
        """The shared features for `x`: an array, or a list if there are several tensors."""
        found = probes.compute(self, probes.representation(self._structure), x, batch_size)
        return found[0] if len(found) == 1 else found

    def gates(self, x: Any, batch_size: int = 256) -> dict[str, np.ndarray]:
        """For each task, the (rows, experts) weights of the gate nearest its output."""
        return probes.by_task(self, "gates", x, batch_size)

    def routes(self, x: Any, batch_size: int = 256) -> dict[str, np.ndarray]:
        """For each task, the (rows, depth) ids of the blocks that it runs; -1 is PASS."""
        return probes.by_task(self, "routes", x, batch_size)

    def get_config(self) -> dict[str, Any]:
        structure = self._structure
        own = {
            "tasks": list(structure.tasks),
            "other_tasks": list(structure.other_tasks),
            "ties": list(structure.ties),
            "representation": [structure.address(symbol) for symbol in structure.representation],
        }
        own = keras.saving.serialize_keras_object(own)
        return {**super().get_config(), **own, "format_version": FORMAT_VERSION}

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Any = None) -> Self:
        config = dict(config)
        if (version := config.pop("format_version")) > FORMAT_VERSION:
            raise ValueError(
                f"This model was saved in format {version}, but this mtl_keras reads up to "
                f"{FORMAT_VERSION}. Upgrade mtl_keras."
            )
        for key in ("tasks", "other_tasks", "ties"):
            config[key] = keras.saving.deserialize_keras_object(config[key])
        return super().from_config(config, custom_objects)

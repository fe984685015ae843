"""The model that every builder returns."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import keras
import numpy as np
import pandas as pd

from mtl_keras import checks, keras_internals
from mtl_keras.saving import register
from mtl_keras.tasks import Task, Undeclared, conditions
from mtl_keras.ties import Tie
from mtl_keras.training import inspection
from mtl_keras.training.data.chunks import is_chunked
from mtl_keras.training.exporting import export
from mtl_keras.training.graph.graph import ancestors
from mtl_keras.training.graph.names import settle_clashes
from mtl_keras.training.saving import FORMAT_VERSION, Saving
from mtl_keras.training.structure import Structure, name_outputs
from mtl_keras.types import Tensor


@register
class MultiTaskModel(Saving):
    """A functional `keras.Model` that trains several tasks by name, under any balancer.

    Args:
        inputs: As for `keras.Model`.
        outputs: Final predictions: a dict by task name, or a list named by its layers.
        tasks: What each output is. Without them, losses come from `compile` and predictions
            have the form of `outputs`, as in Keras.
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
        if (clone := keras_internals.take_clone(outputs)) and tasks is None:
            source = clone.source.structure
            tasks = source.tasks if isinstance(outputs, Mapping) else None
            other_tasks = source.other_tasks
            representation = [clone.symbols[id(symbol)] for symbol in source.representation]
            ties = [
                Tie([clone.names[name] for name in tie.layers], tie.penalty, tie.strength)
                for tie in source.ties
            ]
        # Without tasks, the model returns its outputs in the form that they were given in.
        keeps_form = tasks is None and not isinstance(outputs, Mapping)
        named, tasks = name_outputs(outputs, tasks, other_tasks)
        if not keeps_form:
            settle_clashes(list(named.values()), tasks)
        super().__init__(inputs, outputs if keeps_form else named, *args, **kwargs)
        if isinstance(representation, keras.KerasTensor):
            representation = [representation]
        # Keras copies the graph when `inputs` are not `keras.Input`s.
        symbols = self.outputs if keeps_form else [self.output[name] for name in named]
        named = dict(zip(named, symbols, strict=True))
        self.structure = Structure(self, named, tasks, other_tasks, representation or (), ties)

    @property
    def tasks(self) -> list[Task]:
        return list(self.structure.tasks)

    @property
    def columns(self) -> pd.DataFrame:
        """What became of each column that `table_input` was given. Empty without a table.

        It has each one's `kind`, its number of different `values`, its share of `nulls`, the share
        of its values that were too `rare` for an embedding, and the `reason` why it was left out.
        """
        return inspection.columns(self.structure)

    @property
    def shared_weights(self) -> list[keras.Variable]:
        """The trainable weights that more than one task trains."""
        if self.compilation:
            return self.compilation.sharing.shared_weights
        reads = [
            [self.structure.graph.value_of(self.structure.outputs[t.name])] for t in self.tasks
        ]
        return self.structure.sharing(reads).shared_weights

    @property
    def losses(self) -> list[Tensor]:
        return super().losses + [group.penalty() for group in self.structure.tied]

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: Any = "auto",
        steps: int | None = None,
        callbacks: Any = None,
    ) -> Any:
        """As `keras.Model.predict`. Returns probabilities, or values in the targets' units.

        They come as a dict by task; or for a model without `tasks`, in the form of its `outputs`.
        """
        chunks: Iterable[Any] = [x]
        if self.structure.table_readers and is_chunked(x):
            chunks = filter(len, x() if callable(x) else x)
        inputs = (self.structure.read_inputs(chunk)[0] for chunk in chunks)
        parts = [self._predict(part, batch_size, verbose, steps, callbacks) for part in inputs]
        if len(parts) == 1:
            return self._in_order(parts[0])
        return self._in_order(keras.tree.map_structure(lambda *own: np.concatenate(own), *parts))

    def predict_on_batch(self, x: Any) -> Any:
        return self._in_order(super().predict_on_batch(self.structure.read_inputs(x)[0]))

    def _in_order(self, predictions: Any) -> Any:
        """Some backends sort a dict's keys."""
        is_by_task = (
            isinstance(predictions, Mapping) and predictions.keys() == self.structure.outputs.keys()
        )
        return self.structure.by_name(predictions) if is_by_task else predictions

    def select(self, names: Sequence[str]) -> MultiTaskModel:
        """An uncompiled model of these tasks only, on the same weights."""
        structure = self.structure
        names = [names] if isinstance(names, str) else list(names)
        by_name = {task.name: task for task in (*structure.tasks, *structure.other_tasks)}
        checks.task_names("names", names, list(structure.outputs))
        if not names:
            raise ValueError(f"`names` is empty. Choose from {list(structure.outputs)}.")
        tasks = [by_name.get(name, Undeclared(name)) for name in names]
        tasks = [
            dataclasses.replace(task, entire_space=False)
            if isinstance(task, Task.binary)
            and any(t.name not in names for t in conditions(task, by_name))
            else task
            for task in tasks
        ]
        outputs = {name: structure.outputs[name] for name in names}
        kept = ancestors(map(structure.outer_graph.value_of, outputs.values()))
        layers = {value.call.operation.name for value in kept if value.call}
        ties = [
            Tie(tied, tie.penalty, tie.strength)
            for tie in structure.ties
            if len(tied := [name for name in tie.layers if name in layers]) > 1
        ]
        selected = MultiTaskModel(
            inspection.inputs_behind(self, list(outputs.values())),
            outputs,
            tasks,
            representation=[
                s for s in structure.representation if structure.outer_graph.value_of(s) in kept
            ],
            ties=ties,
            other_tasks=[task for name, task in by_name.items() if name not in names],
            name=self.name,
        )
        selected.structure.scales = {n: s for n, s in structure.scales.items() if n in names}
        selected.structure.seen_labels = structure.seen_labels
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
        if not self.structure.table_readers:
            raise ValueError(
                "This model reads no table. Build it on `mtl.table_input(frame, tasks)`."
            )
        return self.structure.read_inputs(frame)[0]

    def read_labels(self, x: Any, y: Any = None) -> dict[Task, np.ndarray]:
        """Each task's labels as training sees them: numbers or class ids, and NaN for none."""
        return inspection.labels(self, x, y)

    def representation(self, x: Any, batch_size: int = 256) -> Any:
        """The shared features for `x`: an array, or a list if there are several tensors."""
        found = inspection.compute(self, inspection.representation(self.structure), x, batch_size)
        return found[0] if len(found) == 1 else found

    def gates(self, x: Any, batch_size: int = 256) -> dict[str, np.ndarray]:
        """For each task, the (rows, experts) weights of the gate nearest its output."""
        return inspection.gates(self, x, batch_size)

    def routes(self, x: Any, batch_size: int = 256) -> dict[str, np.ndarray]:
        """For each task, the (rows, depth) ids of the blocks that it runs; -1 is PASS."""
        return inspection.routes(self, x, batch_size)

    def get_config(self) -> dict[str, Any]:
        structure = self.structure
        own = {
            "tasks": list(structure.tasks) if isinstance(self.output, Mapping) else None,
            "other_tasks": list(structure.other_tasks),
            "ties": list(structure.ties),
            "representation": [structure.address(symbol) for symbol in structure.representation],
        }
        own = keras.saving.serialize_keras_object(own)
        config = super().get_config()
        keras_internals.drop_recorded_defaults(self, config)
        return {**config, **own, "format_version": FORMAT_VERSION}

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

"""What a model knows about itself before it is compiled."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import pandas as pd

from mtl_keras import frames
from mtl_keras.keras_internals import producer
from mtl_keras.naming import layer_name
from mtl_keras.tasks import Task, Undeclared, check_tasks
from mtl_keras.ties import Tie
from mtl_keras.training import hooks
from mtl_keras.training.data.columns import read_input, warn_of_unmasked_padding
from mtl_keras.training.data.inputs import check_ids, is_by_name
from mtl_keras.training.data.seen_labels import SeenLabels
from mtl_keras.training.graph.graph import Graph, Value, logits_of, origin, parameters_of
from mtl_keras.training.graph.outputs import Output
from mtl_keras.training.graph.sharing import Sharing
from mtl_keras.training.objective.penalties import TiedKernels
from mtl_keras.training.objective.scales import TargetScale
from mtl_keras.types import Tensor


class Structure:
    """A plain object, so that Keras neither tracks nor saves what it holds.

    Attributes:
        outputs: The symbolic outputs by name, the tasks' first.
        graph: The model's calls, with nested models opened up; in `outer_graph` they are not.
        other_tasks: Tasks whose labels are read or tolerated, though they are not outputs.
        representation: The tensors marked as the shared features.
        table_readers: The layers that turn a table into inputs.
        seen_labels: The values that training has met, for tasks with `positive=`.
    """

    def __init__(
        self,
        model: keras.Model,
        outputs: Mapping[str, Tensor],
        tasks: Sequence[Task],
        other_tasks: Sequence[Task],
        representation: Sequence[Any],
        ties: Sequence[Tie],
    ) -> None:
        self.outputs, self.tasks, self.other_tasks = outputs, tuple(tasks), tuple(other_tasks)
        self.graph = Graph(model)
        self.outer_graph = Graph(model, inline=False)
        self.representation = [self._find(item) for item in representation]
        operations = dict.fromkeys(call.operation for call in self.graph.calls)
        self.table_readers = [r for op in operations if (r := hooks.find(op, hooks.ReadsTables))]
        self.seen_labels = SeenLabels()
        self.ties = tuple(ties)
        self.tied = [TiedKernels(tie, group) for tie in ties for group in tie.kernels(model)]
        self.scales: dict[str, TargetScale] = {}
        for task in self.tasks:
            output = self.graph.value_of(outputs[task.name])
            self._check_output(task, output)
            if task.is_standardized:
                last = origin(output).call
                self.scales[task.name] = TargetScale(task, last and last.operation)

    def sharing(self, reads: Sequence[Sequence[Value]]) -> Sharing:
        """Who trains which weight, given the values that each task's loss reads."""
        return Sharing(self.graph, reads, list(map(self.graph.value_of, self.representation)))

    def by_name(self, results: Any) -> dict[str, Any]:
        """What the model returns, as a dict in the order of `outputs`."""
        if isinstance(results, Mapping):
            return {name: results[name] for name in self.outputs}
        return dict(zip(self.outputs, keras.tree.flatten(results), strict=True))

    def output(self, name: str) -> Output:
        return Output(self.graph, self.graph.value_of(self.outputs[name]))

    def read_inputs(self, x: Any, y: Any = None) -> tuple[Any, Any]:
        """Turns a table into the model's inputs. The labels then default to its columns."""
        x, y = self._read_table(frames.to_pandas(x), y)
        check_ids(self.graph, x)
        return x, y

    def _read_table(self, x: Any, y: Any) -> tuple[Any, Any]:
        if not self.table_readers or x is None or is_by_name(self.graph, x):
            return x, y
        table = pd.DataFrame(x) if isinstance(x, Mapping) else frames.as_frame(x)
        inputs = {
            k: v for reader in self.table_readers for k, v in reader.read_table(table).items()
        }
        further = {v.symbol.name: v for v in self.graph.inputs if v.symbol.name not in inputs}
        if missing := [name for name in further if name not in table]:
            raise ValueError(f"The model also has the inputs {missing}. Add them as columns.")
        for name, source in further.items():
            inputs[name] = read_input(source.symbol, table[name])
            warn_of_unmasked_padding(self.graph, source, table[name])
        return inputs, table if y is None else y

    def address(self, symbol: Tensor) -> list[Any]:
        """Names a tensor in a way that survives saving: layer, call and output."""
        value = self.outer_graph.value_of(symbol)
        name = producer(symbol).name
        return [
            name,
            self._calls(name).index(value.call.outputs if value.call else [value]),
            value.index,
        ]

    def _find(self, item: Any) -> Tensor:
        if isinstance(item, keras.KerasTensor):
            if not self.outer_graph.has(item):
                raise ValueError(
                    f"`representation` must lie between the inputs and outputs. Received: {item}."
                )
            return item
        name, call, index = item
        return self._calls(name)[call][index].symbol

    def _calls(self, name: str) -> list[list[Value]]:
        graph = self.outer_graph
        inputs = [[v] for v in graph.inputs if producer(v.symbol).name == name]
        return inputs or [call.outputs for call in graph.calls if call.operation.name == name]

    def _check_output(self, task: Task, output: Value) -> None:
        shape = output.symbol.shape
        if not isinstance(task, Undeclared) and (len(shape) < 2 or shape[-1] != task.units):
            raise ValueError(
                f"Task {task.name!r} needs an output shaped (rows, ..., {task.units}), but has "
                f"{shape}. Make the output with `task.head(features)`."
            )
        if task.is_linked and not parameters_of(output):
            raise ValueError(
                f"The loss of task {task.name!r} is computed from its head's parameters, so its "
                "output must be `task.head(features)`, with no layer after it."
            )
        if task.activation and not task.is_linked and not logits_of(output, task.activation):
            raise ValueError(
                f"The output of task {task.name!r} must end in a {task.activation}, so that its "
                "loss can be computed from the logits. Make it with `task.head(features)`."
            )


def name_outputs(
    outputs: Any, tasks: Sequence[Task] | None, other_tasks: Sequence[Task]
) -> tuple[dict[str, Tensor], tuple[Task, ...]]:
    """Returns the outputs by name, the tasks' first, and the tasks."""
    if tasks is not None:
        tasks = check_tasks([*tasks, *other_tasks] if other_tasks else tasks)[: len(tasks)]
    listed = list(outputs.values()) if isinstance(outputs, Mapping) else keras.tree.flatten(outputs)
    if not listed or not all(isinstance(output, keras.KerasTensor) for output in listed):
        raise ValueError(
            f"`outputs` must be a flat dict or a list of symbolic tensors. Received: {outputs!r}."
        )
    if not isinstance(outputs, Mapping):
        real_names = {layer_name(task.name): task.name for task in tasks or ()}
        layers = [producer(output).name for output in listed]
        if len(set(layers)) < len(layers):
            raise ValueError(
                f"A list of `outputs` is named by its layers, but these repeat: {layers}. "
                "Pass a dict from task name to output."
            )
        outputs = {real_names.get(n, n): output for n, output in zip(layers, listed, strict=True)}
    tasks = tasks or tuple(Undeclared(name) for name in outputs)
    if missing := [task.name for task in tasks if task.name not in outputs]:
        raise ValueError(
            f"The tasks {missing} have no output; the outputs are {list(outputs)}. Pass `outputs` "
            "as a dict by task name, or make each with `task.head(features)`."
        )
    return {task.name: outputs[task.name] for task in tasks} | dict(outputs), tuple(tasks)

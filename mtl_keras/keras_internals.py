"""Every private name of Keras and TensorFlow that this package uses, each with its reason.

A new version of either can break this file, and no other. So pyproject.toml admits only the
versions of Keras that have been tested.
"""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras

# `fit` takes any subclass of this, but it has no public name.
from keras.src.trainers.data_adapters.data_adapter import DataAdapter as DataAdapter
from keras.src.trainers.data_adapters.py_dataset_adapter import PyDatasetAdapter
from keras.src.trainers.trainer import model_supports_jit

from mtl_keras.types import Tensor

# Keras 3.15 writes a layer's default `training` and its input's mask into the graph, as if the user
# had passed them.
_RECORDS_DEFAULTS = keras.__version__.startswith("3.15.")

# Keras has no public way to walk a functional model's graph, or the layers within a layer.


@dataclasses.dataclass(frozen=True)
class Node:
    """One call of a layer or operation, on symbolic tensors.

    Attributes:
        inputs: The tensors among `args` and `kwargs`, in order.
    """

    operation: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    inputs: Sequence[keras.KerasTensor]
    outputs: Sequence[keras.KerasTensor]

    def arguments_with(self, inputs: Sequence[Tensor]) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """`args` and `kwargs`, with other tensors in place of the symbolic ones."""
        if len(self.args) == len(inputs) == 1 and self.args[0] is self.inputs[0]:
            return inputs, self.kwargs
        tensors = dict(zip(map(id, self.inputs), inputs, strict=True))
        return keras.tree.map_structure(lambda v: tensors.get(id(v), v), (self.args, self.kwargs))


def nodes(model: keras.Model) -> Iterator[Node]:
    """A functional model's calls as the user wrote them, in the order in which Keras runs them."""
    for _, level in sorted(model._nodes_by_depth.items(), reverse=True):
        for node in (node for node in level if not node.is_input):
            args, kwargs = node.arguments.args, dict(node.arguments.kwargs)
            if _RECORDS_DEFAULTS:
                if _is_default_training(node.operation, kwargs):
                    del kwargs["training"]
                if args and kwargs.get("mask", ...) is getattr(args[0], "_keras_mask", None):
                    del kwargs["mask"]
            leaves = keras.tree.flatten((args, kwargs))
            inputs = [leaf for leaf in leaves if isinstance(leaf, keras.KerasTensor)]
            yield Node(node.operation, args, kwargs, inputs, node.outputs)


def drop_recorded_defaults(model: keras.Model, config: Mapping[str, Any]) -> None:
    """Later versions would take those in a saved graph for the user's, and switch dropout off."""
    layers = {layer.name: layer for layer in model.layers} if _RECORDS_DEFAULTS else {}
    for entry in config.get("layers", ()):
        layer = layers.get(entry["config"].get("name"))
        for node in entry.get("inbound_nodes", ()):
            if layer is not None and _is_default_training(layer, node["kwargs"]):
                del node["kwargs"]["training"]
        if isinstance(layer, keras.Model):
            drop_recorded_defaults(layer, entry["config"])


def _is_default_training(operation: Any, kwargs: Mapping[str, Any]) -> bool:
    parameter = inspect.signature(operation.call).parameters.get("training")
    return parameter is not None and kwargs.get("training", ...) is parameter.default


def functional(layer: Any) -> keras.Model | None:
    """The layer if it is a functional model, or the one inside a built `Sequential`."""
    inner = getattr(layer, "_functional", layer)
    return inner if isinstance(inner, keras.Model) and hasattr(inner, "_nodes_by_depth") else None


def producer(symbol: Tensor) -> Any:
    """The layer or operation that made a symbolic tensor."""
    return symbol._keras_history.operation


def operations_behind(symbols: Sequence[Tensor]) -> list[Any]:
    """What leads to these tensors, latest first, before there is a model to ask."""
    found, met, waiting = {}, set(), list(symbols)
    while waiting:
        operation, index, _ = waiting.pop()._keras_history
        found[id(operation)] = operation
        if (id(operation), index) not in met:
            met.add((id(operation), index))
            waiting += operation._inbound_nodes[index].input_tensors
    return list(found.values())


def symbolic_mask(symbol: keras.KerasTensor) -> keras.KerasTensor | None:
    return getattr(symbol, "_keras_mask", None)


def has_mask(symbol: keras.KerasTensor) -> bool:
    return symbolic_mask(symbol) is not None


def parts(operation: Any) -> list[Any]:
    """An operation, or a layer and all the layers within it."""
    return operation._flatten_layers() if isinstance(operation, keras.Layer) else [operation]


def loss_arguments(loss: Any) -> dict[str, Any]:
    """What one of Keras's losses passes to its function. Its config may lack some."""
    return loss._fn_kwargs if hasattr(loss, "_fn_kwargs") else {}


def is_spared_decay(optimizer: keras.Optimizer, variable: keras.Variable) -> bool:
    """`exclude_from_weight_decay` leaves no trace in an optimizer's config."""
    inner: Any = getattr(optimizer, "inner_optimizer", optimizer)
    names = getattr(inner, "_exclude_from_weight_decay_pattern", None)
    is_listed = inner._var_key(variable) in getattr(inner, "_exclude_from_weight_decay", ())
    return is_listed or bool(names and names.search(variable.name))


# Changing how a layer or optimizer behaves, for our own calls only.


class MappedPyDataset(PyDatasetAdapter):
    """Keras has no public hook on a batch after it has come back from a worker."""

    def __init__(self, x: keras.utils.PyDataset, function: Callable[[Any], Any], shuffle: bool):
        super().__init__(x, shuffle=shuffle)
        self._function = function

    def _standardize_batch(self, batch: Any) -> Any:
        try:
            return self._function(batch)
        except Exception:
            if self.enqueuer:  # Keras stops the workers only for an error of their own.
                self.enqueuer.stop()
            raise


def alias[T](original: T, cls: type | None = None, **attributes: Any) -> T:
    """A stand-in on the same variables, of another class or with some other attributes.

    `copy.copy` will not do: Keras implements it by saving and loading.
    """
    stand_in: T = object.__new__(cls or type(original))
    vars(stand_in).update(vars(original), **attributes)
    return stand_in


@contextlib.contextmanager
def without_cudnn(operations: Iterable[Any]) -> Iterator[None]:
    """cuDNN's backward pass overwrites what its forward pass kept, so a second one is wrong.

    An `alias` cannot serve, since a recurrent layer may lie deep inside a layer of the user's.
    """
    layers = (part for operation in operations for part in parts(operation))
    settings = {layer: layer.use_cudnn for layer in layers if getattr(layer, "use_cudnn", False)}
    for layer in settings:
        layer.use_cudnn = False
    try:
        yield
    finally:
        for layer, setting in settings.items():
            layer.use_cudnn = setting


# What optimizers, metrics and callbacks keep to themselves.


def variable_index(optimizer: keras.Optimizer, variable: Any) -> int:
    """A weight's position among those that the optimizer was built on."""
    return optimizer._get_variable_index(variable)


def adam_moments(adam: keras.Optimizer, variable: Any) -> tuple[keras.Variable, keras.Variable]:
    """The running means of a weight's gradient and of its square."""
    index = variable_index(adam, variable)
    return adam._momentums[index], adam._velocities[index]


class Adam(keras.optimizers.Adam):
    """On PyTorch, Keras moves all weights in one call of a private method."""

    def update_all(
        self, gradients: Sequence[Tensor], weights: Sequence[keras.Variable], learning_rate: Tensor
    ) -> None:
        raise NotImplementedError

    def _backend_update_step(self, *arguments: Any) -> None:
        self.update_all(*arguments)


def monitor_mode(metric: keras.Metric) -> str | None:
    """The `mode` for a callback that monitors this metric, or None if Keras does not know it."""
    return {"up": "max", "down": "min"}.get(getattr(metric, "_direction", None) or "")


def is_built(metric: keras.Metric) -> bool:
    """A few metrics make their variables on first use."""
    return getattr(metric, "_built", True)


def wrapped_function(metric: keras.Metric) -> Any:
    """The function inside a `MeanMetricWrapper`; any other metric as it is."""
    return metric._fn if type(metric) is keras.metrics.MeanMetricWrapper else metric


def backup_paths(callback: keras.callbacks.BackupAndRestore) -> tuple[str, str]:
    """Where it keeps the weights, and where the number of the epoch."""
    return callback._weights_path, callback._training_metadata_path


# XLA and Grappler.


def admits_xla(layer: keras.Layer | None = None) -> bool:
    """Keras's own rule. It refuses under op determinism, on Apple's GPUs, and for some layers."""
    return model_supports_jit(layer or keras.layers.Identity(name="any_layer"))


def is_inside_xla() -> bool:
    """Whether TensorFlow is tracing for XLA, which has no in-place update."""
    import tensorflow as tf

    return bool(tf.__internal__.get_enclosing_xla_context())


@contextlib.contextmanager
def without_grappler() -> Iterator[None]:
    """For this thread's calls only. TensorFlow's public switch acts on the whole process."""
    import tensorflow as tf
    from tensorflow.python.eager.context import FunctionCallOptions, context

    before = context().function_call_options
    config = tf.compat.v1.ConfigProto.FromString(before.config_proto_serialized)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    context().function_call_options = FunctionCallOptions(before.executor_type, config)
    try:
        yield
    finally:
        context().function_call_options = before


# The model.


@dataclasses.dataclass(frozen=True)
class Clone:
    """What `keras.models.clone_model` has made of `source`.

    Attributes:
        names: The new name of each layer, by its old one.
        symbols: The new symbolic tensors, by the `id` of the old.
    """

    source: Any
    names: Mapping[str, str]
    symbols: Mapping[int, keras.KerasTensor]


def take_clone(outputs: Any) -> Clone | None:
    """If these outputs have just come from `clone_model`, what they are a clone of."""
    first = next(iter(keras.tree.flatten(outputs)), None)
    return (
        vars(first).pop("mtl_keras_clone", None) if isinstance(first, keras.KerasTensor) else None
    )


class Model(keras.Model):
    """A functional model with public hooks where Keras has only private ones."""

    def flat_inputs(self, x: Any) -> list[Tensor]:
        """A tensor for each of `self.inputs`, converted and checked as in a call."""
        flat = self._standardize_inputs(x)
        self._assert_input_compatibility(keras.tree.pack_sequence_as(self.input, flat))
        return flat

    def _final_logs(self, logs: Mapping[str, Any]) -> dict[str, Any]:
        """The logs of an epoch or an evaluation, given those of its last step."""
        raise NotImplementedError

    def _get_metrics_result_or_logs(self, logs: Mapping[str, Any]) -> dict[str, Any]:
        # Keras's own computes every metric again, op by op, which can outlast a small epoch.
        return self._final_logs(logs)

    def _standardize_inputs(self, inputs: Any) -> list[Tensor]:
        # Keras reads a lone input from a dict by name, as a table's must be, but warns about it.
        lone = self.input
        if isinstance(inputs, Mapping) and isinstance(lone, keras.KerasTensor):
            inputs = inputs.get(lone.name, inputs)
        return super()._standardize_inputs(inputs)

    def _run_through_graph(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        # `clone_model` alone passes `call_fn` with symbols. It gives the constructor only inputs
        # and outputs, so all else that a clone must keep has to travel with these.
        is_symbolic = isinstance(keras.tree.flatten(inputs)[0], keras.KerasTensor)
        if not ("call_fn" in kwargs and is_symbolic):
            return super()._run_through_graph(inputs, *args, **kwargs)
        call_layer = kwargs["call_fn"] or (lambda layer, *args, **kwargs: layer(*args, **kwargs))
        names, symbols = (
            {},
            dict(zip(map(id, self.inputs), keras.tree.flatten(inputs), strict=True)),
        )
        originals = nodes(self)

        def record(layer: Any, *args: Any, **kwargs: Any) -> Any:
            node, results = next(originals), call_layer(layer, *args, **kwargs)
            names[node.operation.name] = layer.name
            symbols.update(zip(map(id, node.outputs), keras.tree.flatten(results), strict=False))
            return results

        outputs = super()._run_through_graph(inputs, *args, **{**kwargs, "call_fn": record})
        keras.tree.flatten(outputs)[0].mtl_keras_clone = Clone(self, names, symbols)
        return outputs


def serve_last_endpoint_by_default(archive: Any) -> None:
    """An `ExportArchive` makes its first endpoint the default signature, and has no option."""
    archive._endpoint_names.reverse()

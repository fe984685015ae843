"""Writes a model for serving, with outputs named after the tasks."""

import keyword
import os
import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras

from mtl_keras import keras_internals
from mtl_keras.naming import layer_name, with_checksum
from mtl_keras.training.trainer import Trainer
from mtl_keras.types import Tensor


def export(
    model: Trainer,
    filepath: Any,
    format: str,
    verbose: bool | None,
    signature: Any,
    options: dict[str, Any],
) -> None:
    # A plain model on the same layers leaves the training state behind.
    plain = keras.Model(model.input, dict(model.structure.outputs), name=model.name)
    readers = model.structure.table_readers
    if format == "tf_saved_model" and keras.backend.backend() == "jax":
        options = _for_every_platform(options)
    if readers and format == "tf_saved_model" and signature is None:
        _export_raw_columns(
            plain, [reader.raw_columns() for reader in readers], filepath, verbose, options
        )
        return
    plain(plain.input)  # ONNX export needs a model that has been called.
    if format == "onnx":
        _export_onnx(plain, Path(filepath), verbose, signature, options)
    else:
        plain.export(filepath, format, verbose, signature, **options)


def _for_every_platform(options: dict[str, Any]) -> dict[str, Any]:
    """By default, JAX writes a program that runs only on the kind of device that it has itself."""
    import jax

    given = options.get("jax2tf_kwargs") or {}
    asked = given.get("native_serialization_platforms") or [jax.export.default_export_platform()]
    platforms = tuple(dict.fromkeys(["cpu", "cuda", *asked]))
    return {**options, "jax2tf_kwargs": {**given, "native_serialization_platforms": platforms}}


def _export_onnx(
    model: keras.Model, path: Path, verbose: bool | None, signature: Any, options: dict[str, Any]
) -> None:
    """The converter writes a file even if it could not convert an operation."""
    import onnx

    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        model.export(str(draft), "onnx", False, signature, **options)
        try:
            onnx.checker.check_model(draft)
        except onnx.checker.ValidationError as error:
            raise ValueError(
                f"This model has no valid form in ONNX, so nothing was written to {str(path)!r}. "
                f"Replace the layer named below, or use `format='tf_saved_model'`.\n{error}"
            ) from None
        for file in Path(folder).iterdir():  # Large weights may stand in a file of their own.
            os.replace(file, path.with_name(file.name))
    if verbose is not False:
        print(f"Saved artifact at {str(path)!r}.")


def _export_raw_columns(
    model: keras.Model,
    tables: list[Any],
    filepath: Any,
    verbose: bool | None,
    options: dict[str, Any],
) -> None:
    import tensorflow as tf

    def spec(symbol: Tensor) -> tf.TensorSpec:
        return tf.TensorSpec(symbol.shape, symbol.dtype, symbol.name)

    made = {name for table in tables for name in table.outputs}
    further = [symbol for symbol in model.inputs if symbol.name not in made]
    if ragged := [symbol.name for symbol in further if symbol.ragged]:
        raise ValueError(
            f"The inputs {ragged} are ragged, which a SavedModel's signature cannot be. Leave out "
            "`ragged=True`, and mask the padding with `mask_zero=True`."
        )
    specs = {symbol.name: spec(symbol) for symbol in further}
    specs |= {name: column for table in tables for name, column in table.signature.items()}
    names = _argument_names(list(specs))
    signature = {key: tf.TensorSpec(own.shape, own.dtype, names[key]) for key, own in specs.items()}

    archive = keras.export.ExportArchive()
    encoded = [keras.tree.map_structure(spec, model.input)]
    network = archive.track_and_add_endpoint("encoded", model, encoded, **options)

    # Given a plain function, the archive would convert it from JAX, which has no strings.
    @tf.function(input_signature=[signature], autograph=False)
    def serve(columns: Mapping[str, Tensor]) -> Any:
        inputs = {symbol.name: columns[symbol.name] for symbol in further}
        for table in tables:
            inputs |= table(columns)
            # A column may be both a feature and an input of its own.
            shared = (symbol for symbol in further if symbol.name in table.signature)
            inputs |= {s.name: table.as_input(s, columns[s.name]) for s in shared}
        return network(keras.tree.map_structure(lambda symbol: inputs[symbol.name], model.input))

    for table in tables:
        for resource in table.resources:
            archive.track(resource)
    archive.add_endpoint("serve", serve)
    keras_internals.serve_last_endpoint_by_default(archive)
    archive.write_out(str(filepath), verbose=verbose is not False)


def _argument_names(columns: list[str]) -> dict[str, str]:
    """A signature's names must be Python's names for arguments, and differ in more than case."""
    names = {column: layer_name(column) for column in columns}
    counts = Counter(name.lower() for name in names.values())
    return {
        column: with_checksum(name, column)
        if keyword.iskeyword(name) or name == "self" or counts[name.lower()] > 1
        else name
        for column, name in names.items()
    }

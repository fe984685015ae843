"""Writes a model for serving, with outputs named after the tasks."""

from collections.abc import Mapping
from typing import Any

import keras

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
    if readers and format == "tf_saved_model" and signature is None:
        _export_raw_columns(
            plain, [reader.raw_columns() for reader in readers], filepath, verbose, options
        )
        return
    plain(plain.input)  # ONNX export needs a model that has been called.
    plain.export(filepath, format, verbose, signature, **options)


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

    archive = keras.export.ExportArchive()
    signature = {name: column for table in tables for name, column in table.signature.items()}
    made = {name for table in tables for name in table.outputs}
    signature |= {symbol.name: spec(symbol) for symbol in model.inputs if symbol.name not in made}

    @tf.autograph.experimental.do_not_convert
    def serve(columns: Mapping[str, Tensor]) -> Any:
        inputs = dict(columns)
        for table in tables:
            inputs.update(table(columns))
        return network(keras.tree.map_structure(lambda symbol: inputs[symbol.name], model.input))

    for table in tables:
        for resource in table.resources:
            archive.track(resource)
    # The first endpoint becomes the default signature. It is traced only when it is written.
    archive.add_endpoint("serve", serve, [signature])
    encoded = [keras.tree.map_structure(spec, model.input)]
    network = archive.track_and_add_endpoint("encoded", model, encoded, **options)
    archive.write_out(str(filepath), verbose=verbose is not False)

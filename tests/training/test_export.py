"""Exports, opened in their real runtimes."""

import keras
import numpy as np
import pytest

import mtl_keras as mtl
from mtl_keras import Task
from tests.helpers import BACKEND, array, close, data_for, only_tensorflow
from tests.runtimes import RUNTIMES, served
from tests.tables.frames import make_frame, table_model

pytestmark = pytest.mark.skipif(BACKEND == "torch", reason="Keras exports from TensorFlow and JAX")
NAMES = ["watch time", "点击", "a/b", "x<y"]


@pytest.mark.parametrize("format", RUNTIMES)
def test_selected_tasks_keep_their_names_and_predictions(format, tmp_path):
    tasks = [Task.regression(NAMES[0], mean=60, std=9), *map(Task.binary, [*NAMES[1:], "dropped"])]
    model, x = mtl.models.mmoe(keras.Input((6,), name="features"), tasks), data_for(tasks, 3)[0]
    found = served(model.select(NAMES), format, {"features": x.tolist()}, tmp_path)
    assert set(found) == set(NAMES)
    for name in NAMES:
        close(found[name], array(model(x)[name]))


@pytest.mark.parametrize("format", RUNTIMES)
def test_a_table_model(format, tmp_path):
    model, frame = table_model(make_frame()), make_frame(8, seed=3)
    frame.loc[0, ["城市", "age", "user_id"]] = ["unseen", np.nan, 5]
    frame.loc[1, ["城市", "code"]] = [" a ", 1.5]
    frame.loc[3, ["城市", "code"]] = ["Zu\u0308rich", np.nan]
    frame.at[2, "history"] = [0, 1, 99, 3, 4]
    x = {name: values.tolist() for name, values in model.encode(frame).items()}
    if format == "tf_saved_model":
        x = {name: frame[name].tolist() for name in ("age", "code", "user_id")}
        x["member"] = frame["member"].astype(float).tolist()
        x["seen"] = [time.timestamp() for time in frame["seen"]]
        x["history"] = [row + [-(2**63)] * (6 - len(row)) for row in frame["history"]]
        x["城市"] = frame["城市"].fillna("").tolist()
    found = served(model, format, x, tmp_path)
    for name, values in model.predict(frame, verbose=0).items():
        close(found[name], values)


@only_tensorflow
def test_a_routed_model_runs_in_onnx_and_a_failed_export_raises(tmp_path):
    import onnxruntime
    import tensorflow as tf

    class Reinterpret(keras.Layer):
        def call(self, x):
            return tf.cast(tf.bitcast(x, tf.int32), tf.float32)

    tasks, path = [Task.binary("zeta"), Task.binary("alpha")], tmp_path / "model.onnx"
    inputs, x = keras.Input((6,), name="features"), data_for(tasks, 20)[0]
    model = mtl.models.routing(inputs, tasks, block_units=(4,))
    model.get_layer("routed_blocks").router.policies[0].table.assign([[0, 1, 0], [1, 0, 0]])
    model.export(path, "onnx", verbose=False)
    unconvertible = mtl.models.linear(Reinterpret()(inputs), tasks)
    with pytest.raises(ValueError, match=r"(?s)no valid form in ONNX.*Bitcast"):
        unconvertible.export(path, "onnx", verbose=False)
    assert list(tmp_path.iterdir()) == [path]
    found = onnxruntime.InferenceSession(path).run(["zeta", "alpha"], {"features": x})
    for values, task in zip(found, tasks, strict=True):
        close(values, array(model(x)[task.name]))

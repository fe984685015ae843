"""Opens an export in its real runtime, in a process that never imports mtl_keras."""

import json

import pytest

from tests.helpers import BACKEND, in_new_process

RUNTIMES = {
    "tf_saved_model": """
import tensorflow as tf
loaded = tf.saved_model.load(path)
served = loaded.signatures["serving_default"]
specs = served.structured_input_signature[1]
respelled = {"城市": "task_29188eac"}
x = {name: tf.constant(v, specs[respelled.get(name, name)].dtype) for name, v in x.items()}
found = served(**{respelled.get(name, name): v for name, v in x.items()})
if "城市" in x:
    for name, values in loaded.serve(x).items():
        np.testing.assert_array_equal(values, found[name])
""",
    "onnx": """
import onnxruntime
session = onnxruntime.InferenceSession(path)
dtypes = {i.name: "int32" if "int" in i.type else "float32" for i in session.get_inputs()}
feed = {name: np.array(x[name], dtype) for name, dtype in dtypes.items()}
found = dict(zip([o.name for o in session.get_outputs()], session.run(None, feed)))
""",
    "litert": """
from ai_edge_litert.interpreter import Interpreter
runner = Interpreter(path).get_signature_runner()
details = runner.get_input_details()
found = runner(**{name: np.array(x[name], details[name]["dtype"]) for name in details})
""",
}
SUFFIXES = {"tf_saved_model": "", "onnx": ".onnx", "litert": ".tflite"}


def served(model, format, x, folder):
    if format != "tf_saved_model" and BACKEND != "tensorflow":
        pytest.skip("this format needs the TensorFlow backend")
    path = folder / f"model{SUFFIXES[format]}"
    model.export(path, format, verbose=False)
    script = f"""
import json, sys
import numpy as np
path, x = sys.argv[1], json.loads(sys.argv[2])
{RUNTIMES[format]}
assert "mtl_keras" not in sys.modules
print(json.dumps({{name: np.asarray(values).tolist() for name, values in found.items()}}))
"""
    return in_new_process(script, path, json.dumps(x))

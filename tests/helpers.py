"""Small models and data. Task names are out of alphabetical order, since Keras sorts keys."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import ops

import mtl_keras as mtl

BACKEND = keras.backend.backend()
ROOT = Path(__file__).parent.parent
only_tensorflow = pytest.mark.skipif(BACKEND != "tensorflow", reason="a TensorFlow feature")

BASES = {"Balancer", "LossBalancer", "GradientBalancer", "GramBalancer"}
BALANCERS = [
    cls
    for name in mtl.balancers.__all__
    if isinstance(cls := getattr(mtl.balancers, name), type)
    and issubclass(cls, mtl.balancers.Balancer)
    and name not in BASES
]
GRADIENT_BALANCERS = [cls for cls in BALANCERS if issubclass(cls, mtl.balancers.GradientBalancer)]
# XLA takes longer to compile than a small test takes to run; JAX has no other way.
QUICK = {"jit_compile": BACKEND == "jax"}


def close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(array(actual), expected, rtol=tolerance, atol=tolerance)


def array(value):
    return (
        np.asarray(value)
        if isinstance(value, list | tuple | float)
        else np.array(ops.convert_to_numpy(value))
    )


def same_weights(a, b, tolerance=1e-5):
    for left, right in zip(a, b, strict=True):
        close(left, array(right), tolerance)


def name_of(thing):
    """The same in every process, as parallel test runs need."""
    return re.sub(r" at 0x\w+", "", getattr(thing, "__name__", str(thing)))


def raw(name, units=1, **options):
    return mtl.Task.regression(name, units, standardize=False, **options)


def mixed_tasks():
    return [mtl.Task.binary("zeta"), mtl.Task.regression("alpha"), mtl.Task.multiclass("mu", 3)]


def data_for(tasks, rows=64, seed=0):
    """Six features, and labels that a small network can learn from them."""
    x = np.random.default_rng(seed).normal(size=(rows, 6)).astype("float32")
    y = {}
    for index, task in enumerate(tasks):
        signal = np.roll(x, -index, axis=1)[:, : task.units]
        y[task.name] = {
            "binary": signal[:, 0] > 0,
            "multilabel": signal > 0,
            "multiclass": signal.argmax(axis=1),
            "regression": 50 + 10 * signal,
        }[task.kind].astype("float32")
    return x, y


def tf_dataset(arrays, batch_size):
    return (
        pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices(arrays).batch(batch_size)
    )


def small_model(tasks, *between, seed=0):
    """A dense layer, then `between`, then the heads, with the same weights on every backend."""
    x = inputs = keras.Input((6,))
    for layer in (keras.layers.Dense(8, "tanh", name="trunk"), *between):
        x = layer(x)
    outputs = {task.name: task.head(x, bias_initializer="zeros") for task in tasks}
    model = mtl.MultiTaskModel(inputs, outputs, tasks, representation=x)
    rng = np.random.default_rng(seed)
    for weight in model.trainable_weights:
        if len(weight.shape) > 1:
            weight.assign(rng.normal(0, 0.5, weight.shape).astype("float32"))
    return model


def echo_model(tasks):
    """A model whose one input is every task's prediction, or its logit."""
    x = keras.Input((max(task.units for task in tasks),))
    identity = {"kernel_initializer": "identity", "bias_initializer": "zeros"}
    return mtl.MultiTaskModel(x, {task.name: task.head(x, **identity) for task in tasks}, tasks)


def with_zero_biases(model):
    """Sets the heads' biases, so that training starts from the weights as they are."""
    for layer in model.layers:
        if isinstance(layer, mtl.layers.Head):
            for bias in layer.biases:
                bias.assign(np.zeros(bias.shape))
    return model


def logit(p):
    return np.log(np.divide(p, np.subtract(1, p))).reshape(-1, 1).astype("float32")


def score(model, x, y, **options):
    return model.evaluate(x, y, verbose=0, return_dict=True, **options)


def head_weights(model, name):
    return [array(weight) for weight in model.get_layer(name).weights[:2]]


def linear_loss(labels, predictions):
    """Its gradient with respect to the predictions is the labels."""
    return ops.sum(labels * predictions, axis=-1)


def step_with_gradients(jacobian, balancer, loss_weights=None, offset=0.0):
    """Takes one SGD step of rate 1 where task i's shared gradient is row i. Returns the move."""
    count, size = np.shape(jacobian)
    x = keras.Input((1,))
    trunk = keras.layers.Dense(size, use_bias=False, kernel_initializer="zeros")
    shared = trunk(x)
    names = [f"task_{count - i}" for i in range(count)]
    model = mtl.MultiTaskModel(x, {name: keras.layers.Identity()(shared) for name in names})
    model.compile(
        keras.optimizers.SGD(1.0),
        loss=lambda labels, predictions: linear_loss(labels, predictions) + offset,
        loss_weights=loss_weights,
        balancer=balancer,
        **QUICK,
    )
    y = {name: np.float32([row]) for name, row in zip(names, jacobian, strict=True)}
    model.fit(np.ones((1, 1)), y, verbose=0)
    return -trunk.kernel.numpy()[0]


def examples(page):
    """The code on a page of the manual."""
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def in_new_process(script, *arguments, backend=BACKEND, **environment):
    """Runs a script that prints JSON on its last line, and returns that."""
    path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    result = subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)],
        env={**os.environ, "KERAS_BACKEND": backend, "PYTHONPATH": path, **environment},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr[-4000:]
    return json.loads(result.stdout.splitlines()[-1])

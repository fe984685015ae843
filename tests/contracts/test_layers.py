"""What every public layer must do, inside a plain Keras model."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import mtl_keras as mtl
from tests.helpers import QUICK, array, close

L = mtl.layers
USES = {
    "CrossStitch": lambda x: L.CrossStitch(own=0.7, per_channel=True)([x, x * 2]),
    "DSelectKGate": lambda x: L.DSelectKGate(3, k=2, gamma=2.0)(x),
    "Gate": lambda x: L.Gate(3)(x),
    "Head": lambda x: L.Head(2, rescale=True)(x),
    "InformationTransfer": lambda x: L.InformationTransfer()([x, x * 2]),
    "MMoE": lambda x: L.MMoE(
        2,
        expert_units=(4, 3),
        activation=keras.activations.tanh,
        kernel_initializer=keras.initializers.HeNormal(1),
    )(x),
    "Mixture": lambda x: L.Mixture()([x[:, :2], ops.stack([x, x * 2], axis=1)]),
    "OrderPenalty": lambda x: L.OrderPenalty(strength=0.1)([x, x * 2]),
    "OwnRows": lambda x: L.OwnRows(0)([x, ops.zeros_like(x[:, 0], dtype="int32")]),
    "Router": lambda x: L.Routing(
        ["b", "a"], [layers.Dense(4)], router=L.Router(learner="reinforce", policy="approximator")
    )(x),
    "Routing": lambda x: L.Routing(["b", "a"], [layers.Dense(4), layers.Dense(3)])(x),
    "SNR": lambda x: L.SNR(units=3)([x, x[:, :2]]),
    "SoftSharing": lambda x: L.SoftSharing([layers.Dense(2), layers.Dense(2)])([x, x * 2]),
}


@pytest.mark.parametrize("name", mtl.layers.__all__)
def test_it_infers_shapes_trains_and_saves(name, tmp_path):
    inputs = keras.Input((5,))
    first = layers.Dense(4)
    outputs = layers.Concatenate()([*keras.tree.flatten(USES[name](first(inputs))), inputs[:, :1]])
    model = keras.Model(inputs, outputs)
    x = np.random.default_rng(0).normal(size=(7, 5)).astype("float32")
    assert outputs.shape == (None, model(x).shape[1])
    before = first.kernel.numpy().copy()
    model.compile("sgd", "mse", **QUICK)
    model.train_on_batch(x, np.arange(outputs.shape[1]) * np.ones((7, 1), "float32"))
    assert all(np.isfinite(array(weight)).all() for weight in model.weights)
    assert (first.kernel.numpy() != before).any()
    model.save(tmp_path / "model.keras")
    close(keras.saving.load_model(tmp_path / "model.keras")(x), array(model(x)), 0)

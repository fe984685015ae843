"""Bad batches never reach the weights."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import mtl_keras as mtl
from mtl_keras import Task
from tests.helpers import (
    BACKEND,
    BALANCERS,
    QUICK,
    data_for,
    echo_model,
    name_of,
    raw,
    same_weights,
    small_model,
    step_with_gradients,
)


@pytest.mark.parametrize("balancer", [None, ("grad_norm", "gradvac")], ids=str)
def test_a_non_finite_batch_is_as_if_it_had_not_been(balancer):
    tasks = [Task.binary("zeta"), raw("alpha")]
    x, y = data_for(tasks, rows=48)
    spoiled, clean = (small_model(tasks, layers.BatchNormalization()) for _ in range(2))
    for model in (spoiled, clean):
        model.compile("adam", balancer=balancer, **QUICK)
    kept = np.r_[0:16, 32:48]
    clean.fit(
        x[kept], {name: labels[kept] for name, labels in y.items()}, 16, shuffle=False, verbose=0
    )
    y["alpha"][20] = 1e30
    with pytest.warns(RuntimeWarning, match=r"1 of 3 batches.*\['alpha'\]"):
        history = spoiled.fit(x, y, 16, shuffle=False, verbose=0).history
    same_weights(
        spoiled.weights + spoiled.optimizer.variables, clean.weights + clean.optimizer.variables
    )
    if balancer:
        same_weights(spoiled.balancer[0].variables, clean.balancer[0].variables)
    assert np.isfinite(history["loss"]).all()


def test_a_finite_loss_with_an_infinite_gradient_names_its_task():
    model = echo_model([raw("zeta"), raw("alpha")])
    model.compile(loss={"alpha": lambda y, p: ops.sqrt(ops.square(y - p))[:, 0]}, **QUICK)
    before = model.get_weights()
    with pytest.raises(FloatingPointError, match=r"2 of 2 batches.*\['alpha'\]"):
        model.fit(np.ones((2, 1)), {"zeta": [0, 0], "alpha": [1, 1]}, 1, verbose=0)
    same_weights(model.weights, before, 0)


@pytest.mark.parametrize(
    "cls", [cls for cls in BALANCERS if cls.needs_positive_losses], ids=name_of
)
def test_a_negative_loss_stops_a_method_that_needs_positive_ones(cls):
    with pytest.raises(ValueError, match=f"{cls.__name__} needs losses of 0 or more.*task_2"):
        step_with_gradients(np.eye(2), cls(), offset=-1.0)


@pytest.mark.skipif(BACKEND == "torch", reason="PyTorch raises its own error")
def test_an_id_out_of_range_is_never_trained_on():
    ids = keras.Input((), dtype="int32")
    model = mtl.models.shared_bottom(
        layers.Embedding(5, 2, name="users")(ids + 0), [Task.binary("a")]
    )
    model.compile()
    before = model.get_weights()
    with pytest.raises(ValueError, match="'users' takes ids from 0 to 4"):
        model.fit(np.int32([1, 5]), {"a": [0, 1]}, verbose=0)
    same_weights(model.weights, before, 0)

"""What every public balancer must do."""

import json

import keras
import numpy as np
import pytest

from mtl_keras import balancers
from tests.helpers import (
    BACKEND,
    BALANCERS,
    GRADIENT_BALANCERS,
    QUICK,
    array,
    close,
    data_for,
    head_weights,
    in_new_process,
    mixed_tasks,
    name_of,
    same_weights,
    small_model,
)

TASKS = mixed_tasks()
every_balancer = pytest.mark.parametrize("cls", BALANCERS, ids=name_of)
AWKWARD = {
    "zero": np.zeros((3, 4)),
    "tiny": 1e-20 * np.eye(3, 4),
    "one zero": np.diag([1, 0, 2]) @ np.eye(3, 4),
    "parallel": np.outer([1, 2, 3], [1, -2, 3, 4]),
    "opposed": np.outer([1, -1, 0.5], [1, -2, 3, 4]),
    "badly scaled": np.diag([1e-6, 1, 1e6]) @ [[1, 2, 3, 4], [-2, 1, 0, -1], [0, -1, -1, 2]],
}


def compiled(cls, tasks=TASKS, **options):
    keras.utils.set_random_seed(0)
    model = small_model(tasks)
    model.compile(keras.optimizers.SGD(0.1), balancer=cls(), **options)
    return model


def test_all_methods_are_covered():
    assert len(BALANCERS) == 23


@pytest.mark.parametrize("cls", GRADIENT_BALANCERS, ids=name_of)
def test_awkward_gradients_give_a_finite_direction(cls):
    for name, jacobian in AWKWARD.items():
        direction = array(cls().combine(np.float32(jacobian), np.ones(3)))
        assert np.isfinite(direction).all(), name
        assert name != "zero" or not direction.any()


@pytest.mark.parametrize("cls", GRADIENT_BALANCERS, ids=name_of)
def test_task_order_does_not_matter(cls):
    if cls is balancers.AuxiliaryGate:
        pytest.skip("its first task is the main one")
    jacobian, losses = np.float32([[1, 0, 2], [-1.5, 1, 0]]), np.float32([1, 2])
    directions = []
    for order in ([0, 1], [1, 0]):
        keras.utils.set_random_seed(0)
        directions.append(array(cls().combine(jacobian[order], losses[order])))
    close(*directions)


@every_balancer
def test_names_and_configs(cls):
    assert type(balancers.get(cls.__name__.lower())) is cls
    config = json.loads(json.dumps(keras.saving.serialize_keras_object(cls())))
    assert repr(keras.saving.deserialize_keras_object(config)) == repr(cls())


@every_balancer
@pytest.mark.slow
def test_compiled_equals_eager_and_state_survives_saving(cls, tmp_path, long_run):
    """Also with a task that has no label in the first batch, and one whose loss is 0 there."""
    x, y = data_for(TASKS, rows=48)
    y["mu"][:16] = np.nan
    options = {
        "batch_size": 16,
        "shuffle": False,
        "verbose": 0,
        "sample_weight": {"zeta": np.arange(48) >= 16},
    }
    fast, eager = compiled(cls), compiled(cls, run_eagerly=True, jit_compile=False)
    fast.fit(x, y, epochs=3, **options)
    eager.fit(x, y, epochs=2, **options)
    eager.save(tmp_path / "model.keras")
    resumed = keras.saving.load_model(tmp_path / "model.keras")
    resumed.fit(x, y, epochs=3, initial_epoch=2, **options)
    if BACKEND == "tensorflow" and hasattr(fast.balancer, "generator"):
        fast = eager  # XLA draws other random numbers.
        fast.fit(x, y, epochs=3, initial_epoch=2, **options)
    same_weights(resumed.variables, fast.variables, 1e-4)
    assert all(np.isfinite(array(variable)).all() for variable in fast.variables)


@every_balancer
def test_an_unlabelled_task_is_left_out(cls):
    x, y = data_for(TASKS)
    y["zeta"][:] = np.nan
    model = compiled(cls, run_eagerly=True, jit_compile=False)
    state = [variable for variable in model.balancer.variables if variable.shape[:1] == (3,)]
    watched = [*state, *model.get_layer("zeta").weights]
    before, trunk = [array(v)[0] for v in watched], head_weights(model, "trunk")[0]
    model.train_on_batch(x, y)
    same_weights([array(v)[0] for v in watched], before, 0)
    assert np.abs(head_weights(model, "trunk")[0] - trunk).max() > 1e-4
    if not hasattr(model.balancer, "generator") and cls not in (
        balancers.STCH,
        balancers.AuxiliaryGate,
    ):
        without = small_model(TASKS).select(["alpha", "mu"])
        without.compile(
            keras.optimizers.SGD(0.1), balancer=cls(), run_eagerly=True, jit_compile=False
        )
        without.train_on_batch(x, y)
        same_weights(head_weights(model, "trunk"), head_weights(without, "trunk"))


@every_balancer
@pytest.mark.parametrize("situation", ["one task", "frozen trunk"])
def test_it_learns_with_one_task_or_a_frozen_trunk(cls, situation):
    tasks = TASKS[:1] if situation == "one task" else TASKS[::2]
    model, data = small_model(tasks), data_for(tasks)
    model.get_layer("trunk").trainable = situation == "one task"
    model.compile(keras.optimizers.SGD(0.1), balancer=cls(), run_eagerly=True, jit_compile=False)
    trunk = head_weights(model, "trunk")
    first, second = (model.train_on_batch(*data)[0] for _ in range(2))
    assert second < first
    assert (head_weights(model, "trunk")[0] != trunk[0]).any() == (situation == "one task")


def five_steps(steps_per_execution):
    """The weights that each deterministic balancer reaches."""
    found = {}
    for cls in BALANCERS:
        model = compiled(cls, steps_per_execution=steps_per_execution, **QUICK)
        if not hasattr(model.balancer, "generator"):
            model.fit(*data_for(TASKS, rows=80), 16, shuffle=False, verbose=0)
            found[cls.__name__] = np.concatenate(model.get_weights(), axis=None).tolist()
    return found


@pytest.mark.skipif(BACKEND != "jax", reason="it needs JAX, and starts TensorFlow itself")
def test_backends_agree():
    script = "import json, tests.contracts.test_balancers as t; print(json.dumps(t.five_steps(3)))"
    on_tensorflow = in_new_process(script, backend="tensorflow")
    for name, weights in five_steps(1).items():
        np.testing.assert_allclose(on_tensorflow[name], weights, rtol=1e-5, atol=2e-5, err_msg=name)

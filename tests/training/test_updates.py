"""Optimizers for tasks, and schedules."""

import keras
import numpy as np
import pytest

import mtl_keras as mtl
from tests.helpers import BACKEND, QUICK, data_for, head_weights, raw, same_weights, small_model

TASKS = [raw("zeta"), raw("alpha")]
NAMES = ["trunk", "zeta", "alpha"]


def moved(model, steps):
    """For each step, the layers that it moved."""
    x, y = data_for(TASKS)
    found = []
    for _ in range(steps):
        before = [head_weights(model, name)[0] for name in NAMES]
        model.train_on_batch(x, y)
        after = [head_weights(model, name)[0] for name in NAMES]
        found.append({n for n, a, b in zip(NAMES, before, after, strict=True) if (a != b).any()})
    return found


def test_a_tasks_optimizer_moves_its_own_layers_only():
    model = small_model(TASKS)
    model.compile(keras.optimizers.SGD(0.0), task_optimizers={"alpha": "adam"}, **QUICK)
    assert moved(model, 1) == [{"alpha"}]


@pytest.mark.parametrize(
    ("schedule", "turns"),
    [
        (mtl.schedules.Alternating(), "zazaz"),
        (mtl.schedules.Alternating(every={"alpha": 2}), "zazza"),
        (mtl.schedules.Sequential({"zeta": 1, "alpha": 3}), "zaaaz"),
    ],
)
def test_only_the_task_in_turn_and_the_trunk_move(schedule, turns):
    model = small_model(TASKS)
    model.compile("adam", schedule=schedule, **QUICK)
    assert moved(model, 5) == [{"trunk", {"z": "zeta", "a": "alpha"}[turn]} for turn in turns]


def test_under_a_schedule_a_tasks_optimizer_moves_the_trunk_too():
    model = small_model(TASKS)
    model.compile(
        keras.optimizers.SGD(0.0),
        task_optimizers={"alpha": "adam"},
        schedule=mtl.schedules.Alternating(),
        **QUICK,
    )
    assert moved(model, 2) == [set(), {"trunk", "alpha"}]


def test_freezing_a_layer_takes_effect_at_the_next_fit():
    model = small_model(TASKS)
    model.compile("adam", balancer="mgda", **QUICK)
    assert moved(model, 1) == [set(NAMES)]
    model.get_layer("trunk").trainable = False
    assert moved(model, 1) == [{"zeta", "alpha"}]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mtl.schedules.Alternating({"alpha": 0}), "1 or more"),
        (lambda: mtl.schedules.Alternating({"beta": 2}), r"\['beta'\]"),
        (lambda: mtl.schedules.Sequential({"zeta": 2}), r"no entry for \['alpha'\]"),
        (lambda: "alternating", "mtl.schedules.Alternating"),
    ],
)
def test_bad_schedules_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        small_model(TASKS).compile(schedule=make())


@pytest.mark.parametrize(
    ("cls", "accumulated"),
    [(keras.optimizers.Adam, None), (keras.optimizers.AdamW, None), (keras.optimizers.Adam, 2)],
)
@pytest.mark.parametrize("xla", [False, True] if BACKEND == "tensorflow" else ["auto"])
def test_adam_moves_tables_and_kernels_as_in_plain_keras(cls, accumulated, xla):
    ids = np.random.default_rng(0).integers(30, size=(32, 3))  # Some repeat, and some go unused.
    y = {"zeta": np.float32(ids[:, :1] / 30), "alpha": np.float32(ids[:, 1:2] % 2)}
    models = []
    for kind in (mtl.MultiTaskModel, keras.Model):
        keras.utils.set_random_seed(0)
        x = keras.Input((3,), dtype="int32")
        shared = keras.layers.Flatten()(keras.layers.Embedding(30, 2)(x))
        models.append(kind(x, {name: keras.layers.Dense(1)(shared) for name in y}))
        optimizer = cls(
            0.01,
            beta_1=0.8,
            epsilon=1e-3,
            weight_decay=0.1,
            gradient_accumulation_steps=accumulated,
        )
        models[-1].compile(optimizer, dict.fromkeys(y, "mse"), jit_compile=xla)
        models[-1].fit(ids, y, 8, epochs=2, shuffle=False, verbose=0)
    same_weights(models[0].weights, models[1].weights, 1e-6)

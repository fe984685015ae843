"""Optimizers for tasks, and schedules."""

import keras
import pytest

import mtl_keras as mtl
from tests.helpers import QUICK, data_for, head_weights, raw, small_model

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

"""Running like layers, losses and metrics as one changes no result."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import mtl_keras as mtl
from mtl_keras.training.fast import layers as fused_layers
from tests.helpers import QUICK, close, data_for, raw, same_weights, score, small_model

LOSSES = {"binary": "bce", "regression": "mse", "multiclass": "sparse_categorical_crossentropy"}
TASKS = [
    mtl.Task.binary("zeta"),
    raw("yankee"),
    mtl.Task.multiclass("mu", 3),
    mtl.Task.binary("kappa"),
    raw("beta"),
    mtl.Task.multiclass("alpha", 3),
]


def normalised():
    return keras.Sequential([layers.Dense(4), layers.BatchNormalization(), layers.ReLU()])


def with_lora():
    layer = layers.Dense(4, lora_rank=2)
    layer.build((None, 6))
    layer.lora_kernel_b.assign(np.ones((2, 4)))
    return layer


def twice_normalised():
    norm = layers.BatchNormalization()
    return lambda: keras.Model(x := keras.Input((6,)), norm(layers.Dense(4)(x)))


@pytest.fixture
def fused(monkeypatch):
    """The names of the classes that have run together."""
    found, run_together = set(), fused_layers.run_together

    def listen(layers, *arguments):
        found.add(type(layers[0]).__name__)
        return run_together(layers, *arguments)

    monkeypatch.setattr(fused_layers, "run_together", listen)
    return found


def assert_trains_as_plain_keras(model, tasks):
    x, y = data_for(tasks, rows=40)
    y = {name: labels / 50 if labels.max() > 9 else labels for name, labels in y.items()}
    plain, start = keras.Model(model.input, model.output), model.get_weights()
    plain.compile("sgd", {task.name: LOSSES[task.kind] for task in tasks}, **QUICK)
    plain.fit(x, y, 16, shuffle=False, verbose=0)
    expected, loss = model.get_weights(), score(plain, x, y, batch_size=40)["loss"]
    model.set_weights(start)
    model.compile("sgd", **QUICK)
    model.fit(x, y, 16, shuffle=False, verbose=0)
    same_weights(model.get_weights(), expected)
    close(score(model, x, y, batch_size=40)["loss"], loss)


def test_experts_gates_towers_and_heads_train_as_in_plain_keras(fused):
    model = mtl.models.mmoe(keras.Input((6,)), TASKS, expert_units=(normalised, 3), tower_units=2)
    assert_trains_as_plain_keras(model, TASKS)
    assert fused == {"Dense", "BatchNormalization", "ReLU", "Gate", "Head"}


@pytest.mark.parametrize("balancer", [None, "upgrad"])
def test_mixtures_of_the_same_experts_run_as_one(balancer, monkeypatch):
    sizes, ends, mix = [], [], fused_layers.mix_together
    monkeypatch.setattr(
        fused_layers, "mix_together", lambda w, *a: sizes.append(len(w)) or mix(w, *a)
    )
    model = mtl.models.mmoe(keras.Input((6,)), TASKS, expert_units=3, tower_units=2)
    start = model.get_weights()
    for optimize in (True, False):
        model.set_weights(start)
        model.compile("sgd", balancer=balancer, optimize=optimize, **QUICK)
        model.train_on_batch(*data_for(TASKS, rows=16))
        ends.append(model.get_weights())
    assert set(sizes) == {len(TASKS)}
    same_weights(*ends, 1e-4)


@pytest.mark.parametrize(
    "tower",
    [
        lambda: layers.Dense(4, activity_regularizer="l2"),
        lambda: layers.Dense(4, activation=lambda x: x - ops.mean(x, axis=0)),
        with_lora,
        twice_normalised,
    ],
    ids=["penalty", "mixes_rows", "lora", "one_normalisation"],
)
def test_a_layer_that_does_more_runs_alone(tower):
    tower = tower() if tower is twice_normalised else tower
    tasks = [TASKS[0], TASKS[3]]
    model = mtl.models.shared_bottom(keras.Input((6,)), tasks, bottom_units=6, tower_units=tower)
    assert_trains_as_plain_keras(model, tasks)


def test_like_layers_on_unequal_rows_run_alone():
    tasks, x = [TASKS[0], TASKS[3]], keras.Input((6,))
    by_pairs = ops.reshape(layers.Dense(4)(ops.reshape(x, (-1, 3))), (-1, 8))
    halves = ops.reshape(ops.concatenate([x, x, x], axis=1), (-1, 3))
    by_sixes = ops.reshape(layers.Dense(4)(halves), (-1, 24))
    direct = layers.Dense(4)(x[:, :3])
    features = layers.Concatenate()([by_pairs, by_sixes, direct])
    model = mtl.MultiTaskModel(x, {task.name: task.head(features) for task in tasks}, tasks)
    assert_trains_as_plain_keras(model, tasks)


def test_each_task_keeps_its_own_gradient_under_a_balancer(fused):
    tasks = [*TASKS[:4], mtl.Task.regression("beta"), mtl.Task.regression("alpha")]
    x, y = data_for(tasks, rows=16)
    y["alpha"] *= 7
    y["kappa"][:9] = np.nan
    model = mtl.models.ple(keras.Input((6,)), tasks, expert_units=3, tower_units=2)
    start, ends = model.get_weights(), []
    for optimize in (True, False):
        fused.clear()
        model.set_weights(start)
        model.compile(
            "sgd", balancer="imtl_g", loss_weights={"kappa": 3}, optimize=optimize, **QUICK
        )
        model.fit(x, y, shuffle=False, verbose=0)
        ends.append((model.get_weights(), bool(fused)))
    assert [was_fused for _, was_fused in ends] == [True, False]
    same_weights(ends[0][0], ends[1][0], 1e-4)


@pytest.mark.parametrize(
    ("make", "metrics"),
    [
        (mtl.Task.binary, ["auc", "accuracy"]),
        (lambda name: mtl.Task.multilabel(name, 3), ["auc", "accuracy"]),
        (lambda name: mtl.Task.multiclass(name, 3), ["accuracy", "auc"]),
        (lambda name: mtl.Task.regression(name, 2, mean=[40, len(name)], std=3), ["rmse", "mae"]),
    ],
    ids=["binary", "multilabel", "multiclass", "regression"],
)
def test_like_tasks_score_as_each_does_alone(make, metrics):
    tasks, rng = [make("zeta"), make("alpha")], np.random.default_rng(1)
    x, y = data_for(tasks)
    for labels in y.values():
        labels[rng.random(labels.shape) < 0.3] = np.nan
    weights = {name: rng.random(len(x)) for name in y}
    model, alone = small_model(tasks), {}
    for name in y:
        single = model.select([name])
        single.compile(metrics=metrics, weighted_metrics=metrics, **QUICK)
        alone |= score(single, x, {name: y[name]}, sample_weight={name: weights[name]})
    model.compile(metrics=metrics, weighted_metrics=metrics, optimize=False)
    unfused = len(model.metrics)
    model.compile(metrics=metrics, weighted_metrics=metrics, **QUICK)
    together = score(model, x, y, sample_weight=weights)
    for key in [key for key in alone if key.startswith("zeta") and key != "zeta_loss"]:
        alone[key.replace("zeta", "mean")] = (alone[key] + alone[key.replace("zeta", "alpha")]) / 2
    assert together.keys() == alone.keys()
    assert len(model.metrics) < unfused
    for key in alone.keys() - {"loss"}:
        close(together[key], alone[key])

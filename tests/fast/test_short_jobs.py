"""What makes a short job start sooner changes none of its results."""

import contextlib

import keras
import numpy as np
import pytest
from keras import layers, ops

import mtl_keras as mtl
from mtl_keras import keras_internals
from mtl_keras.analysis.runs import Runner
from mtl_keras.analysis.splitting import make_splits
from mtl_keras.training.fast import settings
from mtl_keras.training.fast.filler import admits_filler
from mtl_keras.training.step.step import Step
from tests.contracts.zoo import OPTIONS, build
from tests.helpers import (
    BACKEND,
    QUICK,
    data_for,
    mixed_tasks,
    only_tensorflow,
    raw,
    same_weights,
    small_model,
    with_zero_biases,
)

TASKS = mixed_tasks()
X, Y = data_for(TASKS, rows=21)


@pytest.fixture
def traced(monkeypatch):
    """The rows in each training step that Python has run."""
    rows, train = [], Step.train

    def listen(self, data, optimizer):
        rows.append(data.x[0].shape[0])
        train(self, data, optimizer)

    monkeypatch.setattr(Step, "train", listen)
    return rows


@pytest.mark.skipif(BACKEND == "torch", reason="nothing is traced on PyTorch")
@pytest.mark.parametrize(
    ("layer", "rows"),
    [
        (lambda: layers.Dropout(0.3, seed=1), [8]),
        (layers.BatchNormalization, [8, 5]),
        (lambda: layers.Dense(4, kernel_regularizer="l2"), [8, 5]),
        (lambda: layers.ActivityRegularization(l2=1), [8, 5]),
    ],
    ids=["dropout", "statistics", "weight_penalty", "activity_penalty"],
)
def test_a_short_last_batch_is_filled_up_only_where_that_changes_nothing(layer, rows, traced):
    ends, options = [], {"sample_weight": np.arange(21) % 3}
    options["validation_data"] = X[:19], {name: labels[:19] for name, labels in Y.items()}
    for compiling in ({"optimize": False, "run_eagerly": BACKEND == "tensorflow"}, {}):
        traced.clear()
        model = small_model(TASKS, layer())
        model.compile("adam", weighted_metrics={"zeta": [keras.metrics.Precision()]}, **compiling)
        logs = model.fit(X, Y, 8, 2, 0, shuffle=False, **options).history
        ends.append([*model.get_weights(), *map(np.array, logs.values())])
    assert traced == rows
    same_weights(*ends)


@pytest.mark.parametrize("variant", OPTIONS)
def test_filler_is_refused_wherever_a_builder_adds_a_penalty_or_routes(variant):
    model, x, _ = build(variant)
    model.compile()
    model(x, training=True)
    mixes_rows = bool(model.losses) or variant == "routing"
    assert not (mixes_rows and admits_filler(model.compilation.step, True, True))
    assert admits_filler(model.compilation.step, True, True) or variant not in ("mmoe", "ple")


@only_tensorflow
def test_xla_is_chosen_by_the_whole_run_and_changes_no_draw(monkeypatch):
    from mtl_keras.training.fast.tensorflow_loop import BackendLoop

    chosen, make = [], BackendLoop._function
    monkeypatch.setattr(BackendLoop, "_function", lambda *a: chosen.append(a[-1]) or make(*a))
    monkeypatch.setattr(settings, "xla_pays", lambda step, rows, steps: steps >= 12)
    ends = []
    for parts in ([(0, 4)], [(0, 1), (1, 3), (3, 4)]):
        model = small_model(TASKS, layers.Dropout(0.3, seed=1))
        model.compile("sgd", balancer=mtl.balancers.RLW(seed=0))
        for start, end in parts:
            model.fit(X, Y, 8, end, 0, shuffle=False, initial_epoch=start)
        ends.append(model.get_weights())
    assert chosen == [True, False, True]
    same_weights(*ends)


def test_xla_pays_sooner_for_a_heavier_step():
    model = small_model(TASKS)
    model.compile()
    asked = [(32, 500), (32, 50_000), (500_000, 500), (500_000, 5)]
    found = [settings.xla_pays(model.compilation.step, *own) for own in asked]
    assert found == [False, True, True, False]


@pytest.mark.parametrize("takes_turns", [False, True])
def test_a_seed_gives_the_same_model_alone_as_after_another(traced, takes_turns):
    def make(x, tasks):
        model = mtl.models.shared_bottom(x, tasks, bottom_units=(4, layers.Dropout(0.3)))
        turns = {
            "schedule": mtl.schedules.Alternating(),
            "task_optimizers": {tasks[0].name: "adam"},
        }
        model.compile("adam", **(turns if takes_turns else {"balancer": "dwa"}), **QUICK)
        return model

    tasks = TASKS[:2]
    splits = make_splits([t.name for t in tasks], *data_for(tasks), None, None, None, 0.3)
    found = []
    for seeds in ([0, 1], [1], [0]):
        runner = Runner(tasks, splits, {"epochs": 3, "batch_size": 22, "patience": 3}, {}, None)
        traced.clear()
        found += [runner.run(make, seed) for seed in seeds]
        assert BACKEND == "torch" or len(traced) == 1
    for (run, model), (alone, expected) in zip(found[:2], found[:1:-1], strict=True):
        assert (run.test, run.history) == (alone.test, alone.history)
        assert model().history.history == expected().history.history
        same_weights(model().variables, expected().variables, 0)
        same_weights(model().optimizer.variables, expected().optimizer.variables, 0)
    assert found[0][0].history != found[1][0].history


def embedded(tasks):
    keras.utils.set_random_seed(0)
    vectors = layers.Embedding(9, 2)(keras.Input((6,), dtype="int32"))
    return with_zero_biases(mtl.models.shared_bottom(layers.Flatten()(vectors), tasks))


@only_tensorflow
def test_a_model_with_many_weights_trains_alike_without_a_loop_in_its_graph(monkeypatch):
    ends = []
    for most in (1000, 0):
        monkeypatch.setattr("mtl_keras.training.fast.loop._MANY_WEIGHTS", most)
        model = small_model(TASKS)
        model.compile("adam")
        logs = model.fit(X, Y, 4, 2, 0, validation_split=0.3, shuffle=False).history
        ends.append([*model.get_weights(), *map(np.array, logs.values())])
    same_weights(*ends)


@only_tensorflow
def test_a_model_with_many_weights_is_traced_once_and_leaves_grappler_on(monkeypatch, traced):
    import tensorflow as tf

    def is_rewritten():
        """Grappler turns this into `log1p`. As it is written, it rounds to 0."""
        return float(tf.function(lambda x: tf.math.log(1.0 + x))(tf.constant(1e-10))) > 0

    for name in ("_MANY_WEIGHTS", "_FEW_ENTRIES"):
        monkeypatch.setattr(f"mtl_keras.training.fast.loop.{name}", 0)
    model = small_model(TASKS)
    model.compile("adam")
    model.fit(X, Y, 8, verbose=0)
    assert traced == [8]
    assert is_rewritten()
    with keras_internals.without_grappler():
        assert not is_rewritten()


@only_tensorflow
def test_many_like_gradients_are_checked_together_and_the_right_task_is_blamed(monkeypatch):
    def steep(y_true, y_pred):
        """Finite, but with no finite gradient where the label is 0."""
        return ops.sqrt(ops.square(y_true * y_pred))

    monkeypatch.setattr("mtl_keras.training.fast.tensorflow_gradients._LEAST_ALIKE", 3)
    tasks = [raw("a"), TASKS[2], raw("b"), raw("c"), raw("d")]
    y = {task.name: Y.get(task.name, X[:, index]) for index, task in enumerate(tasks)}
    y["c"] = np.where(np.arange(21) == 9, 0.0, y["c"])
    ends = []
    for options in ({"optimize": False, "run_eagerly": True}, {}):
        keras.utils.set_random_seed(0)
        model = mtl.models.shared_bottom(keras.Input((6,)), tasks, tower_units=(3,))
        model.compile("adam", loss={"c": steep}, **options)
        with pytest.warns(RuntimeWarning, match=r"In 1 of 3 batches.* of \['c'\]"):
            model.fit(X, y, 7, shuffle=False, verbose=0)
        ends.append([*model.weights, *model.optimizer.variables])
    same_weights(*ends)


@pytest.mark.parametrize("has_ids", [False, True])
def test_a_bad_batch_leaves_no_trace_in_adam(has_ids):
    """The gradient of a table of ids is sparse."""
    x = np.abs(2 * X).astype("int32") if has_ids else X
    ends, y = [], Y | {"alpha": np.where(np.arange(21) == 9, 1e30, X[:, 0])}
    for rows in (np.arange(21), np.r_[:7, 14:21]):
        tasks = [TASKS[0], raw("alpha"), TASKS[2]]
        model = embedded(tasks) if has_ids else small_model(tasks)
        model.compile(keras.optimizers.AdamW(0.1, 0.5, global_clipnorm=1), **QUICK)
        with pytest.warns(RuntimeWarning) if len(rows) == 21 else contextlib.nullcontext():
            model.fit(x[rows], {k: v[rows] for k, v in y.items()}, 7, shuffle=False, verbose=0)
        ends.append([*model.weights, *model.optimizer.variables])
    same_weights(*ends, 0)


def test_a_balancer_may_read_like_tasks_outcomes_inside_a_condition_and_outside():
    class Labelled(mtl.balancers.LossBalancer):
        def weights(self, batch):
            def counts():
                return ops.stack([ops.sum(outcome.mask) for outcome in batch.outcomes])

            return ops.cond(batch.count > 1, counts, lambda: 0 * batch.losses) + counts()

    model = small_model([raw("a"), raw("b")])
    model.compile("sgd", balancer=Labelled(), **QUICK)
    y = {"a": X[:, 0], "b": np.where(np.arange(21) < 5, X[:, 1], np.nan)}
    logs = model.train_on_batch(X, y, return_dict=True)
    assert (logs["a_weight"], logs["b_weight"]) == (42, 10)

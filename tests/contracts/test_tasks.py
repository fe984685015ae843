"""What every kind of task must do, the manual's own kind included."""

import keras
import numpy as np
import pytest

import mtl_keras as mtl
from mtl_keras.tasks import KINDS
from tests.contracts.kinds import CASES, planted
from tests.helpers import (
    BALANCERS,
    GRADIENT_BALANCERS,
    QUICK,
    array,
    close,
    only_tensorflow,
    same_weights,
    score,
    with_zero_biases,
)
from tests.runtimes import RUNTIMES, served

every_kind = pytest.mark.parametrize("kind", CASES)


def linear(tasks, shape=(2,), trunk=False, **head):
    keras.utils.set_random_seed(0)
    x = keras.Input(shape, name="x")
    shared = keras.layers.Dense(4, "tanh")(x) if trunk else x
    return mtl.MultiTaskModel(x, {task.name: task.head(shared, **head) for task in tasks}, tasks)


def all_kinds():
    """A model with a task of each kind, and its rows."""
    model = linear([case.make(kind) for kind, case in CASES.items()], trunk=True)
    return model, planted("binary")[0], {kind: planted(kind)[1] for kind in CASES}


def stepped(model, x, y, **options):
    """The logs of a first step, and the weights after it."""
    model.compile(keras.optimizers.SGD(0.1), **QUICK)
    logs = model.train_on_batch(x, y, return_dict=True, **options)
    return [logs["zeta_loss"], logs[f"zeta_{model.tasks[0].main_metric}"]], model.get_weights()


def test_all_kinds_and_their_scores_are_covered():
    assert set(CASES) == {kind.kind for kind in KINDS} | {"TimeToEvent"}
    for case in CASES.values():
        assert case.make("zeta").all_scores.keys() == case.scores.keys()


@every_kind
def test_it_recovers_planted_parameters(kind):
    x, y, truth = planted(kind, rows=40_000)
    model = linear([CASES[kind].make("zeta")])
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.1, 300)), **QUICK)
    model.fit(x, {"zeta": y}, 1000, epochs=8, verbose=0)
    errors = np.abs(model.predict(x, verbose=0)["zeta"] - truth).mean(axis=0)
    assert errors.mean() < 0.04 * truth.std(axis=0).mean()


@every_kind
def test_missing_and_conditional_labels_train_as_if_their_rows_were_absent(kind):
    (x, y, _), make = planted(kind), CASES[kind].make
    kept = np.arange(len(x)) % 3 > 0
    logs, weights = stepped(linear([make("zeta")]), x[kept], {"zeta": y[kept]})
    gaps = y.copy()
    gaps[~kept] = np.nan
    gaps[::6] = -99
    for tasks, labels in (
        ([make("zeta", ignore_label=-99)], {"zeta": gaps}),
        ([make("zeta", given="alpha"), mtl.Task.binary("alpha")], {"zeta": y, "alpha": kept}),
    ):
        model = linear(tasks)
        close(stepped(model, x, labels)[0], logs, 1e-4)
        same_weights(model.get_layer("zeta").get_weights(), weights, 1e-4)


@every_kind
def test_a_weight_counts_as_that_many_rows(kind):
    x, y, _ = planted(kind)
    repeats, model = np.arange(len(x)) % 3, linear([CASES[kind].make("zeta")])
    model.compile(keras.optimizers.SGD(0.1), **QUICK)
    model.train_on_batch(x, {"zeta": y})  # So that both steps below start from the same scale.
    start, found = model.get_weights(), []
    for rows in ((x, y, repeats), (x.repeat(repeats, axis=0), y.repeat(repeats, axis=0))):
        model.set_weights(start)
        found.append([model.train_on_batch(*rows)[0], *model.get_weights()])
    same_weights(*found)


@every_kind
def test_the_head_starts_at_the_best_constant(kind):
    """No nudge of a bias lowers the weighted loss."""
    x, y, _ = planted(kind, rows=600)
    model, weights = linear([CASES[kind].make("zeta")], kernel_initializer="zeros"), x[:, 0] + 1.5
    model.compile(keras.optimizers.SGD(0.0), **QUICK)
    best = model.train_on_batch(x, y, weights)[0]
    nudged = []
    for bias in model.get_layer("zeta").biases:
        start = array(bias)
        for nudge in np.vstack([np.eye(start.size), -np.eye(start.size)]) * 0.03:
            bias.assign(start + nudge)
            nudged.append(model.train_on_batch(x, y, weights)[0])
        bias.assign(start)
    assert min(nudged) > best - 1e-6
    assert max(nudged) > best + 1e-5


@every_kind
def test_report_and_logs_match_an_independent_reference(kind):
    """With two like tasks, so that they are fused, and on batches of unequal size."""
    case, names = CASES[kind], ["zeta", "alpha"]
    x, y = (
        planted(kind, 150)[0],
        {name: planted(kind, 150, seed)[1] for seed, name in enumerate(names)},
    )
    y["zeta"][::3] = np.nan
    model = linear([case.make(name) for name in names])
    model.compile(keras.optimizers.SGD(0.0), metrics=list(case.scores), **QUICK)
    logs = model.fit(x, y, 64, verbose=0).history
    table, predictions = (
        mtl.report(model, x, y, metrics=list(case.scores)),
        model.predict(x, verbose=0),
    )
    for name, labels in y.items():
        kept = ~np.isnan(labels.reshape(len(x), -1)[:, 0])
        pair = labels[kept], predictions[name][kept].astype(float)
        for metric, reference in case.scores.items():
            close(table.at[name, metric], reference(*pair), 1e-4)
            close(logs[f"{name}_{metric}"], [reference(*pair)], 1e-3 if metric == "auc" else 1e-4)
        if case.loss:
            close(logs[f"{name}_loss"], [case.loss(*pair)], 1e-4)
    for metric in case.scores:
        close(logs[f"mean_{metric}"], [table[metric].mean()], 1e-3)


@every_kind
def test_like_tasks_train_as_on_the_plain_path(kind):
    names, found = ["zeta", "alpha"], []
    x, y = planted(kind)[0], {name: planted(kind, seed=s)[1] for s, name in enumerate(names)}
    y["zeta"][::3] = np.nan
    for optimize in (True, False):
        model = linear([CASES[kind].make(name) for name in names], trunk=True)
        model.compile("sgd", balancer="upgrad", optimize=optimize, **QUICK)
        logs = model.fit(x, y, 48, shuffle=False, verbose=0).history
        found.append([*(logs[key] for key in sorted(logs)), *model.get_weights()])
    same_weights(*found, 1e-4)


def test_each_kind_scores_positions_as_it_does_rows():
    flat, x, y = all_kinds()
    sequences = linear(flat.tasks, shape=(None, 2), trunk=True)
    for labels in y.values():
        labels[::5] = np.nan
    folded = keras.tree.map_structure(lambda a: a.reshape(24, 4, *a.shape[1:]), (x, y))
    logs = []
    for model, rows in ((flat, (x, y)), (sequences, folded)):
        model.compile("sgd", **QUICK)
        logs.append(model.train_on_batch(*rows))
    close(*logs, 1e-4)
    close(mtl.report(sequences, *folded).to_numpy().tolist(), mtl.report(flat, x, y), 1e-4)


@pytest.mark.parametrize("cls", [c for c in BALANCERS if c not in GRADIENT_BALANCERS])
def test_every_loss_balancer_takes_every_kind(cls):
    model, x, y = all_kinds()
    model.compile("sgd", balancer=cls(), run_eagerly=True, jit_compile=False)
    logs = model.train_on_batch(x, y, return_dict=True)
    assert all(0 < logs[f"{kind}_{part}"] < 1000 for kind in y for part in ("loss", "weight"))


@pytest.mark.parametrize("size", [0.0, 1e4])
def test_features_of_any_size_give_finite_steps(size):
    tasks = [case.make(kind) for kind, case in CASES.items() if kind != "TimeToEvent"]
    model, x = with_zero_biases(linear(tasks)), planted("binary")[0] * size
    model.compile("adam", **QUICK)
    model.train_on_batch(x, {task.name: planted(task.name)[1] for task in tasks})
    assert all(
        np.isfinite(v).all() for v in [*model.get_weights(), *model.predict_on_batch(x).values()]
    )


@every_kind
def test_a_bad_label_names_the_task(kind):
    x, y, _ = planted(kind)
    y[5] = CASES[kind].bad_label
    model = linear([CASES[kind].make("zeta")])
    model.compile()
    with pytest.raises(ValueError, match=rf"Task 'zeta' has the label \[?{CASES[kind].bad_label}"):
        model.fit(x, {"zeta": y}, verbose=0)
    assert model.get_layer("zeta").is_unset


@pytest.fixture(scope="module")
def trained():
    model, x, y = all_kinds()
    model.compile("adam", **QUICK)
    model.fit(x, y, verbose=0)
    return model, x, y


def test_each_kind_reloads_and_draws(trained, tmp_path):
    model, x, y = trained
    model.save(tmp_path / "model.keras")
    loaded = mtl.load_model(tmp_path / "model.keras")
    assert loaded.tasks == model.tasks == keras.models.clone_model(model).tasks
    assert score(loaded, x, y) == score(model, x, y)
    assert len(mtl.plot.representation(model, x, y).axes) >= len(y)
    assert mtl.diagnose(model, x, y).table.at["direction", "labels"] == len(x)


@only_tensorflow
@pytest.mark.parametrize("format", RUNTIMES)
@pytest.mark.slow
def test_each_kind_exports(trained, format, tmp_path):
    model, x, _ = trained
    found = served(model, format, {"x": x[:3].tolist()}, tmp_path)
    for name, expected in model.predict(x[:3], verbose=0).items():
        close(found[name], expected, 1e-4)

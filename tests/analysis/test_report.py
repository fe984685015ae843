"""Exact scores, and the diagnosis of gradients."""

import keras
import numpy as np
import sklearn.metrics
from keras import layers

import mtl_keras as mtl
from mtl_keras import Task
from tests.helpers import (
    QUICK,
    array,
    close,
    data_for,
    linear_loss,
    mixed_tasks,
    same_weights,
    small_model,
)


def test_report_matches_scikit_learn_on_the_labelled_rows():
    tasks = [
        Task.binary("zeta"),
        Task.regression("alpha", given="zeta"),
        Task.multiclass("mu", ["c", "a", "b"]),
    ]
    model, (x, y) = small_model(tasks), data_for(tasks, 200)
    p, ids, m = model.predict(x, verbose=0), y["mu"].astype(int), sklearn.metrics
    y["mu"] = np.where(np.arange(200) < 50, None, np.array(["c", "a", "b"])[ids])
    table, clicked, guesses = mtl.report(model, x, y), y["zeta"] == 1, p["mu"][50:].argmax(1)
    assert table["labels"].to_dict() == {"zeta": 200, "alpha": clicked.sum(), "mu": 150}
    close(table.loc["zeta", "auc"], m.roc_auc_score(y["zeta"], p["zeta"]))
    close(
        table.loc["alpha", "mae"], m.mean_absolute_error(y["alpha"][clicked], p["alpha"][clicked])
    )
    close(table.loc["mu", "balanced_accuracy"], m.balanced_accuracy_score(ids[50:], guesses))
    expected = m.classification_report(ids[50:], guesses, output_dict=True, zero_division=0)["1"]
    close(mtl.report(model, x, y, by_class=True).loc[("mu", "a")].tolist(), list(expected.values()))


def test_an_undefined_score_is_nan():
    tasks = [Task.binary("zeta"), Task.regression("alpha")]
    table = mtl.report(small_model(tasks), np.ones((2, 6)), {"zeta": [0, 0], "alpha": [np.nan] * 2})
    assert np.isnan([table.loc["zeta", "auc"], table.loc["alpha", "rmse"]]).all()


def pulling(directions):
    """A model whose tasks have these gradients on every batch."""
    x = keras.Input((1,))
    shared = layers.Dense(2, use_bias=False)(x)
    model = mtl.MultiTaskModel(x, dict.fromkeys(directions, shared * 1))
    model.compile(keras.optimizers.SGD(0.0), linear_loss, **QUICK)
    return (
        model,
        np.ones((64, 1)),
        {name: np.tile(np.float32(d), (64, 1)) for name, d in directions.items()},
    )


DIRECTIONS = {"main": [1, 0], "friend": [3, 4], "bully": [-60, 80], "apart": [0, 2]}


def test_diagnose_finds_who_dominates_helps_and_conflicts():
    found = mtl.diagnose(*pulling(DIRECTIONS))
    close(found.norms.tolist(), [1, 5, 100, 2])
    close(found.cosines["main"].tolist(), [1, 0.6, -0.6, 0])
    assert found.table["for_main"].tolist() == ["main", "helpful", "harmful", "unclear"]
    assert found.dominant == "bully"
    assert "'main' and 'bully' conflict" in str(found)
    bars = mtl.plot.conflicts(found).axes[0].patches
    close([bar.get_width() for bar in bars], [1, 5, 100, 2])


def test_diagnose_changes_nothing_and_reports_label_entropy():
    tasks = mixed_tasks()
    model, (x, y) = (
        small_model(tasks, layers.BatchNormalization(), layers.Dropout(0.5)),
        data_for(tasks, 200),
    )
    y["zeta"] = np.arange(200) < 2
    before = [array(variable) for variable in model.variables]
    found = mtl.diagnose(model, x, y, batches=4)
    same_weights(model.variables, before, 0)
    assert not model.compiled
    close(found.table.loc["zeta", "label_entropy"], 0.0808, 1e-4)
    assert any("['zeta'] nearly always" in line for line in found.advice)


def test_the_callback_logs_conflicts():
    model, x, y = pulling(DIRECTIONS)
    logs = model.fit(x, y, epochs=2, callbacks=[mtl.callbacks.Conflicts(x, y)], verbose=0).history
    close(logs["bully_gradient_norm"] + logs["conflict_rate"], [100, 100, 1 / 6, 1 / 6])
    close(logs["mean_cosine"][0], (0.6 - 0.6 + 0 + 0.28 + 0.8 + 0.8) / 6)

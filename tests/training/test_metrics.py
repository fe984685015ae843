"""Metrics and logs."""

import keras
import numpy as np
import pytest
import sklearn.metrics
from keras import ops

import mtl_keras as mtl
from mtl_keras import Task
from tests.helpers import QUICK, close, data_for, echo_model, logit, mixed_tasks, score, small_model


def test_one_metric_object_never_pools_two_tasks():
    x = keras.Input((2,))
    tasks = [Task.binary("zeta"), Task.binary("alpha")]
    outputs = {task.name: ops.sigmoid(x[:, i : i + 1]) for i, task in enumerate(tasks)}
    model = mtl.MultiTaskModel(x, outputs, tasks)
    logits = np.tile(logit([0.75, 0.25]).T, (4, 1))
    for metrics in (None, [keras.metrics.AUC()]):
        model.compile(metrics=metrics)
        logs = score(model, logits, {"zeta": [1, 1, 1, 0], "alpha": [0, 0, 0, 1]})
        close([logs["zeta_auc"], logs["alpha_auc"]], [0.5, 0.5])


def test_auc_is_right_for_a_rare_label():
    rng = np.random.default_rng(0)
    logits = rng.normal(-7.3, 0.8, (100_000, 1))
    labels = rng.random(100_000) < 1 / (1 + np.exp(-logits[:, 0]))
    model = echo_model([Task.binary("buy")])
    model.compile()
    logged = score(model, logits, {"buy": labels}, batch_size=10_000)["buy_auc"]
    assert labels.mean() < 0.0015
    assert logged == pytest.approx(sklearn.metrics.roc_auc_score(labels, logits), abs=5e-4)


def test_metrics_match_scikit_learn_on_the_labelled_rows():
    tasks = [*mixed_tasks(), Task.multilabel("tags", 3)]
    x, y = data_for(tasks, rows=300)
    model = small_model(tasks)
    f1 = keras.metrics.F1Score("macro", name="f1")
    model.compile(
        metrics={
            "zeta": ["auc", "accuracy", "Precision"],
            "alpha": ["rmse", keras.metrics.R2Score()],
            "mu": ["accuracy", f1],
        }
    )
    p = {name: values[100:] for name, values in model.predict(x, verbose=0).items()}
    known = {name: labels[100:].copy() for name, labels in y.items()}
    for labels in y.values():
        labels[:100] = np.nan
    m, logs = sklearn.metrics, score(model, x, y)
    expected = {
        "zeta_auc": m.roc_auc_score(known["zeta"], p["zeta"]),
        "zeta_accuracy": m.accuracy_score(known["zeta"], p["zeta"] > 0.5),
        "zeta_Precision": m.precision_score(known["zeta"], p["zeta"] > 0.5),
        "alpha_rmse": m.root_mean_squared_error(known["alpha"], p["alpha"]),
        "alpha_r2_score": m.r2_score(known["alpha"], p["alpha"]),
        "mu_accuracy": m.accuracy_score(known["mu"], p["mu"].argmax(1)),
        "mu_f1": m.f1_score(known["mu"], p["mu"].argmax(1), average="macro"),
        "tags_auc": m.roc_auc_score(known["tags"], p["tags"]),
    }
    assert {key: logs[key] for key in expected} == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("monitor", "epochs"), [("val_click_auc", 4), ("val_price_loss", 2)])
def test_early_stopping_knows_which_way_is_better(monitor, epochs):
    class Rising(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            assert monitor in logs
            logs[monitor] = float(epoch)

    tasks = [Task.binary("click"), Task.regression("price")]
    keras.metrics.AUC()  # The next one is named "auc_1" or later.
    model = small_model(tasks)
    model.compile(metrics={"click": keras.metrics.AUC()}, **QUICK)
    callbacks = [Rising(), keras.callbacks.EarlyStopping(monitor, patience=1)]
    history = model.fit(
        *data_for(tasks), epochs=4, validation_split=0.25, callbacks=callbacks, verbose=0
    )
    assert len(history.epoch) == epochs


def test_loss_keeps_the_fixed_weights_under_a_balancer():
    tasks = mixed_tasks()
    model = small_model(tasks)
    model.compile(loss_weights={"mu": 0.5}, balancer="rlw", **QUICK)
    logs = model.fit(*data_for(tasks), validation_split=0.25, verbose=0).history
    for prefix in ("", "val_"):
        parts = [logs[f"{prefix}{task.name}_loss"][0] for task in tasks]
        close(logs[f"{prefix}loss"][0], np.dot(parts, [1, 1, 0.5]))
    close(sum(logs[f"{task.name}_weight"][0] for task in tasks), 1)
    assert "val_mu_weight" not in logs

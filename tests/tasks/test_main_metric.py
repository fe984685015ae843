"""Choosing the scores that are logged, reported and ranked by."""

import keras
import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import average_precision_score

import mtl_keras as mtl
from mtl_keras import Task
from mtl_keras.analysis.comparison import BASELINE
from mtl_keras.training.objective import score_metrics
from tests.helpers import QUICK, close, data_for, mixed_tasks, score, small_model

TASKS = [
    Task.binary("zeta", main_metric="log_loss"),
    Task.regression("alpha", main_metric="spearman"),
]
X, Y = data_for(TASKS, rows=200)


def test_the_default_columns_stay_and_further_ones_follow():
    tasks = [*mixed_tasks(), Task.multilabel("tags", 2)]
    model, rows = small_model(tasks), data_for(tasks)
    default = mtl.report(model, *rows)
    assert list(default) == [
        *("labels", "auc", "average_precision", "log_loss", "accuracy", "balanced_accuracy", "f1"),
        *("rmse", "mae", "r2"),
    ]
    more = mtl.report(model, *rows, metrics=["mean_iou", "rmse"])
    assert more.drop(columns="mean_iou").equals(default)
    assert more["mean_iou"].isna().tolist() == [False, True, False, False]
    with pytest.raises(ValueError, match=r"`metrics`.*'spearman'.*'kendall'"):
        mtl.report(model, *rows, metrics=["kendall"])


def test_it_is_reported_and_logged_even_beside_other_metrics():
    model = small_model(TASKS)
    model.compile(metrics={"alpha": ["mae"]}, **QUICK)
    expected = stats.spearmanr(Y["alpha"], model.predict_on_batch(X)["alpha"]).statistic
    close(mtl.report(model, X, Y).at["alpha", "spearman"], expected)
    close(score(model, X, Y)["alpha_spearman"], expected)


def test_callbacks_get_its_direction(tmp_path):
    model = small_model(TASKS)
    model.compile(keras.optimizers.Adam(0.01), **QUICK)
    # Both improve at every epoch, one upwards and one downwards.
    stops = [keras.callbacks.EarlyStopping(f"val_{t.name}_{t.main_metric}") for t in TASKS]
    logs = model.fit(X, Y, 50, 4, 0, stops, validation_data=(X, Y)).history
    assert len(logs["loss"]) == 4
    assert [stop.best for stop in stops] == [logs[stop.monitor][-1] for stop in stops]


def test_compare_ranks_by_it():
    def make(x, tasks):
        model = mtl.models.shared_bottom(x, tasks, bottom_units=4, tower_units=())
        model.compile(keras.optimizers.Adam(0.05), **QUICK)
        return model

    test = data_for(TASKS, seed=1)
    splits = {"validation_data": data_for(TASKS, seed=2), "test_data": test}
    found = mtl.compare({"joint": make}, TASKS, X, Y, 1, 3, verbose=False, **splits)
    joint, alone = found.table.loc["joint"], found.table.loc[BASELINE]
    scores = mtl.report(found.best, *test)
    for task, sign in zip(TASKS, (-1, 1), strict=True):
        key = f"{task.name}_{task.main_metric}"
        close(joint[key], scores.at[task.name, task.main_metric])
        close(joint[f"{task.name}_gain"], 100 * sign * (joint[key] - alone[key]) / abs(alone[key]))


def test_beyond_its_room_a_logged_score_comes_from_an_even_sample(monkeypatch):
    """The rows are sorted, so that neither the first nor the last would do."""
    monkeypatch.setattr(score_metrics, "_MOST_ENTRIES", 4096)
    rng, task = np.random.default_rng(0), Task.binary("zeta", main_metric="average_precision")
    x = rng.normal(size=(40_000, 6)).astype("float32")
    y, model = rng.random(len(x)) < np.linspace(0, 1, len(x)), small_model([task])
    model.compile(**QUICK)
    found = [score(model, x, y, batch_size=n)["zeta_average_precision"] for n in (1000, 1000, 500)]
    exact = average_precision_score(y, model.predict_on_batch(x)["zeta"])
    assert found[0] == found[1] == found[2] != exact
    assert abs(found[0] - exact) < 0.025


def test_a_score_that_takes_no_weights_is_refused_as_a_weighted_metric():
    with pytest.raises(ValueError, match="Task 'alpha' has 'spearman' in `weighted_metrics`"):
        small_model(TASKS).compile(weighted_metrics={"alpha": ["spearman"]})

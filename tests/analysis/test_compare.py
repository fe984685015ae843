"""Comparing candidates with single-task baselines."""

import keras
import numpy as np
import pandas as pd
import pytest

import mtl_keras as mtl
from mtl_keras import Task
from mtl_keras.analysis.comparison import BASELINE, Comparison
from mtl_keras.analysis.runs import Run, Runner
from mtl_keras.analysis.splitting import make_splits
from tests.helpers import QUICK, close, data_for, same_weights
from tests.tables.frames import TASKS, make_frame

SCORED = [Task.multiclass("topic", 3), Task.regression("price")]


def runs(topic, price, seed_noise=1e-4, row_noise=0.0):
    def run(shift):
        scores = {"topic": topic + shift, "price": price + shift}
        folds = {name: [score - row_noise, score + row_noise] * 5 for name, score in scores.items()}
        return Run(scores, scores, folds, 10, 1.0, {})

    return [run(shift) for shift in (-seed_noise, 0, seed_noise)]


def test_gains_are_positive_when_better_and_negative_transfer_is_flagged():
    table = Comparison(SCORED, {BASELINE: runs(0.8, 2.0), "joint": runs(0.84, 2.2)}, {}, None).table
    close(table.loc["joint", ["topic_gain", "price_gain", "mean_gain"]].tolist(), [5, -10, -2.5])
    assert table.loc["joint", ["negative_transfer", "verdict"]].tolist() == ["price", "worse"]


@pytest.mark.parametrize("noise", [{"seed_noise": 0.2}, {"row_noise": 0.05}])
def test_a_gain_within_the_noise_is_no_clear_difference(noise):
    table = Comparison(
        SCORED, {BASELINE: runs(0.8, 2.0), "joint": runs(0.84, 2.0, **noise)}, {}, None
    ).table
    assert table.loc["joint", ["negative_transfer", "verdict"]].tolist() == [
        "",
        "no clear difference",
    ]


def test_one_seed_gives_no_verdict():
    one_each = {BASELINE: runs(0.8, 2.0)[1:2], "joint": runs(0.9, 3.0)[1:2]}
    found = Comparison(SCORED, one_each, {}, None)
    assert found.table.loc["joint", ["negative_transfer", "verdict"]].tolist() == ["", "no verdict"]
    assert pd.isna(found.table.loc["joint", "mean_gain_margin"])
    assert found.summary[0].endswith("is -18.75%: no verdict.")


def test_the_winner_is_chosen_on_validation():
    lucky = runs(0.99, 1.0)
    for run in lucky:
        run.validation = {"topic": 0.5, "price": 3.0}
    found = Comparison(
        SCORED, {BASELINE: runs(0.8, 2.0), "lucky": lucky, "sound": runs(0.8, 1.9)}, {}, None
    )
    assert found.best_name == "sound"


def test_groups_stay_on_one_side():
    frame = make_frame()
    splits = make_splits([task.name for task in TASKS], frame, None, "user_id", None, None, 0.4)
    users = [set(part.x["user_id"]) for part in (splits.train, splits.validation, splits.test)]
    assert list(map(len, users)) == [6, 2, 2]
    assert len(set.union(*users)) == 10


def make(x, tasks):
    model = mtl.models.shared_bottom(x, tasks, bottom_units=8, tower_units=())
    model.compile(keras.optimizers.Adam(0.02), loss_weights={tasks[1].name: 0.5}, **QUICK)
    return model


def broken(x, tasks):
    raise RuntimeError("out of <memory>")


def test_a_whole_comparison_survives_a_failure_resumes_and_saves(tmp_path, monkeypatch, capsys):
    candidates = {"broken": broken, "<b>one</b>": make, "twin": make}
    test = make_frame(200, seed=2).assign(城市="only in test")
    options = {
        "seeds": 1,
        "epochs": 3,
        "validation_data": make_frame(200, seed=1),
        "test_data": test,
        "folder": tmp_path,
    }
    with pytest.warns(RuntimeWarning, match="'broken' failed"):
        first = mtl.compare(candidates, TASKS, make_frame(), **options)
    assert "<b>one</b>, seed 0: 3 epochs" in capsys.readouterr().out
    assert list(first.table.index) == [BASELINE, "<b>one</b>", "twin", "broken"]
    assert "There is no clear difference between '<b>one</b>' and ['twin']." in first.summary
    assert "only in test" not in first.best.get_layer("table").description
    close(
        mtl.report(first.best, test).loc["clicked", "auc"], first.table.loc["twin", "clicked_auc"]
    )

    monkeypatch.setattr(Runner, "_train", broken)
    second = mtl.compare({"twin": make}, TASKS, make_frame(), **options)
    pd.testing.assert_series_equal(second.table.loc["twin"], first.table.loc["twin"])
    same_weights(second.best.weights, first.best.weights, 0)
    with pytest.warns(RuntimeWarning), pytest.raises(RuntimeError, match="memory"):
        mtl.compare({"twin": make}, TASKS, make_frame(seed=5), **options)

    first.save(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert page.count('src="data:image/png') == page.count("src=") == 3
    assert "&lt;b&gt;one" in page
    assert "<b>" not in page
    assert "<memory>" not in page


def test_arrays_and_a_conditional_task():
    tasks = [Task.binary("zeta"), Task.regression("alpha", given="zeta")]
    x, y = data_for(tasks, rows=400)
    y["alpha"][y["zeta"] == 0] = 1e6
    found = mtl.compare({"joint": make}, tasks, x, y, seeds=[4], epochs=2, verbose=False)
    assert (found.table["alpha_rmse"] < 30).all()
    assert found.table["parameters"].tolist() == [2 * (56 + 9), 56 + 2 * 9]


def test_each_input_gets_its_own_array_in_whatever_order_a_candidate_uses_them():
    u, v = np.random.default_rng(0).normal(size=(2, 200, 1)).astype("float32")
    tasks = [Task.regression("x", standardize=False)]

    def second_only(x, tasks):
        joined = keras.layers.Concatenate()([x[1], x[0]])
        model = mtl.models.shared_bottom(joined, tasks, bottom_units=(), tower_units=())
        model.get_layer("x").set_weights([np.float32([[1], [0]]), np.zeros(1)])
        model.compile(keras.optimizers.SGD(0.0), **QUICK)
        return model

    found = mtl.compare({"a": second_only}, tasks, [u, v], {"x": v}, 1, 1, verbose=False)
    close(found.table["x_rmse"].tolist(), [0, 0])
    close(found.best.predict_on_batch([u, v])["x"], v)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"candidates": [make]}, "`candidates` must map"),
        ({"seeds": 0}, "`seeds`"),
        ({"tasks": [Task.binary("mean")]}, "task 'mean' would be overwritten.*Rename"),
        ({"groups": "user"}, "`groups`.*user_id"),
        ({"test_data": make_frame(9)}, "both `validation_data` and `test_data`"),
        ({"x": make_frame(99).drop(columns="clicked")}, r"no labels for \['clicked'\]"),
    ],
)
def test_bad_arguments_fail_before_any_training(options, message):
    with pytest.raises(ValueError, match=message):
        mtl.compare(**{"candidates": {"a": broken}, "tasks": TASKS, "x": make_frame(99), **options})

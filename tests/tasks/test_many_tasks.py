"""A matrix of labels, balanced classes, and means over tasks in the logs."""

import keras
import numpy as np
import pandas as pd
import pytest
from sklearn.utils.class_weight import compute_sample_weight

import mtl_keras as mtl
from mtl_keras import Task
from mtl_keras.analysis.splitting import make_splits
from tests.helpers import QUICK, close, data_for, mixed_tasks, same_weights, score, small_model

TASKS = mixed_tasks()
X, Y = data_for(TASKS, rows=40)
Y["zeta"][:9] = Y["mu"][30:33] = np.nan
MATRIX = np.column_stack(list(Y.values()))


def trained(*data, tasks=TASKS, **options):
    model = small_model(tasks)
    model.compile("sgd", **QUICK)
    model.fit(*data, shuffle=False, verbose=0, **options)
    return model


def test_a_matrix_has_the_tasks_in_order():
    weights = np.random.default_rng(0).random(MATRIX.shape)
    model = trained(X, Y, sample_weight=dict(zip(Y, weights.T, strict=True)))
    same_weights(trained(X, MATRIX, sample_weight=weights).weights, model.weights, 0)
    masked = np.ma.masked_equal(np.nan_to_num(MATRIX, nan=-1), -1)
    for matrix in (MATRIX, MATRIX.astype(object), masked, keras.ops.convert_to_tensor(MATRIX)):
        assert score(model, X, matrix) == score(model, X, Y)
        assert mtl.report(model, X, matrix).equals(mtl.report(model, X, Y))
    parts = [make_splits(list(Y), X, y, None, None, None, 0.5).test.y for y in (MATRIX, Y)]
    close(*(np.column_stack(list(part.values())) for part in parts), 0)


def test_a_table_is_read_by_its_names_and_never_by_position():
    model = trained(X, Y)
    assert score(model, X, pd.DataFrame(MATRIX[:, ::-1], columns=list(Y)[::-1])) == score(
        model, X, Y
    )
    with pytest.raises(ValueError, match="zeta"):
        score(model, X, pd.DataFrame(MATRIX))


@pytest.mark.parametrize(
    ("tasks", "matrix"),
    [(TASKS, MATRIX[:, :2]), (TASKS, MATRIX.T), ([*TASKS[:2], Task.multilabel("mu", 2)], MATRIX)],
)
def test_a_matrix_that_does_not_fit_is_refused(tasks, matrix):
    with pytest.raises(ValueError, match=r"one label a row, an array shaped \(rows, 3\)"):
        trained(X, matrix, tasks=tasks)


def balanced(labels):
    weights, known = np.ones(len(labels)), ~np.isnan(labels)
    weights[known] = compute_sample_weight("balanced", labels[known])
    return weights


def test_balanced_weights_are_scikit_learns_for_the_training_labels():
    train = {name: labels[:32] for name, labels in Y.items()}
    weights = {name: balanced(train[name]) for name in ("zeta", "mu")}
    expected = trained(X[:32], train, batch_size=16, sample_weight=weights).weights

    class Batches(keras.utils.PyDataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return X[16 * index :][:16], MATRIX[16 * index :][:16]

    for model in (
        trained(X, Y, batch_size=16, class_weight="balanced", validation_split=0.2),
        trained(Batches(), class_weight=dict.fromkeys(weights, "balanced")),
    ):
        same_weights(model.weights, expected)


def test_each_label_of_a_multilabel_task_is_balanced_alone():
    tasks, y = [Task.multilabel("tags", 2)], np.column_stack([Y["zeta"], X[:, 1] > 1])
    weights = np.column_stack([balanced(column) for column in y.T])
    models = (
        trained(X, y, tasks=tasks, **o)
        for o in ({"class_weight": "balanced"}, {"sample_weight": weights})
    )
    same_weights(*(model.weights for model in models))


@pytest.mark.parametrize(
    ("data", "class_weight", "message"),
    [
        ((iter([(X, Y)]),), "balanced", "may not end or start again"),
        ((X, Y), {"alpha": "balanced"}, "Task 'alpha' has no classes"),
        ((X, Y), "auto", "must be \"balanced\".*'auto'"),
    ],
)
def test_weights_that_cannot_be_balanced_are_refused(data, class_weight, message):
    with pytest.raises(ValueError, match=message):
        trained(*data, class_weight=class_weight)


def binary_tasks(*names):
    tasks = list(map(Task.binary, names))
    model = small_model(tasks)
    model.compile(keras.optimizers.Adam(0.01), **QUICK)
    return model, *data_for(tasks)


def test_a_mean_leaves_out_undefined_scores_and_callbacks_get_its_direction():
    model, x, y = binary_tasks("zeta", "alpha", "mu")
    stop = keras.callbacks.EarlyStopping("val_mean_auc")
    logs = model.fit(x, y, 16, 3, 0, [stop], validation_data=(x, y | {"mu": y["mu"] * 0})).history
    close(logs["mean_auc"], np.mean([logs[f"{name}_auc"] for name in y], axis=0))
    close(logs["val_mean_auc"], np.add(logs["val_zeta_auc"], logs["val_alpha_auc"]) / 2)
    assert stop.best == logs["val_mean_auc"][2]
    assert np.isnan(score(model, x, {name: y[name] * 0 for name in y})["mean_auc"])


def test_a_mean_replaces_no_key_and_moves_no_entry_of_the_list():
    model, x, y = binary_tasks("mean", "alpha")
    close(score(model, x, y)["mean_auc"], mtl.report(model, x, y).at["mean", "auc"], 1e-3)
    model, x, y = binary_tasks("zeta", "alpha")
    names = ["loss", "zeta_loss", "alpha_loss", "zeta_auc", "alpha_auc"]
    assert model.metrics_names == names
    assert model.evaluate(x, y, verbose=0) == [score(model, x, y)[name] for name in names]
    assert not any(key.startswith("mean") for key in score(trained(X, Y), X, Y))


@pytest.mark.parametrize(("count", "shows_tasks"), [(2, True), (12, False)])
def test_the_bar_shows_means_where_the_tasks_do_not_fit(count, shows_tasks, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    model, x, y = binary_tasks(*(f"assay_{i}" for i in range(count)))
    logs = model.fit(x, y, validation_data=(x, y), verbose=1).history
    model.evaluate(x, y, verbose=2)
    shown = capsys.readouterr().out
    assert "val_mean_auc" in shown
    assert ("assay_" in shown) == shows_tasks
    assert "val_assay_1_auc" in logs

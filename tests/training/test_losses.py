"""Losses and their weights, by task name."""

import math

import keras
import numpy as np
import pytest
from keras import layers, ops

import mtl_keras as mtl
from mtl_keras import Task
from tests.helpers import (
    BACKEND,
    QUICK,
    close,
    data_for,
    echo_model,
    head_weights,
    logit,
    name_of,
    raw,
    same_weights,
    score,
    small_model,
    tf_dataset,
)

ZEROS = np.zeros((2, 1), "float32")
NAN = np.nan


@pytest.mark.parametrize("form", ["declared", "reversed", "lists"])
def test_every_argument_pairs_with_its_own_task(form):
    def arrange(zeta, alpha):
        forms = {
            "declared": {"zeta": zeta, "alpha": alpha},
            "reversed": {"alpha": alpha, "zeta": zeta},
        }
        return forms.get(form, [zeta, alpha])

    model = echo_model([raw("zeta"), raw("alpha")])
    model.compile(loss=arrange("mse", "mae"), loss_weights=arrange(1, 0.2), metrics=["mae"])
    y = arrange(np.full(2, 2.0), np.full(2, 3.0))
    expected = {"loss": 4.6, "zeta_loss": 4, "alpha_loss": 3, "zeta_mae": 2, "alpha_mae": 3}
    assert score(model, ZEROS, y) == pytest.approx({**expected, "mean_mae": 2.5})
    assert model.evaluate(ZEROS, y, verbose=0) == pytest.approx(list(expected.values()))
    assert model.metrics_names == list(expected)
    assert list(model.predict(ZEROS, verbose=0)) == ["zeta", "alpha"]


def test_sample_weight_for_one_task_leaves_the_other_alone():
    model = echo_model([raw("zeta"), raw("alpha")])
    model.compile(weighted_metrics={"zeta": "mae"})
    y = {"zeta": [1.0, 3.0], "alpha": [1.0, 3.0]}
    logs = score(model, ZEROS, y, sample_weight={"zeta": [3, 1]})
    close([logs["zeta_loss"], logs["alpha_loss"], logs["zeta_mae"]], [6, 5, 1.5])
    close(logs["zeta_rmse"], 5**0.5)
    with pytest.raises(ValueError, match=r"sample_weight.*zetta.*\['zeta', 'alpha'\]"):
        score(model, ZEROS, y, sample_weight={"zetta": [3, 1]})


def test_a_single_task_keeps_its_prefix():
    model = echo_model([Task.binary("click")])
    model.compile(**QUICK)
    history = model.fit(ZEROS, {"click": [0, 1]}, verbose=0).history
    assert set(history) == {"loss", "click_loss", "click_auc"}


@pytest.mark.parametrize("as_dataset", [False, True])
def test_class_weight_is_by_task(as_dataset):
    model = echo_model([Task.binary("click"), Task.binary("buy")])
    model.compile(keras.optimizers.SGD(0.0), **QUICK)
    data = (logit([0.8, 0.2]), {"click": np.float32([1, 0]), "buy": np.float32([1, 0])})
    given = [tf_dataset(data, 2)] if as_dataset else data
    logs = model.fit(*given, class_weight={"click": {0: 1, 1: 3}}, verbose=0).history
    close(logs["click_loss"] + logs["buy_loss"], [0.44629, 0.22314])


def test_class_weight_uses_class_values_and_spares_validation():
    model = echo_model([Task.multiclass("pet", ["dog", "cat"])])
    model.compile(keras.optimizers.SGD(0.0), **QUICK)
    y = {"pet": ["cat", "dog", "cat", "cat"]}
    options = {"class_weight": {"pet": {"cat": 3}}, "validation_split": 0.5, "verbose": 0}
    logs = model.fit(np.zeros((4, 2)), y, **options).history
    close(logs["pet_loss"] + logs["val_pet_loss"], [2 * math.log(2), math.log(2)])


def test_missing_labels_leave_the_loss_the_metrics_and_the_gradient():
    model = echo_model([raw("price")])
    model.compile(keras.optimizers.SGD(1.0), metrics=["mae"], **QUICK)
    assert score(model, np.zeros((1, 1)), {"price": [-1.0]})["price_loss"] == 1
    x = np.float32([[0], [1000], [0]])
    logs = model.train_on_batch(x, {"price": [1, NAN, 3]}, return_dict=True)
    close([logs["price_loss"], logs["price_mae"]], [5, 2])
    close(np.concatenate(head_weights(model, "price"), axis=None), [1, 4])


def test_epoch_figures_average_over_labels_not_batches():
    model = echo_model([raw("price")])
    model.compile()
    logs = score(model, np.zeros((4, 1)), {"price": [1, 1, NAN, 4]}, batch_size=2)
    close(logs["price_loss"], 6)


def test_a_label_may_be_missing_from_part_of_a_row():
    model = echo_model([raw("size", 2), Task.multilabel("tags", 2)])
    model.compile(metrics={"size": ["mae"], "tags": ["accuracy", keras.metrics.Recall()]})
    y = {"size": [[1, NAN], [3, 5]], "tags": [[1, NAN], [0, 1]]}
    logs = score(model, np.float32([[1, 9], [1, -1]]), y)
    softplus = np.logaddexp(0, [-1, 1, 1]).mean()
    close([logs[k] for k in ("size_loss", "size_mae", "tags_loss")], [40 / 3, 8 / 3, softplus])
    close([logs["tags_accuracy"], logs["tags_recall"]], [1 / 3, 1 / 2])


def test_targets_are_standardised_for_the_loss_only():
    model = echo_model([Task.regression("price")])
    model.compile(keras.optimizers.SGD(0.0), **QUICK)
    x = np.zeros((4, 1))
    logs = model.fit(x, {"price": [90, NAN, 110, 5000]}, validation_split=0.25, verbose=0).history
    close(logs["price_loss"] + logs["price_rmse"], [1, 10])
    model.fit(x, {"price": [1, 2, 3, 4]}, verbose=0)
    close(model.predict(np.float32([[0], [1]]), verbose=0)["price"], [[100], [110]])


def test_given_statistics_and_a_constant_target():
    model = echo_model([Task.regression("zeta", mean=5, std=2), Task.regression("alpha")])
    model.compile(keras.optimizers.SGD(0.0), **QUICK)
    model.fit(ZEROS, {"zeta": [0, 1], "alpha": [7, 7]}, verbose=0)
    close(list(model.predict(np.ones((1, 1)), verbose=0).values()), [[[7]], [[8]]])


def test_an_output_without_a_head_stays_in_the_targets_units(tmp_path):
    x = keras.Input((1,))
    output = layers.Dense(1, kernel_initializer="ones", name="price")(x)
    model = mtl.MultiTaskModel(x, [output], [Task.regression("price")])
    model.compile(keras.optimizers.SGD(0.0), **QUICK)
    data = np.full((2, 1), 100.0), {"price": [90, 110]}
    model.fit(*data, verbose=0)
    model.save(tmp_path / "model.keras")
    logs = score(keras.saving.load_model(tmp_path / "model.keras"), *data)
    close([logs["price_loss"], logs["price_rmse"]], [1, 10])


def test_given_keeps_only_the_rows_where_the_condition_holds():
    model = echo_model([Task.binary("click"), raw("spend", given="click")])
    x, y = np.zeros((3, 1)), {"click": [1, 0, 1], "spend": [2, 999, 4]}
    for candidate in (model, model.select(["spend"])):
        candidate.compile()
        close(score(candidate, x, y)["spend_loss"], 10)


@pytest.mark.parametrize(
    "loss",
    [None, "bce", keras.losses.binary_crossentropy, keras.losses.BinaryCrossentropy()],
    ids=name_of,
)
def test_cross_entropy_comes_from_the_logits(loss):
    model = echo_model([Task.binary("click")])
    model.compile(keras.optimizers.SGD(1.0), loss=loss, **QUICK)
    close(model.train_on_batch(np.float32([[30]]), {"click": [0]})[0], 30)
    close(head_weights(model, "click")[1], [-1])


@pytest.mark.parametrize(
    "close_with",
    [
        lambda: layers.Softmax(),
        lambda: ops.softmax,
        lambda: keras.Sequential([layers.Activation("softmax")]),
    ],
)
def test_logits_are_found_behind_any_closing_softmax(close_with):
    x = keras.Input((2,))
    model = mtl.MultiTaskModel(x, {"pet": close_with()(x * 1)}, [Task.multiclass("pet", 2)])
    model.compile(loss="categorical_crossentropy")
    close(score(model, np.float32([[40, 0]]), {"pet": [1]})["pet_loss"], 40)


def test_a_users_loss_sees_labels_shaped_like_the_predictions():
    class Gap(keras.losses.Loss):
        def call(self, labels, predictions):
            return ops.mean(ops.abs(labels - predictions), axis=-1)

    x, labels = np.float32([[1], [2], [3]]), np.float32([1, 2, 6])
    inputs = keras.Input((1,))
    for model in (echo_model([raw("price")]), mtl.MultiTaskModel(inputs, {"price": inputs * 1})):
        model.compile(loss=Gap())
        close([score(model, x, {"price": y})["loss"] for y in (labels, labels[:, None])], [1, 1])


def test_padding_is_left_out_of_a_per_token_task():
    task = Task.multiclass("tag", 3)
    words = keras.Input((None,), dtype="int32")
    vectors = layers.Embedding(5, 4, mask_zero=True)(words)
    model = mtl.MultiTaskModel(words, [task.head(vectors)], [task])
    model.compile()
    padded = score(model, np.int32([[1, 2, 0, 0]]), {"tag": [[0, 1, 2, 2]]})
    assert padded == pytest.approx(score(model, np.int32([[1, 2]]), {"tag": [[0, 1]]}))


@pytest.mark.parametrize("with_tasks", [True, False])
@pytest.mark.parametrize("rows", [48, 50])
def test_fixed_weights_train_as_plain_keras_does(with_tasks, rows):
    tasks = [Task.binary("zeta"), raw("alpha"), Task.multiclass("mu", 3)]
    x, y = data_for(tasks, rows)
    y["alpha"] /= 50
    weights = {"zeta": 1.0, "alpha": 0.3, "mu": 2.0}
    histories, models = [], []
    for is_ours in (True, False):
        regularised = layers.Dense(5, kernel_regularizer="l2", activity_regularizer="l1")
        model = small_model(
            tasks, regularised, layers.BatchNormalization(), layers.Dropout(0.2, seed=1)
        )
        if not (is_ours and with_tasks):
            model = (mtl.MultiTaskModel if is_ours else keras.Model)(model.input, model.output)
        losses = {task.name: task.loss for task in tasks}
        model.compile(keras.optimizers.SGD(0.05, 0.9), losses, weights, **QUICK)
        # Compiled on TensorFlow, Keras logs a short batch's task losses as if it were a full one.
        model.run_eagerly = not is_ours and BACKEND == "tensorflow"
        histories.append(model.fit(x, y, 16, epochs=2, shuffle=False, verbose=0).history)
        models.append(model)
    same_weights(models[0].weights, models[1].weights, 1e-6)
    assert len(histories[1]) == 4
    for key, values in histories[1].items():
        close(histories[0][key], values)


def test_a_callback_changes_the_loss_weights_without_a_recompile():
    tasks = [raw("zeta"), raw("alpha")]
    model = small_model(tasks)
    model.compile(keras.optimizers.SGD(1e-3), loss_weights={"alpha": 0}, **QUICK)
    seen = [[head_weights(model, task.name)[0] for task in tasks]]

    class Swap(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.model.set_loss_weights({"zeta": 0, "alpha": 1})
            seen.append([head_weights(self.model, task.name)[0] for task in tasks])

    model.fit(*data_for(tasks), epochs=2, callbacks=[Swap()], verbose=0)
    moved = (np.abs(np.diff(seen, axis=0)).max(axis=(2, 3)) > 0).tolist()
    assert moved == [[True, False], [False, True]]

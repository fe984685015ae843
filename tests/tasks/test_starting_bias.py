"""A new head starts at the best constant, and nothing else is ever touched."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from scipy import special

import mtl_keras as mtl
from mtl_keras import Task
from tests.helpers import QUICK, array, close, raw, same_weights

X = np.random.default_rng(0).normal(size=(40, 6)).astype("float32")
Y = (np.arange(40) % 5 == 1).astype("float32")


def still(task=None, **options):
    """A model that its optimizer does not move."""
    model = mtl.models.shared_bottom(keras.Input((6,)), [task or Task.binary("zeta")])
    model.compile(keras.optimizers.SGD(0.0), **options, **QUICK)
    return model


def bias(model):
    return array(model.get_layer("zeta").bias)


def test_a_rare_label_is_predicted_near_its_rate_after_a_few_steps():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(29 * 256, 6)), rng.random(29 * 256) < 0.006
    model = mtl.models.shared_bottom(keras.Input((6,)), [Task.binary("zeta")])
    model.compile("adam", **QUICK)
    model.fit(x, y, 256, verbose=0)
    assert 0.7 < mtl.report(model, x, y, metrics=["calibration"]).at["zeta", "calibration"] < 1.4


def test_only_the_bias_changes_and_only_once():
    model = still()
    before = model.get_weights()
    model.fit(X, Y, verbose=0)
    model.compile(keras.optimizers.SGD(0.0), **QUICK)
    model.fit(X, 1 - Y, verbose=0)
    close(bias(model), special.logit([0.2]))
    same_weights(model.get_weights()[:-1], before[:-1], 0)


def reloaded(model, folder):
    model.save(folder / "model.keras")
    return mtl.load_model(folder / "model.keras")


def with_loaded_weights(model, folder):
    still().save_weights(folder / "model.weights.h5")
    model.load_weights(folder / "model.weights.h5")


WAYS_TO_KEEP = {
    "assigned": lambda model, _: model.get_layer("zeta").bias.assign([0.0]),
    "set": lambda model, _: model.set_weights(still().get_weights()),
    "set_on_head": lambda m, _: m.get_layer("zeta").set_weights(m.get_layer("zeta").get_weights()),
    "loaded": reloaded,
    "loaded_weights": with_loaded_weights,
    "frozen": lambda model, _: setattr(model.get_layer("zeta"), "trainable", False),
}


@pytest.mark.parametrize("way", WAYS_TO_KEEP)
def test_a_bias_that_was_set_loaded_or_frozen_stays_even_at_zero(way, tmp_path):
    model = still()
    result = WAYS_TO_KEEP[way](model, tmp_path)
    model = result if way == "loaded" else model
    model.fit(X, Y, verbose=0)
    assert bias(model) == 0


def test_a_bias_of_the_users_choice_and_any_other_output_layer_stay():
    x, tasks = keras.Input((6,)), [Task.binary("zeta"), Task.binary("alpha")]
    outputs = [
        tasks[0].head(x, bias_initializer="zeros"),
        layers.Dense(1, "sigmoid", name="alpha")(x),
    ]
    model = mtl.MultiTaskModel(x, outputs, tasks)
    before = model.get_weights()
    model.compile(keras.optimizers.SGD(0.0), **QUICK)
    model.fit(X, [Y, Y], verbose=0)
    same_weights(model.get_weights(), before, 0)


def test_validation_rows_do_not_count_and_class_weights_do():
    model = still()
    model.fit(X, np.r_[Y[:30], np.ones(10)], validation_split=0.25, class_weight={1: 2}, verbose=0)
    close(bias(model), np.log([0.5]))


def test_padding_does_not_count():
    words, task = keras.Input((4,), dtype="int32"), Task.binary("zeta")
    vectors = layers.Embedding(3, 2, mask_zero=True)(words)
    model = mtl.MultiTaskModel(words, [task.head(vectors)], [task])
    model.compile(keras.optimizers.SGD(0.0), **QUICK)
    model.fit(
        np.array([[1, 2, 0, 0], [2, 2, 0, 0]]), np.array([[1, 1, 0, 0], [1, 0, 0, 0]]), verbose=0
    )
    close(bias(model), np.log([3]))


def test_a_stream_starts_as_arrays_do_and_loses_no_batch():
    model = still()
    model.fit(((X[i : i + 4], Y[i : i + 4]) for i in range(0, 40, 4)), shuffle=False, verbose=0)
    close(bias(model), special.logit([0.2]))
    assert model.optimizer.iterations.numpy() == 10


def test_a_stream_that_begins_with_one_value_may_be_sorted_and_starts_at_zero():
    model, stream = still(), ((X[:2], np.full(2, i > 200)) for i in range(210))
    model.fit(stream, shuffle=False, verbose=0)
    assert bias(model) == 0


def test_a_loss_of_the_users_own_may_read_a_number_as_anything():
    own, stock = (
        still(raw("zeta"), loss=loss) for loss in (lambda y, p: ops.exp(p) - y * p, "mse")
    )
    for model in (own, stock):
        model.fit(X, Y * 500, verbose=0)
    close([bias(own), bias(stock)], [[0], [100]])


def test_a_fit_that_fails_before_its_first_step_leaves_the_start_to_the_next():
    def fail(logs):
        raise KeyError

    model = still()
    with pytest.raises(KeyError):
        model.fit(
            X, 1 - Y, verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_train_begin=fail)]
        )
    model.fit(X, Y, verbose=0)
    close(bias(model), special.logit([0.2]))


def test_diagnose_leaves_the_start_to_fit():
    model = mtl.models.shared_bottom(keras.Input((6,)), [Task.binary("zeta"), Task.binary("alpha")])
    model.compile(**QUICK)
    mtl.diagnose(model, X, [Y, 1 - Y])
    assert model.get_layer("zeta").is_unset

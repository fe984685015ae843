"""Training that would do nothing, or the wrong thing, is put right or refused."""

import itertools

import keras
import numpy as np
import pandas as pd
import pytest
import sklearn.metrics
from keras import layers, ops

import mtl_keras as mtl
from mtl_keras import Task
from tests.helpers import (
    QUICK,
    array,
    close,
    data_for,
    echo_model,
    head_weights,
    raw,
    same_weights,
    score,
    small_model,
    tf_dataset,
)

NAN = np.nan
PAIR = [Task.binary("zeta"), raw("alpha")]


def compiled(model, optimizer="sgd", **options):
    model.compile(optimizer, **{**QUICK, **options})
    return model


def in_batches(x, y, size):
    for start in range(0, len(x), size):
        yield x[start : start + size], {n: v[start : start + size] for n, v in y.items()}


# Features that are not finite.


@pytest.mark.parametrize("value", [NAN, np.inf])
@pytest.mark.parametrize("method", ["fit", "evaluate", "train_on_batch"])
def test_arrays_with_a_bad_feature_are_refused_before_the_first_step(method, value):
    x, y = data_for(PAIR)
    x[[41, 50], 3] = value
    model = compiled(mtl.models.shared_bottom(keras.Input((6,), name="features"), PAIR))
    before = model.get_weights()
    with pytest.raises(ValueError, match=f"'features' of `x` has {value} in row 41"):
        getattr(model, method)(x, y)
    with pytest.raises(ValueError, match="of `validation_data` has"):
        model.fit(*data_for(PAIR), validation_data=(pd.DataFrame(x), y))
    same_weights(model.weights, before, 0)


def test_a_model_that_fills_in_some_features_takes_nan_in_those_only():
    inputs, (x, y) = keras.Input((6,)), data_for(PAIR)
    filled = ops.concatenate([ops.nan_to_num(inputs[:, :3]), inputs[:, 3:]], axis=1)
    model = compiled(mtl.models.shared_bottom(filled, PAIR))
    x[::2, 1] = NAN
    model.fit(x, y, verbose=0)
    assert model.optimizer.iterations.numpy() == 2
    x[7, 4] = NAN
    with pytest.raises(ValueError, match="nan in row 7"):
        model.fit(x, y, verbose=0)


@pytest.mark.parametrize(("rows", "bad"), [(64, [0, 20]), (8, [0])])
def test_a_stream_with_more_than_a_stray_bad_batch_stops(rows, bad):
    x, y = data_for(PAIR, rows)
    x[bad, 0] = NAN
    with pytest.raises(FloatingPointError, match=f"In {len(bad)} of {rows // 8} batches"):
        compiled(small_model(PAIR)).fit(in_batches(x, y, 8), verbose=0)


# Labels missing from part of a row.


def test_a_loss_for_each_entry_trains_on_the_labelled_entries():
    task, rng = raw("wide", 100), np.random.default_rng(0)
    x, labels = data_for([])[0], np.where(rng.random((64, 100)) < 0.5, NAN, rng.random((64, 100)))
    own, stock = (
        compiled(small_model([task]), loss=loss) for loss in (lambda y, p: ops.square(y - p), "mse")
    )
    logs = [
        model.fit(x, {"wide": labels}, shuffle=False, verbose=0).history for model in (own, stock)
    ]
    close(logs[0]["loss"], logs[1]["loss"])
    same_weights(own.weights, stock.weights)


def test_a_loss_that_mixes_labelled_entries_with_missing_ones_is_refused():
    x, labels = np.zeros((4, 3, 3, 1)), np.ones((4, 3, 3))
    task, inputs = Task.binary("mask", ignore_label=-1), keras.Input((3, 3, 1))
    model = mtl.MultiTaskModel(inputs, [task.head(inputs)], [task])
    compiled(model, loss=keras.losses.Dice(axis=(1, 2, 3)))
    labels[1] = -1  # A whole image can be left out.
    close(score(model, x, {"mask": labels})["loss"], 1 / 3)
    labels[2, 0, 0] = -1
    with pytest.raises(ValueError, match="'mask' lacks some of the labels in row 2"):
        model.fit(x, {"mask": labels}, verbose=0)


# Schedules.


def one_task_batches(order):
    x, y = data_for(PAIR, rows=8 * len(order))
    for name in y:
        y[name][np.repeat(list(order), 8) != name[0]] = NAN
    return x, y


@pytest.mark.parametrize("schedule", [mtl.schedules.Alternating(), mtl.schedules.Sequential(1)])
def test_batches_that_are_out_of_step_with_the_turns_are_trained_on(schedule):
    data = one_task_batches("azaz")
    model, joint = compiled(small_model(PAIR), schedule=schedule), compiled(small_model(PAIR))
    for own in (model, joint):
        own.fit(*data, 8, shuffle=False, verbose=0)
    assert model.optimizer.iterations.numpy() == 4
    same_weights(model.weights, joint.weights)


def test_a_task_that_has_labels_only_in_the_others_turns_trains_too():
    x, y = data_for(PAIR, rows=32)
    y["alpha"][8:16] = y["alpha"][24:] = NAN
    model = compiled(small_model(PAIR), schedule=mtl.schedules.Alternating())
    moved = []
    for batch in in_batches(x, y, 8):
        before = head_weights(model, "alpha")[0]
        model.train_on_batch(*batch)
        moved.append(bool((head_weights(model, "alpha")[0] != before).any()))
    assert moved == [False, False, True, False]


def test_a_task_that_misses_all_its_turns_is_refused():
    model = compiled(small_model(PAIR), schedule=mtl.schedules.Sequential(2))
    with pytest.raises(ValueError, match="'zeta' never trained, as none of the 2 batches"):
        model.fit(*one_task_batches("aazz"), 8, shuffle=False, verbose=0)


# The units that a loss gets.


def test_a_cosine_loss_gets_the_labels_own_units():
    x = data_for([])[0]
    y = {"normal": x[:, :3] * [1, 1, 0.1] + [0, 0, 3]}
    models = [small_model([task]) for task in (Task.regression("normal", 3), raw("normal", 3))]
    for model in models:
        compiled(model, loss="cosine_similarity").fit(x, y, shuffle=False, verbose=0)
    close(*(model.predict(x, verbose=0)["normal"] for model in models))


def test_with_a_loss_of_the_users_own_the_task_must_choose_its_units(tmp_path):
    def mean_label(labels, predictions):
        return ops.mean(labels + 0 * predictions, axis=-1)

    echo_model([Task.regression("depth")]).save(tmp_path / "model.keras")
    for model in (echo_model([Task.regression("depth")]), mtl.load_model(tmp_path / "model.keras")):
        with pytest.raises(
            ValueError, match=r"'depth' has a loss of your own, mean_label.*standardize"
        ):
            model.compile(loss=mean_label)
    for standardize, seen in ((False, 3.5), (True, 0)):
        model = compiled(
            echo_model([Task.regression("depth", standardize=standardize)]), loss=mean_label
        )
        close(model.train_on_batch(np.ones((2, 1)), {"depth": [1, 6]})[0], seen)


def test_uncertainty_refuses_a_negative_loss():
    tasks = [raw("zeta", 2), raw("alpha", 2)]
    model = compiled(echo_model(tasks), loss={"zeta": "cosine_similarity"}, balancer="uncertainty")
    x = np.ones((4, 2))
    with pytest.raises(ValueError, match=r"Uncertainty needs losses of 0 or more.*\['zeta'\]"):
        model.fit(x, {"zeta": x, "alpha": x}, verbose=0)


# Padding.

WORDS = np.tile(np.int32([1, 2, 3, 0, 0, 0]), (4, 1))
TAGS = {"tag": np.tile([0, 1, 2, 1, 1, 1], (4, 1)), "topic": np.arange(4) % 2}


def tagger(inputs, vectors, **options):
    tasks = [Task.multiclass("tag", 3, **options), Task.binary("topic")]
    outputs = [tasks[0].head(vectors), tasks[1].head(ops.sum(vectors[:, :3], axis=1))]
    return mtl.MultiTaskModel(inputs, outputs, tasks)


def attended(x):
    return layers.MultiHeadAttention(1, 2)(x, x)


@pytest.mark.parametrize(
    "encoder",
    [
        lambda: layers.LSTM(3, return_sequences=True),
        lambda: layers.TimeDistributed(layers.Dense(3)),
        lambda: keras.Sequential(
            [layers.Bidirectional(layers.GRU(2, return_sequences=True)), layers.Dense(3)]
        ),
        lambda: lambda x: layers.LayerNormalization()(layers.Add()([x, attended(x)])),
        lambda: lambda x: layers.Concatenate()([layers.Dropout(0.0)(attended(x)), x]),
    ],
    ids=["lstm", "time_distributed", "nested", "residual", "beside_attention"],
)
@pytest.mark.parametrize("balancer", [None, "mgda"])
def test_padding_is_left_out_behind_a_layer_that_drops_its_mask(encoder, balancer):
    words = keras.Input((None,), dtype="int32")
    model = tagger(words, encoder()(layers.Embedding(4, 3, mask_zero=True)(words)))
    compiled(model, keras.optimizers.SGD(0.0), balancer=balancer)
    expected = score(model, WORDS[:, :3], {**TAGS, "tag": TAGS["tag"][:, :3]})
    logs = model.train_on_batch(WORDS, TAGS, return_dict=True)
    assert {key: logs[key] for key in expected} == pytest.approx(expected, abs=1e-5)
    assert mtl.report(model, WORDS, TAGS).loc["tag", "labels"] == 12


@pytest.mark.filterwarnings("ignore:Layer '.*mask")
@pytest.mark.parametrize("marked_by", ["padding_mask", "mask_zero"])
@pytest.mark.parametrize("as_dataset", [False, True])
def test_labels_on_padding_that_no_mask_reaches_are_refused(marked_by, as_dataset):
    def build(**options):
        words = keras.Input((6,), dtype="int32", name="words")
        if marked_by == "mask_zero":
            vectors = layers.Embedding(4, 3, mask_zero=True)(words)
            return compiled(tagger(words, layers.Conv1D(3, 1)(vectors), **options))
        mask = keras.Input((6,), dtype="int32", name="padding_mask")
        vectors = layers.Embedding(4, 3)(words)
        mixed = layers.MultiHeadAttention(1, 2)(vectors, vectors, value_mask=mask)
        return compiled(tagger([words, mask], mixed, **options))

    def data(y):
        x = {"words": WORDS, "padding_mask": np.int32(WORDS > 0)}
        x = x if marked_by == "padding_mask" else WORDS
        return [tf_dataset((x, y), 2)] if as_dataset else [x, y]

    with pytest.raises(ValueError, match=r"'tag' has a label at position 3 of row 0.*ignore_label"):
        build().fit(*data(TAGS), verbose=0)
    model = build(ignore_label=-1)
    model.fit(*data({**TAGS, "tag": np.where(WORDS > 0, TAGS["tag"], -1)}), verbose=0)
    assert model.optimizer.iterations.numpy() > 0


# Scores that are undefined.


@pytest.mark.parametrize("optimize", [True, False])
def test_a_score_that_is_undefined_is_nan(optimize):
    tasks = [Task.binary("zeta"), Task.binary("mu"), raw("alpha"), raw("beta")]
    x, y = data_for(tasks)
    y["zeta"][:], y["alpha"][:] = 1, NAN
    model = small_model(tasks)
    model.compile(metrics={"zeta": ["auc", keras.metrics.AUC(name="area")]}, optimize=optimize)
    logs = score(model, x, y)
    undefined = {key for key, value in logs.items() if np.isnan(value)}
    assert undefined == {"zeta_auc", "zeta_area", "alpha_loss", "alpha_rmse"}
    close(logs["loss"], logs["zeta_loss"] + logs["mu_loss"] + logs["beta_loss"])


@pytest.mark.parametrize("monitor", ["val_zeta_auc", "val_alpha_rmse", "val_alpha_loss"])
@pytest.mark.parametrize("as_stream", [False, True])
def test_monitoring_an_undefined_score_is_refused(monitor, as_stream):
    model, (x, y) = compiled(small_model(PAIR)), data_for(PAIR)
    held_out = x, {"zeta": np.ones(64), "alpha": np.full(64, NAN)}
    with pytest.raises(ValueError, match=f"EarlyStopping monitors '{monitor}', which is undefined"):
        model.fit(
            x,
            y,
            validation_data=in_batches(*held_out, 32) if as_stream else held_out,
            callbacks=[keras.callbacks.EarlyStopping(monitor)],
            verbose=0,
        )
    assert model.optimizer.iterations.numpy() == 2 * as_stream


@pytest.mark.parametrize(("centre", "deviation"), [(0, 0.01), (-6, 0.01), (2, 1e-4), (-20, 8)])
def test_auc_is_right_however_little_the_scores_differ(centre, deviation):
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(4000, 1))
    labels = rng.random(4000) < 1 / (1 + np.exp(-2 * noise[:, 0]))
    logits = np.float32(centre + deviation * noise)
    logits[100::500] += 5
    model = compiled(echo_model([Task.binary("buy")]))
    logged = score(model, logits, {"buy": labels})["buy_auc"]
    assert logged == pytest.approx(sklearn.metrics.roc_auc_score(labels, logits), abs=5e-4)


# Streams.


def test_a_pipeline_that_cannot_restart_trains_on_every_batch():
    tf = pytest.importorskip("tensorflow")
    tasks = [Task.binary("zeta"), Task.regression("alpha")]
    x, y = data_for(tasks, rows=400)
    spec = tf_dataset((x, y), 2).element_spec

    def once():
        batches = in_batches(x, y, 2)
        return tf.data.Dataset.from_generator(lambda: batches, output_signature=spec)

    model, on_arrays = compiled(small_model(tasks)), compiled(small_model(tasks))
    model.fit(once(), verbose=0)
    on_arrays.fit(x, y, 2, shuffle=False, verbose=0)
    assert model.optimizer.iterations.numpy() == 200
    same_weights(model.weights, on_arrays.weights, 1e-4)
    compiled(model)
    assert score(model, once(), None) == pytest.approx(score(model, x, y), abs=1e-3)


def test_a_pipeline_of_unknown_length_serves_every_epoch_whole():
    tasks = [Task.regression("alpha")]
    model, dataset = compiled(small_model(tasks)), tf_dataset(data_for(tasks), 8)
    model.fit(dataset.filter(lambda *_: True), epochs=3, verbose=0)
    assert model.optimizer.iterations.numpy() == 24


def sorted_table():
    x = np.sort(np.random.default_rng(0).random(12_000))
    return pd.DataFrame({"x": x, "price": np.where(np.arange(12_000) < 5000, x / 100, 99 + x)})


@pytest.mark.parametrize("once", [False, True])
def test_sorted_chunks_are_standardised_as_the_whole_table_is(once):
    frame, tasks = sorted_table(), [Task.regression("price")]

    def chunks():
        return (frame[start : start + 1000] for start in range(0, len(frame), 1000))

    model = compiled(mtl.models.linear(mtl.table_input(frame, tasks), tasks))
    model.fit(chunks() if once else chunks, batch_size=500, verbose=0)
    head = model.get_layer("price")
    close([array(head.mean), array(head.std)], [[frame.price.mean()], [frame.price.std(ddof=0)]])
    assert model.optimizer.iterations.numpy() == 24


def test_a_stream_too_long_to_read_ahead_stops_if_its_start_was_unlike_the_rest(monkeypatch):
    monkeypatch.setattr("mtl_keras.training.starting._MOST_BATCHES", 4)
    frame, model = sorted_table(), compiled(echo_model([Task.regression("price")]))
    batches = in_batches(frame[["x"]].to_numpy(), {"price": frame.price.to_numpy()}, 500)
    with pytest.raises(ValueError, match=r"'price' was standardised on.*`mean=` and `std=`"):
        model.fit(batches, verbose=0)
    assert np.isfinite(head_weights(model, "price")[0]).all()


def test_endless_chunks_are_standardised_on_their_start():
    frame, tasks = sorted_table()[::100], [Task.regression("price")]
    model = compiled(mtl.models.linear(mtl.table_input(frame, tasks), tasks))
    model.fit(lambda: itertools.repeat(frame), steps_per_epoch=3, verbose=0)
    close(model.get_layer("price").mean, [frame.price.mean()])


def test_a_function_that_returns_spent_chunks_is_refused():
    frame, tasks = sorted_table(), [Task.regression("price")]
    model, chunks = compiled(mtl.models.linear(mtl.table_input(frame, tasks), tasks)), iter([frame])
    with pytest.raises(ValueError, match="yields no rows"):
        model.fit(lambda: chunks, verbose=0)


# Sizes.


@pytest.mark.parametrize(
    ("builder", "argument"),
    [
        ("mmoe", "num_experts"),
        ("mmoe", "expert_units"),
        ("ple", "num_levels"),
        ("ple", "num_task_experts"),
        ("ple", "num_shared_experts"),
        ("snr", "num_subnetworks"),
        ("routing", "num_blocks"),
        ("routing", "repeats"),
        ("shared_bottom", "bottom_units"),
    ],
)
def test_a_size_far_above_real_use_is_refused(builder, argument):
    with pytest.raises(
        ValueError, match=f"`{argument}` must be at most [0-9,]+. Received: 1000000"
    ):
        getattr(mtl.models, builder)(keras.Input((6,)), PAIR, **{argument: 10**6})

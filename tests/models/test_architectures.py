"""What is particular to each architecture."""

import keras
import numpy as np
import pytest
from keras import layers

import mtl_keras as mtl
from mtl_keras import Task, balancers
from tests.helpers import (
    QUICK,
    array,
    close,
    data_for,
    head_weights,
    logit,
    mixed_tasks,
    name_of,
    only_tensorflow,
    raw,
    same_weights,
    score,
    small_model,
)

PAIR = [Task.binary("zeta"), Task.regression("alpha")]
FUNNEL = [Task.binary("click"), Task.binary("buy")]
X = data_for(PAIR, rows=16)[0]


def test_the_classic_main_and_auxiliary_model():
    words = keras.Input((100,), dtype="int32", name="main_input")
    encoded = layers.LSTM(32)(layers.Embedding(10000, 512)(words))
    tasks = [Task.binary("main_output"), Task.binary("aux_output")]
    model = mtl.models.main_auxiliary(
        encoded, tasks, auxiliary_input=keras.Input((5,), name="aux_input")
    )
    assert model.count_params() == 5_200_610
    model.compile(
        "rmsprop",
        {t.name: "binary_crossentropy" for t in tasks},
        {"main_output": 1, "aux_output": 0.2},
        **QUICK,
    )
    x = {"aux_input": np.ones((2, 5)), "main_input": np.arange(200).reshape(2, 100)}
    logs = model.train_on_batch(x, {"main_output": [0, 1], "aux_output": [0, 1]}, return_dict=True)
    close(logs["loss"], logs["main_output_loss"] + 0.2 * logs["aux_output_loss"])


def test_the_classic_siamese_model():
    pair = [keras.Input((280, 256), name=name) for name in ("tweet_b", "tweet_a")]
    model = mtl.models.siamese(pair, [Task.binary("same")])
    assert model.count_params() == 82_305
    a, b = np.random.default_rng(0).random((2, 1, 280, 256), "float32")
    close(
        model.predict_on_batch({"tweet_a": b, "tweet_b": a})["same"],
        model.predict_on_batch([a, b])["same"],
    )


def test_a_symmetric_siamese_model_ignores_order_and_padding():
    pair = [keras.Input((None,), dtype="int32") for _ in range(2)]
    words = layers.Embedding(9, 4, mask_zero=True)
    model = mtl.models.siamese([words(side) for side in pair], PAIR, merge="symmetric")
    a, b, padded = np.int32([[1, 2]]), np.int32([[3, 4, 5]]), np.int32([[1, 2, 0, 0]])
    close(model([b, padded])["alpha"], array(model([a, b])["alpha"]), 1e-6)
    first, second = model.representation([a, padded])
    close(first, second, 1e-6)


@pytest.mark.parametrize("seed", [None, 7])
@pytest.mark.parametrize("by_function", [False, True])
def test_experts_from_one_initializer_differ_and_gates_sum_to_one(seed, by_function, tmp_path):
    initializer = keras.initializers.HeNormal(seed)

    def expert():
        return keras.Sequential([layers.Dense(6, kernel_initializer=initializer) for _ in range(2)])

    options = (
        {"expert_units": expert}
        if by_function
        else {"expert_units": (6, 6), "kernel_initializer": initializer}
    )
    model = mtl.models.mmoe(keras.Input((6,)), PAIR, **options)
    assert len({array(w).tobytes() for w in model.shared_weights if len(w.shape) == 2}) == 8
    gates = model.gates(X)
    model.save(tmp_path / "model.keras")
    for name, values in keras.saving.load_model(tmp_path / "model.keras").gates(X).items():
        assert values.shape == (16, 4)
        close(values.sum(axis=1), np.ones(16))
        close(values, gates[name])
    assert not np.allclose(gates["zeta"], gates["alpha"])


def test_one_expert_is_hard_sharing_and_cgc_without_private_experts_is_mmoe():
    def same_function(a, b):
        for layer in a.layers:
            twin = layer.name.replace("level_1_", "")
            if layer.weights and twin in [other.name for other in b.layers]:
                layer.set_weights(b.get_layer(twin).get_weights())
        close(a(X)["alpha"], array(b(X)["alpha"]))

    mmoe = mtl.models.mmoe(keras.Input((6,)), PAIR, num_experts=2, expert_units=5)
    same_function(
        mtl.models.ple(keras.Input((6,)), PAIR, num_levels=1, num_task_experts=0, expert_units=5),
        mmoe,
    )
    hard = mtl.models.shared_bottom(
        keras.Input((6,)), PAIR, bottom_units=layers.Dense(5, "relu", name="expert_1")
    )
    same_function(mtl.models.mmoe(keras.Input((6,)), PAIR, num_experts=1, expert_units=5), hard)


def test_single_task_shares_no_embedding():
    ids = keras.Input((), dtype="int32")
    table = layers.Embedding(5, 3)
    model = mtl.models.single_task(layers.Dropout(0.1)(table(ids)), PAIR)
    copies = [layer for layer in model.layers if isinstance(layer, layers.Embedding)]
    assert len(copies) == 2
    assert not model.shared_weights
    same_weights(copies[1].weights, table.weights, 0)


def test_esmm_trains_on_every_row_and_scores_conversion_on_clicks():
    model = mtl.models.esmm(keras.Input((1,)), FUNNEL, bottom_units=(), tower_units=())
    for name, rate in (("click", 0.5), ("buy", 0.2)):
        model.get_layer(name).bias.assign(logit(rate)[0])
    x = np.zeros((4, 1))
    assert {k: v[0, 0] for k, v in model.predict(x, verbose=0).items()} == pytest.approx(
        {"click": 0.5, "buy": 0.2, "click_and_buy": 0.1}
    )
    model.compile(metrics={"buy": "accuracy"})
    logs = score(model, x, {"click": [1, 1, 0, 0], "buy": [1, 0, 0, np.nan]})
    close([logs["buy_loss"], logs["buy_accuracy"]], [-np.log([0.1, 0.9, 0.9, 0.9]).mean(), 0.5])
    with pytest.raises(ValueError, match=r"'buy' has the label 1 in row 2, where 'click' is 0"):
        model.fit(x, {"click": [1, 1, 0, 0], "buy": [1, 0, 1, 0]})


def test_cascade_passes_estimates_on_in_standard_units():
    def later_prediction(mean, std):
        keras.utils.set_random_seed(0)
        tasks = [Task.regression("price", mean=mean, std=std), Task.binary("buy")]
        return array(mtl.models.cascade(keras.Input((6,)), tasks)(X)["buy"])

    close(later_prediction(1e6, 1e5), later_prediction(0, 1))


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_l21_drops_a_feature_for_all_tasks_at_once(optimizer):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(512, 6)).astype("float32")
    y = {"zeta": x[:, 0] + x[:, 1], "alpha": x[:, 0] - x[:, 1], "mu": 2 * x[:, 0]}
    model = mtl.models.linear(
        keras.Input((6,)), [raw(name) for name in y], penalty="l21", strength=0.3
    )
    model.compile(
        keras.optimizers.get({"class_name": optimizer, "config": {"learning_rate": 0.02}})
    )
    model.fit(x, {k: v + rng.normal(0, 0.3, 512) for k, v in y.items()}, 64, epochs=30, verbose=0)
    kernel = np.hstack([head_weights(model, name)[0] for name in y])
    assert (kernel[2:] == 0).all()
    truth = np.array([[1, 1, 2], [1, -1, 0]])
    close(kernel[:2], truth * (1 - 0.15 / np.linalg.norm(truth, axis=1))[:, None], 0.06)


def test_tasks_with_their_own_rows():
    tasks = [raw("zeta"), raw("alpha")]
    (xa, ya), (xb, yb) = data_for(tasks, 1000), data_for(tasks, 100, seed=1)
    x, y = mtl.datasets.merge({"zeta": (xa, ya["zeta"]), "alpha": (xb, yb["alpha"])})
    merged, alone = small_model(tasks), small_model(tasks).select(["alpha"])
    for model in (merged, alone):
        model.compile("sgd", **QUICK)
    close(score(merged, x, y)["alpha_loss"], score(alone, xb, yb)["alpha_loss"])
    merged.train_on_batch(x, y)
    alone.train_on_batch(xb, yb)
    same_weights(head_weights(merged, "alpha"), head_weights(alone, "alpha"))


@pytest.mark.parametrize("variant", ["trans", "aver"])
def test_pruning_gives_a_smaller_model_with_the_same_predictions(variant, tmp_path):
    tasks = [Task.binary("zeta"), Task.regression("alpha", mean=3, std=2)]
    model = mtl.models.snr(keras.Input((6,)), tasks, variant=variant, num_subnetworks=3)
    logits = {
        "zeta_tower": [0, 1, -5],
        "alpha_tower": [-5, 3, -5],
        "level_2_subnetwork_1": [-5] * 3,
        "level_2_subnetwork_2": [-5, 2, 0],
    }
    for name, values in logits.items():
        model.get_layer(f"{name}_input").logits.assign(np.float32(values))
    pruned = mtl.prune(model)
    names = {layer.name for layer in pruned.layers}
    assert not names & {"level_1_subnetwork_1", "level_2_subnetwork_3"}
    assert pruned.count_params() < 0.8 * model.count_params()
    assert not set(map(id, pruned.weights)) & set(map(id, model.weights))
    pruned.save(tmp_path / "model.keras")
    for name, values in keras.saving.load_model(tmp_path / "model.keras")(X).items():
        close(values, array(model(X)[name]))


def backbone():
    image = keras.Input((8, 8, 3))
    x = layers.BatchNormalization()(layers.Conv2D(4, 3, 2, "same", activation="relu")(image))
    return keras.Model(image, x)


@pytest.mark.parametrize("builder", [mtl.models.soft_sharing, mtl.models.cross_stitch], ids=name_of)
def test_copies_of_a_given_model_start_from_it_and_train_apart(builder, tmp_path):
    given = backbone()
    weights, name = given.get_weights(), given.name
    argument = "column_units" if builder is mtl.models.soft_sharing else "block_units"
    model = builder(
        keras.Input((8, 8, 3)), PAIR, **{argument: lambda: given}, tower_units=[layers.Flatten]
    )
    copies = [layer for layer in model.layers if isinstance(layer, keras.Model)]
    for copy in copies:
        same_weights(copy.weights, weights, 0)
    images = np.random.default_rng(0).random((4, 8, 8, 3), "float32")
    model.compile("adam", **QUICK)
    model.train_on_batch(images, {"zeta": [0, 1, 1, 0], "alpha": [1, 2, 3, 4]})
    assert not np.array_equal(*(copy.get_weights()[0] for copy in copies))
    same_weights(given.weights, weights, 0)
    assert given.name == name
    model.save(tmp_path / "model.keras")
    close(
        keras.saving.load_model(tmp_path / "model.keras")(images)["alpha"],
        array(model(images)["alpha"]),
    )


@only_tensorflow
def test_a_keras_application_with_a_class_head_and_a_per_pixel_head(tmp_path):
    net = keras.applications.MobileNetV3Small(
        (32, 32, 3), weights=None, include_top=False, minimalistic=True
    )
    tasks = [Task.multiclass("kind", 3), Task.binary("mask")]
    image = keras.Input((32, 32, 3))
    features = net(image)
    outputs = [
        tasks[0].head(layers.Flatten()(features)),
        tasks[1].head(layers.UpSampling2D(4)(features)),
    ]
    model, rng = mtl.MultiTaskModel(image, outputs, tasks), np.random.default_rng(0)
    data = (
        255 * rng.random((4, 32, 32, 3)),
        {"kind": [0, 1, 2, 0], "mask": rng.integers(2, size=(4, 4, 4))},
    )
    for is_trainable in (False, True):
        net.trainable, before = is_trainable, model.get_weights()
        model.compile("sgd", balancer="pcgrad", run_eagerly=True)
        model.train_on_batch(*data)
        changed = [
            not np.array_equal(a, b) for a, b in zip(before, model.get_weights(), strict=True)
        ]
        assert (changed[0], changed[-1]) == (is_trainable, True)
    columns = mtl.models.cross_stitch(image, PAIR, block_units=net)
    same_weights(columns.get_layer("alpha_block_1").weights, net.weights, 0)
    mtl.plot.architecture(mtl.models.ple(net.output, PAIR), tmp_path / "ple.png")
    assert 5000 < keras.utils.load_img(tmp_path / "ple.png").height <= 30_000


@pytest.mark.parametrize("pooling", ["avg", None])
@pytest.mark.parametrize("builder", [mtl.models.mtan, mtl.models.cross_stitch], ids=name_of)
def test_convolutional_blocks(builder, pooling):
    model = builder(keras.Input((7, 7, 2)), PAIR, block_units=(3, 4), pooling=pooling)
    assert tuple(model(np.ones((5, 7, 7, 2)))["zeta"].shape) == (
        (5, 1) if pooling else (5, 7, 7, 1)
    )
    assert any(len(weight.shape) == 4 for weight in model.shared_weights)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: mtl.models.esmm(x, PAIR), r"binary tasks.*'alpha': 'regression'.*mmoe"),
        (lambda x: mtl.models.mmoe(x, PAIR, num_experts=0), r"`num_experts`.*1 or more.*0"),
        (lambda x: mtl.models.mmoe(x, PAIR, gate="top_k"), r"`gate`.*dselect_k"),
        (lambda x: mtl.models.mmoe(X, PAIR), r"`x` must be a symbolic tensor"),
        (lambda x: mtl.models.mmoe(x, ["click"]), r"`tasks` must be a list"),
        (
            lambda x: mtl.models.shared_bottom(x, PAIR, bottom_units=(8, -1)),
            r"`bottom_units`.*\(8, -1\)",
        ),
        (lambda x: mtl.models.siamese(x, PAIR), r"pair of symbolic tensors"),
        (lambda x: mtl.models.linear(x, mixed_tasks()), r"shapes differ.*'l21'"),
        (lambda x: mtl.prune(mtl.models.mmoe(x, PAIR)), r"mtl\.models\.snr"),
        (lambda x: mtl.models.cascade(x, PAIR).gates(X), r"no gates"),
        (lambda x: mtl.models.single_task(x, PAIR).representation(X), r"share no features"),
        (
            lambda x: mtl.models.cross_stitch(x, PAIR).compile(
                balancer=balancers.MGDA(gradients="representation")
            ),
            r"one shared representation.*gradients='parameters'",
        ),
    ],
)
def test_impossible_requests_say_what_to_do(make, message):
    with pytest.raises(ValueError, match=message):
        make(keras.Input((6,)))


def test_columns_may_differ_by_task():
    tasks, x = [mtl.Task.binary("zeta"), mtl.Task.binary("alpha")], keras.Input((6,))
    alone = mtl.models.single_task(x, tasks, bottom_units={"alpha": 5})
    tied = mtl.models.soft_sharing(
        x, tasks, column_units={"zeta": (8, 4), "alpha": (8, 6)}, penalty="trace_norm"
    )
    assert [alone.get_layer(name).units for name in ("zeta_bottom_2", "alpha_bottom")] == [64, 5]
    assert [tied.get_layer(f"{task.name}_column_2").units for task in tasks] == [4, 6]


@pytest.mark.parametrize(
    ("builder", "options", "message"),
    [
        ("shared_bottom", {"bottom_units": {"zeta": 4}}, "`bottom_units` cannot differ by task"),
        ("cross_stitch", {"block_units": {"zeta": 4}}, "equally many blocks"),
        ("cross_stitch", {"block_units": {"zeta": 4, "alpha": 5}}, "outputs of one shape"),
        ("soft_sharing", {"column_units": {"zeta": 4, "alpha": 5}}, "shape"),
        ("mmoe", {"dropout": 1}, "`dropout` must be below 1"),
        ("mmoe", {"normalization": True}, "`normalization`.*'batch'"),
        ("shared_bottom", {"bottom_units": (), "tower_units": (), "dropout": 0.1}, "has none"),
    ],
)
def test_blocks_that_cannot_be_built_are_refused(builder, options, message):
    tasks = [mtl.Task.binary("zeta"), mtl.Task.binary("alpha")]
    with pytest.raises(ValueError, match=message):
        getattr(mtl.models, builder)(keras.Input((6,)), tasks, **options)

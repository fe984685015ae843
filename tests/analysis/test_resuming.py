"""`compare(folder=)` never gives one run another's scores."""

import keras
import numpy as np
import pandas as pd
from keras import layers, ops

import mtl_keras as mtl
from mtl_keras.analysis.identity import blueprint, run_key
from mtl_keras.analysis.runs import Runner
from mtl_keras.analysis.splitting import make_splits
from tests.contracts.zoo import OPTIONS, build
from tests.helpers import BALANCERS, QUICK, raw

TASKS = [raw("y_1"), raw("y_2")]
X = np.random.default_rng(0).normal(size=(40, 2)).astype("float32")
Y = {"y_1": X[:, 0], "y_2": X[:, 1]}


def candidate(swap=False, activation="relu", prepare=lambda model: None, **options):
    def make(x, tasks):
        first, second = (layers.Dense(2, activation, kernel_initializer="ones")(x) for _ in "ab")
        second = layers.Dense(2, kernel_initializer="ones")(second) + first
        features = [second, first] if swap else [first, second]
        heads = [t.head(f, kernel_initializer="ones") for t, f in zip(tasks, features, strict=True)]
        model = mtl.MultiTaskModel(x, heads, tasks)
        model.compile(keras.optimizers.AdamW(), **options, **QUICK)
        prepare(model)
        return model

    return make


def linear(x, tasks):
    model = mtl.models.linear(x, tasks)
    model.compile()
    return model


@keras.saving.register_keras_serializable("tests")
def relu(x):
    """Named like Keras's own."""
    return x * 2


def power(exponent):
    return lambda labels, predictions: ops.mean(ops.abs(labels - predictions) ** exponent, -1)


def key_of(make, x=X, y=Y, seed=0):
    splits = make_splits(list(Y), x, y, None, None, None, 0.3)
    runner = Runner(TASKS, splits, {"epochs": 1}, {}, None)
    keras.utils.set_random_seed(seed)
    model = make(runner.inputs(), TASKS)
    return (design := blueprint(model)) and runner._key(model, design, seed)


def test_whatever_changes_the_result_changes_the_key():
    def first(model):
        return model.layers[1]

    changes = [
        {},
        {"swap": True},
        {"activation": "tanh"},
        {"loss_weights": {"y_1": 2}},
        {"loss_weights": {"y_2": 2}},
        {"loss": keras.losses.Huber(0.5)},
        {"loss": keras.losses.Huber(2.0)},
        {"balancer": "dwa"},
        {"prepare": lambda model: first(model).bias.assign([1.0, 2.0])},
        {"prepare": lambda model: setattr(first(model).bias, "trainable", False)},
        {
            "prepare": lambda model: setattr(
                first(model).bias, "regularizer", keras.regularizers.L2(1)
            )
        },
        {
            "prepare": lambda model: setattr(
                first(model).bias, "regularizer", keras.regularizers.L2(2)
            )
        },
        {"prepare": lambda model: model.set_loss_weights({"y_1": 3})},
        {"prepare": lambda model: model.optimizer.exclude_from_weight_decay(var_names=["bias"])},
    ]
    keys = [key_of(candidate(**change)) for change in changes]
    swapped = {"y_1": Y["y_2"], "y_2": Y["y_1"]}
    keys += [key_of(candidate(), **other) for other in ({"seed": 1}, {"y": swapped}, {"x": X + 1})]
    assert None not in keys
    assert len(set(keys)) == len(keys)
    assert key_of(candidate()) == keys[0]  # Though Keras has made up other names by now.


def test_a_long_vector_is_hashed_whole():
    vectors = np.random.default_rng(0).normal(size=(40, 1100))
    frames = [pd.DataFrame({"v": list(own)}) for own in (vectors, vectors.copy())]
    for row in range(40):
        frames[1].at[row, "v"][500] *= -1
    assert len({key_of(linear, frame) for frame in frames} - {None}) == 2


def test_code_of_the_users_own_has_no_key():
    class Balancer(mtl.balancers.DWA):
        pass

    for options in (
        {"loss": power(2)},
        {"activation": relu},
        {"balancer": Balancer()},
        {"prepare": lambda model: setattr(model.layers[1].bias, "constraint", relu)},
    ):
        assert key_of(candidate(**options)) is None
    for build_model in (
        lambda x: mtl.models.linear(layers.Lambda(relu)(x), TASKS),
        lambda x: mtl.models.routing(x, TASKS, block_units=(2,), activation=relu),
    ):
        model = build_model(keras.Input((2,)))
        model.compile()
        assert blueprint(model) is None


def test_every_builder_and_balancer_has_a_key_that_repeats():
    for turn, variant in enumerate(OPTIONS):
        keys = []
        for _ in range(2):
            keras.utils.set_random_seed(0)
            model, x, y = build(variant, rows=4)
            model.compile(balancer=BALANCERS[turn]() if model.shared_weights else None)
            keys.append((design := blueprint(model)) and run_key(model, design, [x, y], None))
        assert keys[0] == keys[1] is not None, variant


def test_a_folder_changes_no_score(tmp_path):
    candidates = {"square": candidate(loss=power(2)), "root": candidate(loss=power(0.5))}
    options = {"seeds": 1, "epochs": 1, "batch_size": 4, "verbose": False, "folder": tmp_path}
    table = mtl.compare(candidates, TASKS, X, Y, **options).table
    assert table.loc["square", "y_1_rmse"] != table.loc["root", "y_1_rmse"]
    assert not list(tmp_path.iterdir())


def test_tasks_named_alike_have_keys_of_their_own():
    def alone(name):
        return lambda x, tasks: linear(x, [task for task in tasks if task.name == name])

    same = dict.fromkeys(Y, X[:, 0])
    assert len({key_of(alone(name), y=same) for name in Y} - {None}) == 2

"""Routing networks."""

import math

import keras
import numpy as np
import pytest
from keras import layers, ops

import mtl_keras as mtl
from mtl_keras import Task
from mtl_keras.layers.routing.bank import BlockBank
from tests.helpers import QUICK, array, close, data_for, same_weights

TASKS = [Task.binary("zeta"), Task.binary("alpha")]


def bandit(**options):
    """Four frozen blocks, of which only block 2 answers "zeta" right, and only block 1 "alpha"."""
    block = layers.Dense(2, use_bias=False, trainable=False)
    model = mtl.models.routing(keras.Input((1,)), TASKS, block_units=block, num_blocks=4, **options)
    model.get_layer("routed_blocks").banks[0].stacks[0].assign(
        np.float32([[[-1, -1]], [[-1, 1]], [[1, -1]], [[-1, -1]]])
    )
    for task, kernel in zip(TASKS, np.eye(2, dtype="float32"), strict=True):
        model.get_layer(task.name).set_weights([kernel[:, None], np.zeros(1)])
    model.compile(keras.optimizers.SGD(0.0))
    return model


@pytest.mark.parametrize(
    "options",
    [
        {"learner": "wpl"},
        {"learner": "reinforce"},
        {"learner": "q_learning"},
        {"learner": "actor_critic"},
        {"learner": "wpl", "agents": "dispatcher", "num_agents": 3},
        {"learner": "actor_critic", "agents": "single", "policy": "approximator"},
        {"learner": "q_learning", "policy": "approximator"},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_each_learner_solves_a_bandit(options):
    model, ones = bandit(**options), np.ones(3200)
    model.fit(ones[:, None], {"zeta": ones, "alpha": ones}, 8, verbose=0)
    assert {name: route.tolist() for name, route in model.routes(np.ones((1, 1))).items()} == {
        "zeta": [[2]],
        "alpha": [[1]],
    }
    if options == {"learner": "wpl"}:
        policy = model.get_layer("routed_blocks").router.history[-1][0]
        close(policy.sum(axis=1), [1, 1])
        assert policy.max(axis=1).min() > 0.85


def test_one_wpl_update_and_the_collaboration_reward():
    router = mtl.layers.Router(rho=0.5, learning_rate=0.1)
    router.prepare(num_tasks=2, num_blocks=2, depths=[(1, True)])
    tasks = ops.convert_to_tensor([0, 0, 1], "int32")
    decision = router.decide(
        0, ops.ones((3, 1)), tasks, tasks, ops.convert_to_tensor([0.1, 0.9, 0.5])
    )
    assert array(decision.actions).tolist() == [0, 2, 1]
    router.loss(
        [decision], ops.convert_to_tensor([1.0, -1.0, 1.0]), ops.convert_to_tensor([1.0, 1.0, 0.0])
    )
    returns = np.array([1 + 0.5 / 2, -1])  # PASS earns no share.
    baseline = 0.1 * returns.mean()
    moves = 0.1 * (returns - baseline) * [2 / 3, 1 / 3]
    policy = 1 / 3 + np.array([moves[0], 0, moves[1]])
    close(router.policies[0].table, [[*policy / policy.sum(), baseline], [1 / 3, 1 / 3, 1 / 3, 0]])


@pytest.mark.parametrize("count", [1, 5, 70])
@pytest.mark.parametrize("kind", ["dense", "convolution"])
def test_each_row_gets_its_own_blocks_result(count, kind):
    block, shape = (
        (layers.Dense(3, "tanh"), (3,))
        if kind == "dense"
        else (layers.Conv1D(3, 2, padding="same"), (4, 3))
    )
    rng, bank = np.random.default_rng(count), BlockBank(block, 4)
    x, choices = (
        rng.normal(size=(count, *shape)).astype("float32"),
        rng.choice([0, 0, 0, 1, 3, 4], count).astype("int32"),
    )
    bank([x, choices])
    bank.set_weights([rng.normal(size=stack.shape) for stack in bank.stacks])
    found, expected = bank([x, choices]), x.copy()
    block(x)
    for index in range(4):
        block.set_weights([stack.numpy()[index] for stack in bank.stacks])
        expected[choices == index] = array(block(x))[choices == index]
    close(found, expected)


def test_the_work_does_not_grow_with_the_number_of_blocks():
    bank = BlockBank(layers.Dense(2), 50)
    tiles = bank._tiles(ops.convert_to_tensor(np.arange(4096) % 50, "int32"))[0]
    assert math.prod(tiles.shape) < 1.2 * 4096


def with_ids(**options):
    return mtl.models.routing(
        keras.Input((6,), name="x"), TASKS, keras.Input((), dtype="int32", name="task"), **options
    )


def test_unchosen_blocks_get_no_gradient_and_other_tasks_rows_do_not_count():
    model = with_ids(block_units=5, num_blocks=4, activation="tanh")
    layer = model.get_layer("routed_blocks")
    layer.router.policies[0].table.assign(np.float32([[0, 0, 1, 0, 0], [0, 0, 0, 1, 0]]))
    x, y = data_for(TASKS)
    before = layer.banks[0].stacks[0].numpy().copy()
    model.compile("sgd", **QUICK)
    logs = model.train_on_batch({"x": x, "task": np.zeros(64, "int32")}, y, return_dict=True)
    assert (layer.banks[0].stacks[0].numpy() != before).any(axis=(1, 2)).tolist() == [
        False,
        False,
        True,
        False,
    ]
    assert np.isnan(logs["alpha_loss"])


def test_inference_is_greedy_and_independent_of_the_batch(tmp_path):
    model = with_ids(learner="reinforce", policy="approximator", block_units=(6, 6), repeats=2)
    x, y = data_for(TASKS)
    inputs = {"x": x, "task": np.arange(64, dtype="int32") % 2}
    model.compile("adam", **QUICK)
    model.fit(inputs, y, epochs=3, shuffle=False, verbose=0)
    together = model.predict(inputs, 64, verbose=0)["zeta"]
    close(model.predict(inputs, 1, verbose=0)["zeta"], together)
    assert np.isnan(together[:, 0]).tolist() == [False, True] * 32
    assert model.routes(inputs)["alpha"].shape == (64, 4)
    assert mtl.report(model, inputs, y)["labels"].tolist() == [32, 32]
    model.save(tmp_path / "model.keras")
    resumed = keras.saving.load_model(tmp_path / "model.keras")
    for either in (model, resumed):
        either.fit(inputs, y, shuffle=False, verbose=0)
    same_weights(resumed.variables, model.variables)


def test_tasks_that_contradict_each_other_part_ways():
    """Through a block of width 1, no route can serve both."""
    x, y = data_for(TASKS, rows=2048)
    model = mtl.models.routing(keras.Input((6,)), TASKS, block_units=1, activation="tanh")
    model.compile(keras.optimizers.Adam(0.02))
    model.fit(x, y, epochs=8, verbose=0)
    routes = model.routes(x[:1])
    assert routes["zeta"] != routes["alpha"]
    assert mtl.report(model, x, y)["accuracy"].min() > 0.95


def test_an_existing_stack_becomes_a_routed_one():
    inner = keras.Sequential(
        [layers.Dense(6, kernel_regularizer="l2"), layers.BatchNormalization(), layers.Dropout(0.2)]
    )
    stack = keras.Sequential([keras.Input((6,)), inner, layers.Dense(4, "relu")])
    model = mtl.models.routing(keras.Input((6,)), TASKS, block_units=stack.layers, allow_pass=False)
    x, y = data_for(TASKS)
    close(model.representation(x)[1], array(stack(x)))
    model.compile("adam", **QUICK)
    logs = model.train_on_batch(x + 5, y, return_dict=True)
    close(logs["loss"] - logs["zeta_loss"] - logs["alpha_loss"], 2 * array(stack.losses[0]))
    means = next(w for w in model.get_layer("routed_blocks").weights if w.name == "moving_mean")
    close(means.numpy() / 0.01, np.tile(array(inner.layers[0](x + 5)).mean(axis=0), (2, 1)), 0.5)


def test_bad_requests():
    with pytest.raises(ValueError, match=r"PASS needs equal widths.*\(6,\) to \(64,\)"):
        with_ids(allow_pass=True)
    with pytest.raises(ValueError, match="policy='tabular'"):
        with_ids(policy="approximator")
    model, (x, y) = with_ids(), data_for(TASKS)
    model.compile(**QUICK)
    inputs = {"x": x, "task": np.full(64, 2)}
    for call in (
        lambda: model.fit(inputs, y),
        lambda: model.evaluate(inputs, y),
        lambda: model.predict(inputs),
    ):
        with pytest.raises(ValueError, match=r"ids from 0 to 1.*2"):
            call()

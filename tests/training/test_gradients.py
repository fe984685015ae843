"""Per-task gradients, against a step worked out by hand from plain Keras models."""

import keras
import numpy as np
import pytest
from keras import layers

import mtl_keras as mtl
from mtl_keras import Task, balancers
from tests.helpers import (
    BACKEND,
    QUICK,
    array,
    close,
    data_for,
    linear_loss,
    mixed_tasks,
    same_weights,
    score,
    small_model,
    step_with_gradients,
    with_zero_biases,
)


def moves(model, x, y, **options):
    """Each trainable weight's gradient, as one SGD step shows it. The weights are put back."""
    before = with_zero_biases(model).get_weights()
    start = [array(weight) for weight in model.trainable_weights]
    model.compile(keras.optimizers.SGD(1.0), **options, **QUICK)
    model.train_on_batch(x, y)
    found = [
        old - array(weight) for old, weight in zip(start, model.trainable_weights, strict=True)
    ]
    model.set_weights(before)
    return found


def flat(arrays):
    return np.concatenate([np.ravel(values) for values in arrays])


def check_against_separate_steps(model, x, y, make_balancer, loss_weights):
    """Shared weights get the balancer's mix; own weights their gradient; penalties count once."""
    names = [task.name for task in model.tasks]
    once, twice = (
        [moves(model, x, y, loss_weights={n: k * (n == name) for n in names}) for name in names]
        for k in (1, 2)
    )
    jacobian = np.array([flat(b) - flat(a) for a, b in zip(once, twice, strict=True)], "float64")
    penalties = flat(once[0]) - jacobian[0]
    shared_ids = set(map(id, model.shared_weights))
    shared = flat(np.full(w.shape, id(w) in shared_ids) for w in model.trainable_weights)
    direction = array(make_balancer().combine(jacobian[:, shared]))
    weights = np.linalg.lstsq(jacobian[:, shared].T, direction)[0] * loss_weights
    expected = np.where(shared, weights @ jacobian, np.array(loss_weights) @ jacobian) + penalties
    close(
        flat(moves(model, x, y, balancer=make_balancer(), loss_weights=loss_weights)),
        expected,
        2e-5,
    )


def test_a_hand_built_graph_with_penalties_a_nested_model_and_a_multi_output_layer():
    tasks = [Task.binary("zeta"), Task.multiclass("alpha", 3)]
    inputs = keras.Input((6,))
    trunk = keras.Sequential(
        [
            layers.Dense(5, "tanh", kernel_regularizer="l2"),
            layers.BatchNormalization(),
            layers.Dense(4, activity_regularizer="l2"),
        ]
    )
    experts = mtl.layers.MMoE(2, num_experts=2, expert_units=3, activation="tanh")
    towers = [layers.Dense(3, activity_regularizer="l2")(x) for x in experts(trunk(inputs))]
    model = mtl.MultiTaskModel(
        inputs, [t.head(x) for t, x in zip(tasks, towers, strict=True)], tasks
    )
    assert len(model.shared_weights) == 6 + 4
    check_against_separate_steps(model, *data_for(tasks), balancers.MGDA, [1.0, 0.5])


@pytest.mark.parametrize("rows", [6, 50_000])
def test_embedding_tables_with_repeated_ids_and_padding(rows):
    tasks = [Task.binary("zeta"), Task.binary("alpha")]
    a, b = (keras.Input((3,), dtype="int32") for _ in range(2))
    table = layers.Embedding(rows, 2, mask_zero=True, embeddings_initializer="glorot_normal")
    pooled = [layers.GlobalAveragePooling1D()(table(ids)) for ids in (a, b)]
    model = mtl.MultiTaskModel(
        [a, b], [t.head(x + pooled[0]) for t, x in zip(tasks, pooled, strict=True)], tasks
    )
    x = [np.int32([[1, 1, 0], [2, 5, 1]]), np.int32([[1, 3, 3], [5, 0, 0]])]
    check_against_separate_steps(
        model, x, {"zeta": [1, 0], "alpha": [0, 0]}, balancers.UPGrad, [1.0, 2.0]
    )


def test_a_large_table_is_never_copied_for_each_task():
    class Watching(balancers.GradDrop):
        def direction(self, jacobian, batch):
            sizes.extend(block.shape[1] for block in jacobian)
            return super().direction(jacobian, batch)

    sizes, ids = [], keras.Input((), dtype="int32")
    tasks = [Task.binary("zeta"), Task.binary("alpha")]
    model = mtl.models.shared_bottom(layers.Embedding(100_000, 4)(ids), tasks, bottom_units=())
    model.compile("sgd", balancer=Watching(), **QUICK)
    model.train_on_batch(np.int32([7, 99_999, 7]), {"zeta": [0, 1, 1], "alpha": [1, 1, 0]})
    assert set(sizes) == {12}


def test_sparse_lookups_do_not_change_which_gradients_count_as_dependent():
    """These two differ by less than a float32 product can tell, but by more than a float64 one."""
    y, tables = {"zeta": np.float32([[1, 0]]), "alpha": np.float32([[1, 1e-4]])}, []
    for optimize in (True, False):
        ids, table = keras.Input((), dtype="int32"), layers.Embedding(5000, 2, "zeros")
        shared = table(ids)
        model = mtl.MultiTaskModel(ids, {"zeta": shared * 1, "alpha": shared * 1})
        model.compile(
            keras.optimizers.SGD(1.0),
            linear_loss,
            balancer=balancers.AlignedMTL(),
            optimize=optimize,
            **QUICK,
        )
        model.fit(np.int32([7]), y, verbose=0)
        tables.append(table.get_weights()[0][7])
    close(*tables)


@pytest.mark.parametrize(("normalization", "expected"), [("none", [0.8, 0.2]), ("l2", [0.5, 0.5])])
@pytest.mark.parametrize("kind", ["dense", "convolution", "embedding"])
def test_mgda_weights_whatever_the_shared_layer(kind, normalization, expected):
    layer, x = {
        "dense": (layers.Dense(2, use_bias=False), np.ones((2, 1), "float32")),
        "convolution": (layers.Conv2D(2, 1, use_bias=False), np.ones((2, 1, 1, 1), "float32")),
        "embedding": (layers.Embedding(3, 2), np.int32([[1], [1]])),
    }[kind]
    inputs = keras.Input(x.shape[1:], dtype=x.dtype)
    shared = layers.Flatten()(layer(inputs))
    model = mtl.MultiTaskModel(inputs, {"zeta": shared * 1, "alpha": shared * 1})
    model.compile("sgd", linear_loss, balancer=balancers.MGDA(normalization=normalization), **QUICK)
    y = {"zeta": np.float32([[2, 0], [0, 0]]), "alpha": np.float32([[0, 1], [0, 3]])}
    logs = model.train_on_batch(x, y, return_dict=True)
    close([logs["zeta_weight"], logs["alpha_weight"]], expected)


def test_representation_gradients_keep_the_rows_apart():
    inputs = keras.Input((1,))
    trunk = layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    shared = trunk(inputs)
    model = mtl.MultiTaskModel(inputs, {"zeta": shared * 1, "alpha": shared * 1})
    model.compile(
        keras.optimizers.SGD(1.0),
        linear_loss,
        balancer=balancers.MGDA(gradients="representation"),
        **QUICK,
    )
    model.train_on_batch(np.ones((2, 1)), {"zeta": np.float32([2, 0]), "alpha": np.float32([0, 4])})
    close(-trunk.kernel.numpy(), [[0.8 * 1 + 0.2 * 2]])


def test_pcgrad_leaves_each_head_its_own_gradient():
    close(step_with_gradients([[1, 0], [-1, 1]], "pcgrad"), [0.5, 1.5])
    tasks = [Task.binary("zeta"), Task.multiclass("alpha", 3)]
    model, (x, y) = small_model(tasks), data_for(tasks)
    same_weights(moves(model, x, y, balancer="pcgrad")[2:], moves(model, x, y)[2:])
    close(step_with_gradients([[1, 0], [1, 1]], "pcgrad"), [2, 1])


def test_a_gradient_balancer_sees_the_loss_balancers_scaled_gradients():
    scaled = balancers.STCH(preference={"task_2": 2.0, "task_1": 8.0})  # Weights of 1 and 4.
    close(step_with_gradients([[1, 0], [0, 0.5]], (scaled, "mgda")), [0.8, 0.4])


def test_update_every_reuses_weights_until_the_labelled_tasks_change():
    tasks = mixed_tasks()
    model = small_model(tasks)
    model.compile("sgd", balancer=balancers.MGDA(update_every=3), **QUICK)
    weights = []
    for step in range(6):
        x, y = data_for(tasks, seed=step)
        y["mu"] = y["mu"] if step < 4 else np.full(64, np.nan)
        weights.append(model.train_on_batch(x, y, return_dict=True)["zeta_weight"])
    assert (np.diff(weights) != 0).tolist() == [False, False, True, True, False]


def test_update_every_takes_the_exact_step_when_it_solves():
    jacobian = [[1, 0], [-1.5, 1]]
    close(step_with_gradients(jacobian, balancers.MGDA(update_every=5)), [0.13793, 0.34483])


@pytest.mark.parametrize("balancer", ["mgda", "graddrop", "db_mtl"])
def test_a_recurrent_trunk_with_padding_trains_under_default_settings(balancer):
    tasks = [Task.binary("zeta"), Task.multiclass("alpha", 3)]
    words = keras.Input((5,), dtype="int32")
    states = layers.LSTM(4, return_sequences=True)(layers.Embedding(3000, 4, mask_zero=True)(words))
    outputs = [tasks[0].head(layers.GRU(3)(states)), tasks[1].head(states)]
    model = with_zero_biases(mtl.MultiTaskModel(words, outputs, tasks))
    model.compile(keras.optimizers.Adam(0.03), balancer=balancer)
    x = np.random.default_rng(0).integers(1, 4, (32, 5), "int32") * np.int32([1, 1, 1, 0, 0])
    y = {"zeta": x[:, 0] > 1, "alpha": np.maximum(x - 1, 0)}
    start = score(model, x, y)["loss"]
    losses = model.fit(x, y, epochs=12, verbose=0).history["loss"]
    close(losses[0], start)
    assert losses[-1] < 0.9 * start


@pytest.mark.parametrize("xla", [False, True] if BACKEND == "tensorflow" else ["auto"])
@pytest.mark.slow
def test_many_tasks_go_through_a_recurrent_trunk_in_a_loop(xla):
    """GradDrop that leaks everything adds the gradients up, as training without a balancer does."""
    tasks = [Task.binary(name) for name in ("zeta", "mu", "kappa", "beta", "alpha")]
    x = layers.Embedding(3000, 4)(keras.Input((5,), dtype="int32"))
    x = layers.LSTM(4)(layers.BatchNormalization()(layers.Conv1D(3, 2)(x)))
    model = mtl.models.shared_bottom(x, tasks, bottom_units=(), tower_units=3)
    words = np.random.default_rng(0).integers(3000, size=(16, 5), dtype="int32")
    y, weights = data_for(tasks, rows=16)[1], {"zeta": 2.0, "beta": 0.3}
    expected = flat(moves(model, words, y, loss_weights=weights))
    start = flat(map(array, model.trainable_weights))
    balancer = balancers.GradDrop(leak=1.0)
    model.compile(
        keras.optimizers.SGD(1.0), loss_weights=weights, balancer=balancer, jit_compile=xla
    )
    model.train_on_batch(words, y)
    close(start - flat(map(array, model.trainable_weights)), expected)


def test_a_large_jacobian_is_multiplied_piece_by_piece():
    jacobian = np.random.default_rng(0).normal(size=(3, 700_001)).astype("float32")
    jacobian[:, -1] = [900, -700, 100]  # In the last, short piece.
    exact = jacobian.astype("float64")
    weights = np.linalg.solve(exact @ exact.T, np.ones(3))
    assert weights.min() > 0
    close(balancers.MGDA().combine(jacobian), weights @ exact / weights.sum(), 1e-3)

"""A trunk that is cut into stages gives the tasks' gradients that the whole trunk gives."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import mtl_keras as mtl
from mtl_keras.balancers import float64
from mtl_keras.training.fast import staging
from mtl_keras.training.fast.dense import KernelBlock
from mtl_keras.training.step import entrywise
from tests.helpers import BACKEND, array, close, only_tensorflow, tf_dataset

TASKS = [mtl.Task.binary("zeta"), mtl.Task.binary("alpha"), mtl.Task.multiclass("mu", 3)]
ROWS, WIDTH = 6, 128
UNTRACED = {"run_eagerly": BACKEND == "tensorflow"}


@pytest.fixture
def stages(monkeypatch):
    """The kinds of stage in the last step."""
    found, make = [], staging.Staging.stages

    def listen(self, values):
        made = make(self, values)
        found[:] = [type(stage).__name__.removesuffix("Stage") or "Any" for stage in made]
        return made

    monkeypatch.setattr(staging.Staging, "stages", listen)
    monkeypatch.setattr(staging, "_LEAST_SAVING", 0)
    return found


def wide(activation="relu", **options):
    return layers.Dense(WIDTH, activation, bias_initializer="random_normal", **options)


def chain(x):
    return wide("gelu", use_bias=False)(layers.Dropout(0.3, seed=1)(wide()(x)))


def normalised(x):
    h = layers.BatchNormalization()(wide(None)(x))
    return h + wide("softmax")(layers.Dense(WIDTH, activity_regularizer="l2")(h))


def called_twice(x):
    dense, norm = wide("tanh"), layers.LayerNormalization()
    return norm(dense(norm(dense(x))))


def masked(x):
    ids = ops.cast(ops.abs(x[:, :4]) * 2, "int32")
    vectors = wide("tanh")(layers.Embedding(5000, WIDTH, mask_zero=True)(ids))
    return layers.GlobalAveragePooling1D()(wide(None)(vectors))


def own_columns(x):
    shared = wide()(x)
    columns = [wide()(shared) for _ in TASKS]
    last = wide()
    return [last(column) for column in columns]


def build(trunk):
    keras.utils.set_random_seed(0)
    x = keras.Input((WIDTH,))
    ends = trunk(x)
    ends = ends if isinstance(ends, list) else [ends] * len(TASKS)
    return mtl.MultiTaskModel(x, [t.head(end) for t, end in zip(TASKS, ends, strict=True)], TASKS)


def data(rows=ROWS):
    rng = np.random.default_rng(0)
    y = {task.name: rng.integers(2, size=rows).astype("float32") for task in TASKS}
    y["alpha"][0] = np.nan
    return rng.standard_normal((rows, WIDTH), "float32"), y


def move(trunk, balancer, optimize, batches=None, **options):
    """How far two steps move the weights."""
    model = build(trunk)
    start = np.concatenate([weight.ravel() for weight in model.get_weights()])
    model.compile(keras.optimizers.SGD(0.1), balancer=balancer(), optimize=optimize, **options)
    model.fit(*(batches or data()), epochs=2, shuffle=False, verbose=0)
    return np.concatenate([weight.ravel() for weight in model.get_weights()]) - start


def assert_moves_as_the_plain_path(trunk, balancer, tolerance=2e-4, batches=None, **options):
    plain = move(trunk, balancer, False, batches, **UNTRACED)
    fast = move(trunk, balancer, True, batches, **(options or UNTRACED))
    assert np.linalg.norm(fast - plain) < tolerance * np.linalg.norm(plain)


@pytest.mark.parametrize(
    ("trunk", "kinds"),
    [
        (chain, "Linear Elementwise Elementwise Linear Elementwise"),
        (normalised, "Linear Any Linear Any"),
        (called_twice, "Linear Any Linear Any"),
        (masked, "Sparse Linear Elementwise Linear Any"),
        (own_columns, "Linear Any" + " Linear Elementwise" * 3),
    ],
)
def test_a_step_equals_the_plain_one(trunk, kinds, stages):
    assert_moves_as_the_plain_path(trunk, mtl.balancers.IMTLG)
    assert stages == kinds.split()


@pytest.mark.parametrize(
    "balancer",
    [
        lambda: mtl.balancers.GradNorm(learning_rate=0.3),
        lambda: mtl.balancers.GradDrop(leak=0.1, seed=0),
        lambda: mtl.balancers.MGDA(update_every=2),
    ],
    ids=["GradNorm", "GradDrop", "update_every"],
)
def test_other_readers_of_gradients_get_the_plain_ones(balancer, stages, monkeypatch):
    monkeypatch.setattr(entrywise, "_ENTRIES_A_PIECE", WIDTH**2)
    monkeypatch.setattr(staging, "_MOST_ENTRIES_HELD", WIDTH**2)
    assert_moves_as_the_plain_path(called_twice, balancer)
    assert "Linear" in stages


@pytest.mark.parametrize(("policy", "tolerance"), [("float16", 0.01), ("bfloat16", 0.05)])
def test_mixed_precision_differs_by_its_rounding_only(policy, tolerance, stages):
    keras.config.set_dtype_policy(f"mixed_{policy}")
    assert_moves_as_the_plain_path(called_twice, mtl.balancers.IMTLG, tolerance)
    assert "Linear" in stages


def test_layers_of_any_kind_go_one_block_at_a_time(stages, monkeypatch):
    def trunk(x):
        h = first = layers.Conv1D(8, 3, padding="same")(layers.Reshape((4, -1))(x))
        for _ in range(2):
            h = layers.Conv1D(8, 9, padding="same", activation="tanh")(h)
        return layers.Flatten()(h + first)

    monkeypatch.setattr(staging, "_MOST_ENTRIES_HELD", 1000)
    assert_moves_as_the_plain_path(trunk, mtl.balancers.IMTLG)
    assert stages == ["Any"] * 3


@only_tensorflow
def test_a_stream_may_bring_more_rows_than_were_planned_for(stages):
    def trunk(x):
        return layers.Dense(40, "tanh")(layers.Dense(300)(x))

    batches = [tf_dataset(data(400 + ROWS), 400)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(staging, "_LEAST_SAVING", float("-inf"))
        assert_moves_as_the_plain_path(trunk, mtl.balancers.IMTLG, 2e-4, batches, jit_compile=False)
    assert stages == ["Any", "Linear", "Elementwise"]


def test_a_weight_that_a_lambda_borrows_keeps_the_trunk_whole(stages):
    def trunk(x):
        first = wide()
        return layers.Lambda(lambda h: ops.matmul(h, first.kernel), (WIDTH,))(first(x))

    assert_moves_as_the_plain_path(trunk, mtl.balancers.IMTLG)
    assert stages == ["Any"]


def test_diagnose_finds_the_plain_cosines(stages):
    model, found = build(normalised), []
    for optimize in (False, True):
        model.compile("sgd", optimize=optimize)
        found.append(mtl.diagnose(model, *data(32), batch_size=16, batches=2).cosines)
    close(found[1].to_numpy(), found[0].to_numpy())
    assert "Linear" in stages


def products(inputs, cotangents):
    block = KernelBlock(*(ops.convert_to_tensor(np.float32(a)) for a in (inputs, cotangents)))
    with float64.enabled():
        return array(block.products().matrix)


@pytest.mark.parametrize("mean", [0, 3000])
def test_products_are_exact_where_a_large_mean_cancels(mean):
    """As under batch normalisation, the cotangents add up to 0 over the rows."""
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((32, 64), "float32") + mean
    cotangents = rng.standard_normal((32, 3, 50), "float32")
    cotangents -= cotangents.mean(axis=0)
    jacobian = np.einsum("ri,rto->tio", inputs, cotangents, dtype="float64").reshape(3, -1)
    expected = jacobian @ jacobian.T
    close(products(inputs, cotangents) / expected.max(), expected / expected.max(), 1e-4)


def test_products_stay_positive_where_a_gradient_is_zero():
    """The rows span fewer directions than there are rows, and the cotangents avoid them."""
    rng = np.random.default_rng(0)
    mixtures = rng.standard_normal((16, 4))
    unused = np.linalg.svd(mixtures)[0][:, 4:]
    cotangents = np.einsum("rk,kto->rto", unused, rng.standard_normal((12, 8, 200)))
    found = products(mixtures @ rng.standard_normal((4, 64)), cotangents)
    assert np.linalg.eigvalsh(found).min() >= 0
    assert found.max() < 1e-6 * np.sum(cotangents**2) * 64

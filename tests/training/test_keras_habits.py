"""What users do with a `keras.Model` gives the same result here, or is refused by name."""

import os
import shutil
import stat

import keras
import numpy as np
import pytest
from keras import layers, ops

import mtl_keras as mtl
from mtl_keras import Task
from mtl_keras.balancers.jacobian import Block
from tests.helpers import (
    BACKEND,
    QUICK,
    array,
    close,
    data_for,
    in_new_process,
    mixed_tasks,
    only_tensorflow,
    raw,
    same_weights,
    score,
    small_model,
)
from tests.tables.frames import make_frame, table_model

X = data_for([], rows=32)[0]
Y = {"zeta": X[:, :1] ** 2, "alpha": X[:, 1:2] - X[:, 2:3]}
both_paths = pytest.mark.parametrize("optimize", [True, False], ids=["fast", "plain"])


def two_heads(cls, *makers, units=1, activation=None):
    keras.utils.set_random_seed(0)
    x = inputs = keras.Input((6,))
    for make in (lambda: layers.Dense(4, "tanh"), *makers):
        x = make()(x)
    return cls(inputs, {name: layers.Dense(units, activation)(x) for name in Y})


def fit_both(*makers, loss="mse", y=Y, ours=None, metrics=lambda: None, **head):
    """Trains ours and Keras's alike, checks that they agree, and returns ours with its logs."""
    found = []
    for cls, options in ((keras.Model, {}), (mtl.MultiTaskModel, ours or {})):
        model = two_heads(cls, *makers, **head)
        own = metrics() and {name: metrics() for name in y}
        model.compile(keras.optimizers.SGD(0.02), dict.fromkeys(y, loss), metrics=own, **options)
        keras.utils.set_random_seed(1)
        found.append((model, model.fit(X, y, 16, epochs=2, shuffle=False, verbose=0).history))
    (reference, expected), (model, logs) = found
    same_weights(model.weights, reference.weights)
    for key, values in expected.items():
        close(logs[key], values)
    return model, logs


# Layers.


@pytest.mark.parametrize(
    "balancer", [None, mtl.balancers.GradDrop(leak=1.0)], ids=["none", "staged"]
)
def test_a_layer_that_assigns_to_its_own_kernel_still_learns(balancer):
    def normalised():
        return layers.SpectralNormalization(layers.Dense(3, kernel_regularizer="l2"))

    fit_both(normalised, ours={"balancer": balancer})


@pytest.mark.skipif(BACKEND != "torch", reason="a PyTorch feature")
@pytest.mark.parametrize(
    "balancer", [None, mtl.balancers.GradDrop(leak=1.0)], ids=["none", "staged"]
)
def test_a_torch_module_inside_a_layer_learns(balancer):
    import torch

    class Holding(layers.Layer):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(4, 4)

        def call(self, inputs):
            return self.linear(inputs)

        def compute_output_shape(self, input_shape):
            return input_shape

    fit_both(Holding, ours={"balancer": balancer})


@pytest.mark.skipif(BACKEND == "jax", reason="on JAX, Keras refuses a draw without a seed")
def test_a_layer_may_draw_without_a_seed():
    class Noisy(layers.Layer):
        def call(self, inputs, training=False):
            return inputs + keras.random.normal(ops.shape(inputs)) if training else inputs

    fit_both(Noisy)


def test_training_false_holds_for_its_own_call_only():
    x = keras.Input((6,))
    frozen, live = layers.BatchNormalization(), layers.BatchNormalization()
    features = live(keras.Sequential([frozen])(x, training=False))
    model = mtl.MultiTaskModel(x, {name: layers.Dense(1)(features) for name in Y})
    model.compile(loss="mse", **QUICK)
    model.train_on_batch(X + 1, Y)
    assert [bool(array(layer.moving_mean).any()) for layer in (frozen, live)] == [False, True]


def test_a_layers_own_methods_and_attributes_are_not_taken_for_hooks():
    class Wordy(layers.Layer):
        id_limit, passes_first_input = 1, True

        def call(self, inputs):
            return 2 * inputs

        def learn(self, *_):
            raise AssertionError

        own_rows = read_table = raw_columns = descend = end_epoch = policy_weights = gates = learn

    model, _ = fit_both(Wordy)
    with pytest.raises(ValueError, match="no gates"):
        model.gates(X)


def test_a_layer_that_goes_on_after_its_sigmoid_is_scored_on_its_output():
    class Halved(layers.Dense):
        def call(self, inputs):
            return super().call(inputs) / 2

    x = keras.Input((1,))
    output = Halved(1, "sigmoid", kernel_initializer="zeros")(x)
    model = mtl.MultiTaskModel(x, {"click": output}, [Task.binary("click")])
    model.compile()
    close(score(model, np.ones((1, 1)), {"click": [1]})["loss"], np.log(4))


def test_a_softmax_that_masks_some_classes_is_scored_with_its_mask():
    x, allowed = keras.Input((3,)), keras.Input((3,), dtype="bool")
    output = layers.Softmax()(x * 1, mask=allowed)
    model = mtl.MultiTaskModel([x, allowed], {"pet": output}, [Task.multiclass("pet", 3)])
    model.compile()
    data = [np.zeros((1, 3)), np.array([[True, True, False]])]
    close(score(model, data, {"pet": [0]})["loss"], np.log(2))


def test_a_layers_own_metric_is_logged_and_reset():
    class Counting(layers.Layer):
        def __init__(self):
            super().__init__()
            self.rows = keras.metrics.Sum(name="rows")

        def call(self, inputs):
            self.rows.update_state(ops.ones_like(inputs[:, 0]))
            return inputs

        def compute_output_shape(self, input_shape):
            return input_shape

    model = two_heads(mtl.MultiTaskModel, Counting)
    model.compile(loss="mse")
    assert model.fit(X, Y, 8, epochs=2, verbose=0).history["rows"] == [32, 32]


def test_an_optimizer_that_would_move_nothing_is_refused():
    class TwoHeads(keras.Model):
        def __init__(self):
            super().__init__()
            self.trunk, self.heads = layers.Dense(4), [layers.Dense(1), layers.Dense(1)]

        def call(self, inputs):
            return [head(self.trunk(inputs)) for head in self.heads]

    class Declared(TwoHeads):
        def weights_by_output(self):
            return [self.trunk.weights + head.weights for head in self.heads]

    def compiled(inner):
        model = mtl.MultiTaskModel(x := keras.Input((6,)), dict(zip(Y, inner(x), strict=True)))
        model.compile(keras.optimizers.SGD(0.0), "mse", task_optimizers={"alpha": "sgd"}, **QUICK)
        return model

    with pytest.raises(ValueError, match=r"task_optimizers.*'alpha'.*weights_by_output"):
        compiled(TwoHeads())
    model = compiled(Declared())
    before = model.get_weights()
    model.fit(X, Y, verbose=0)
    moved = [bool((a != b).any()) for a, b in zip(before, model.get_weights(), strict=True)]
    assert moved == [False] * 4 + [True] * 2


# Subclasses.


class Doubling(mtl.MultiTaskModel):
    """Doubles one task's labels, and logs the batch's size."""

    def train_step(self, *arguments):
        return self.around(super().train_step, *arguments)

    def test_step(self, *arguments):
        return self.around(super().test_step, *arguments)

    def around(self, step, *arguments):
        *state, (x, y, *_) = arguments
        result = step(*state, (x, {**y, "zeta": 2 * y["zeta"]}))
        (result[0] if state else result)["rows"] = ops.sum(ops.ones_like(y["zeta"]))
        return result


@both_paths
def test_overridden_steps_are_run_and_may_add_logs(optimize):
    found = []
    for cls, y in ((Doubling, Y), (mtl.MultiTaskModel, {**Y, "zeta": 2 * Y["zeta"]})):
        model = two_heads(cls)
        model.compile("sgd", "mse", balancer="pcgrad", optimize=optimize)
        logs = model.fit(X, y, 16, shuffle=False, validation_data=(X, y), verbose=0).history
        logs["batch"] = model.train_on_batch(X, y, return_dict=True)["loss"]
        found.append((model, logs, score(model, X, y)))
    (model, logs, scores), (reference, expected, expected_scores) = found
    same_weights(model.weights, reference.weights)
    assert (logs.pop("rows"), logs.pop("val_rows"), scores.pop("rows")) == ([16], [16], 32)
    assert list(logs) == list(expected)
    close(np.hstack(list(logs.values())), np.hstack(list(expected.values())))
    assert scores == pytest.approx(expected_scores, abs=1e-5)


def test_a_subclasss_own_weight_is_saved(tmp_path):
    class Counting(mtl.MultiTaskModel):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.count = self.add_weight((), "zeros", trainable=False)

    model = two_heads(Counting)
    model.count.assign(3)
    model.save(tmp_path / "model.keras")
    loaded = mtl.load_model(tmp_path / "model.keras", custom_objects={"Counting": Counting})
    close(loaded.count, 3)


@pytest.mark.parametrize("method", ["call", "compute_loss", "compute_metrics"])
def test_an_override_that_training_would_ignore_is_refused(method):
    def override(self, inputs, *args, **kwargs):
        return getattr(mtl.MultiTaskModel, method)(self, inputs, *args, **kwargs)

    model = two_heads(type("Mine", (mtl.MultiTaskModel,), {method: override}))
    with pytest.raises(ValueError, match=f"Mine overrides `{method}`"):
        model.compile(loss="mse")


def test_a_step_written_from_scratch_cannot_train_on_the_penalties_alone():
    model = two_heads(mtl.MultiTaskModel, lambda: layers.Dense(2, kernel_regularizer="l2"))
    model.compile(loss="mse")
    with pytest.raises(NotImplementedError, match=r"super\(\).train_step"):
        model.compute_loss(X, Y, model(X))


# Losses and metrics.


def test_metrics_see_logits_where_the_model_outputs_logits():
    y = {name: np.float32(X[:, i : i + 1] > 0) for i, name in enumerate(Y)}
    loss = keras.losses.BinaryCrossentropy(from_logits=True)
    model, _ = fit_both(
        loss=loss, y=y, metrics=lambda: [keras.metrics.BinaryAccuracy("right", threshold=0)]
    )
    model.compile(loss=loss, metrics=["auc"])
    table, logs = mtl.report(model, X, y), score(model, X, y)
    close(table["log_loss"].tolist(), [logs["zeta_loss"], logs["alpha_loss"]])
    close(table["auc"].tolist(), [logs["zeta_auc"], logs["alpha_auc"]], 2e-3)
    right = (model.predict(X, verbose=0)["zeta"] > 0) == y["zeta"]
    close(table.loc["zeta", "accuracy"].item(), right.mean())


def test_a_summed_loss_still_averages_over_the_units():
    y = {name: np.tile(labels, 8) for name, labels in Y.items()}
    fit_both(loss=keras.losses.MeanSquaredError(reduction="sum"), y=y, units=8)


def whole_batch(labels, predictions):
    return ops.sqrt(ops.mean(ops.square(labels - predictions)))


def by_unit(labels, predictions):
    return ops.mean(ops.abs(labels - predictions), axis=0)


def flattened(labels, predictions):
    return ops.ravel(ops.square(labels - predictions))


class Unweighted(keras.metrics.Mean):
    def update_state(self, y_true, y_pred, sample_weight=None):
        super().update_state(ops.abs(y_true - y_pred))


class ByEntry(keras.metrics.Sum):
    """As in Keras's guide, it needs weights shaped like the labels."""

    def update_state(self, y_true, y_pred, sample_weight=None):
        values = ops.abs(y_true - y_pred)
        super().update_state(values if sample_weight is None else values * sample_weight)


WIDE = {name: np.hstack([labels, X[:, :1]]) for name, labels in Y.items()}
WITH_A_GAP = {**WIDE, "alpha": np.where(np.arange(32)[:, None] == 5, np.nan, WIDE["alpha"])}


@pytest.mark.parametrize("loss", [whole_batch, by_unit, flattened])
def test_a_loss_of_the_whole_batch_is_as_in_keras_unless_labels_are_missing(loss):
    model, _ = fit_both(loss=loss, y=WIDE, units=2)
    with pytest.raises(ValueError, match="'alpha' has missing labels, but its loss"):
        model.fit(X, WITH_A_GAP, verbose=0)


@pytest.mark.parametrize(
    "metric",
    [
        lambda: whole_batch,
        lambda: keras.metrics.PearsonCorrelation(axis=0),
        lambda: Unweighted("gap"),
        keras.losses.Huber,
    ],
    ids=["function", "pearson", "class", "loss"],
)
def test_a_metric_of_the_whole_batch_is_as_in_keras_unless_labels_are_missing(metric):
    model, _ = fit_both(y=WIDE, units=2, metrics=lambda: [metric()])
    with pytest.raises(ValueError, match="'alpha' has missing labels, but its metric"):
        score(model, X, WITH_A_GAP)


def test_a_metric_that_weighs_each_entry_leaves_missing_labels_out():
    model, _ = fit_both(metrics=lambda: [ByEntry(name="gap")])
    y = {**Y, "alpha": np.where(np.arange(32)[:, None] < 8, np.nan, Y["alpha"])}
    expected = np.nansum(np.abs(model.predict(X, verbose=0)["alpha"] - y["alpha"]))
    close(score(model, X, y)["alpha_gap"], expected)


def test_a_metric_for_an_output_without_a_loss_is_refused():
    with pytest.raises(ValueError, match="`metrics` names 'alpha', which has no loss"):
        two_heads(mtl.MultiTaskModel).compile(loss={"zeta": "mse"}, metrics={"alpha": "mae"})


# The model as an object.


def test_without_tasks_predictions_have_the_form_of_the_outputs(tmp_path):
    x = keras.Input((6,))
    outputs = [layers.Dense(units, name=name)(x) for name, units in (("zeta", 1), ("alpha", 2))]
    model, expected = mtl.MultiTaskModel(x, outputs), keras.Model(x, outputs).predict(X, verbose=0)
    model.compile(loss="mse")
    model.save(tmp_path / "model.keras")
    for own in (model, mtl.load_model(tmp_path / "model.keras")):
        for found in (own.predict(X, verbose=0), own.predict_on_batch(X), own(X)):
            assert isinstance(found, list)
            same_weights(found, expected)
        assert mtl.report(own, X, expected).index.tolist() == ["zeta", "alpha"]
    close(mtl.MultiTaskModel(x, outputs[1]).predict(X, verbose=0), expected[1])
    assert isinstance(keras.models.clone_model(model).predict(X, verbose=0), list)


@pytest.mark.parametrize("kind", ["tied", "table", "conditional"])
def test_a_clone_keeps_its_tasks_ties_and_encoding(kind):
    if kind == "table":
        data = (make_frame(64),)
        model = table_model(*data)
    else:
        tasks = [Task.binary("zeta"), Task.regression("alpha", given="zeta")]
        model, data = mtl.models.soft_sharing(keras.Input((6,)), tasks, strength=1), data_for(tasks)
        model = model.select(["alpha"]) if kind == "conditional" else model
    model.compile("sgd", balancer="uncertainty", **QUICK)
    clone = keras.models.clone_model(model)
    assert clone.tasks == model.tasks
    assert not set(map(id, clone.weights)) & set(map(id, model.weights))
    for own in (clone, model):  # Both, since a head whose bias was set does not start anew.
        own.set_weights(model.get_weights())
    logs = [own.fit(*data, shuffle=False, verbose=0).history for own in (model, clone)]
    assert logs[1] == logs[0]
    same_weights(clone.weights, model.weights)
    same_weights(*(keras.tree.flatten(own.representation(data[0])) for own in (model, clone)))


def test_lora_on_a_regression_head_saves_and_loads(tmp_path):
    tasks = mixed_tasks()
    model, (x, y) = small_model(tasks), data_for(tasks)
    model.get_layer("alpha").enable_lora(1)
    model.compile("adam", **QUICK)
    model.fit(x, y, verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = mtl.load_model(tmp_path / "model.keras")
    same_weights(loaded.weights, model.weights, 0)
    assert score(loaded, x, y) == score(model, x, y)


@only_tensorflow
def test_tensorboard_can_log_embeddings(tmp_path):
    x = layers.Embedding(5, 2)(keras.Input((), dtype="int32"))
    model = mtl.models.shared_bottom(x, [Task.binary("a")])
    model.compile(**QUICK)
    board = keras.callbacks.TensorBoard(tmp_path, embeddings_freq=1)
    model.fit(np.arange(4), {"a": [0, 1, 0, 1]}, callbacks=[board], verbose=0)
    assert (tmp_path / "train/keras_embedding.ckpt-0.weights.h5").exists()


@only_tensorflow
def test_a_model_with_a_string_input_trains_and_exports(tmp_path):
    import tensorflow as tf

    words = keras.Input((), dtype="string")
    ids = layers.StringLookup(vocabulary=["no", "yes"])(words)
    model = mtl.models.shared_bottom(layers.Embedding(3, 2)(ids), [Task.binary("a")])
    model.compile()
    x = tf.constant(["yes", "no", "perhaps"])
    model.fit(x, {"a": [1, 0, 0]}, verbose=0)
    model.export(tmp_path / "served", verbose=False)
    served = tf.saved_model.load(tmp_path / "served")
    close(served.serve(x)["a"], array(model(x)["a"]))


def test_unzipped_and_remote_models_load(tmp_path, monkeypatch):
    model = small_model([raw("zeta")])
    model.save(tmp_path / "unzipped", zipped=False)
    same_weights(mtl.load_model(tmp_path / "unzipped").weights, model.weights, 0)

    model.save(tmp_path / "model.keras")
    gfile = pytest.importorskip("tensorflow").io.gfile

    def fetch(remote, local):
        assert remote == "gs://bucket/model.keras"
        shutil.copy(tmp_path / "model.keras", local)

    monkeypatch.setattr("keras.src.utils.file_utils.copy", fetch)
    monkeypatch.setattr("keras.src.utils.file_utils.isdir", lambda path: False)
    monkeypatch.setattr(gfile, "exists", lambda path: False)
    same_weights(mtl.load_model("gs://bucket/model.keras").weights, model.weights, 0)


@pytest.mark.parametrize("name", ["model.keras", "model.weights.h5"])
def test_saving_over_a_private_file_keeps_it_private(name, tmp_path):
    model, path = small_model([raw("zeta")]), tmp_path / name
    path.touch(0o600)
    (model.save if name.endswith(".keras") else model.save_weights)(path)
    assert (stat.S_IMODE(os.stat(path).st_mode), path.stat().st_size > 0) == (0o600, True)


# Devices.

INT32_ON_THE_HOST = """
import json
import tensorflow as tf
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
import keras, mtl_keras as mtl
from tests.helpers import data_for, mixed_tasks

def place(make, **options):
    with tf.device("CPU:0" if options["dtype"] == tf.int32 else "CPU:1"):
        return make(**options)

tasks, steps = mixed_tasks(), []
for build, options in (
    (mtl.models.routing, {"balancer": ("grad_norm", mtl.balancers.PCGrad(update_every=2))}),
    (mtl.models.shared_bottom, {"schedule": mtl.schedules.Alternating()}),
):
    with tf.variable_creator_scope(place), tf.device("CPU:1"):
        model = build(keras.Input((6,)), tasks)
        model.compile("adam", **options)
        model.compilation.xla_pays = True
        model.fit(*data_for(tasks), verbose=0)
    steps.append(int(model.optimizer.iterations.numpy()))
print(json.dumps(steps))
"""

WITH_DETERMINISM = """
import json
import tensorflow as tf
tf.config.experimental.enable_op_determinism()
compiled, function = [], tf.function

def watched(python_function=None, **options):
    def record(*args, **kwargs):
        compiled.append(bool(options.get("jit_compile")))
        return python_function(*args, **kwargs)
    return function(record, **options)

import keras
tf.function = watched
import mtl_keras as mtl
from tests.helpers import data_for, mixed_tasks, small_model
keras.utils.set_random_seed(0)
model = small_model(mixed_tasks())
model.compile("adam", balancer="upgrad")
model.compilation.xla_pays = True
model.fit(*data_for(mixed_tasks()), verbose=0)
print(json.dumps([int(model.optimizer.iterations.numpy()), sorted(set(compiled))]))
"""


@only_tensorflow
@pytest.mark.slow
def test_it_trains_where_int32_variables_stay_on_the_host_as_with_a_gpu():
    assert in_new_process(INT32_ON_THE_HOST) == [2, 2]


@only_tensorflow
@pytest.mark.slow
def test_nothing_is_given_to_xla_where_keras_refuses_it():
    assert in_new_process(WITH_DETERMINISM) == [2, [False]]


@pytest.mark.skipif(BACKEND != "torch", reason="a PyTorch feature")
@pytest.mark.parametrize("name", ["mgda", "pcgrad", "cagrad", "nash_mtl", "aligned_mtl"])
def test_the_solve_moves_to_the_cpu_from_a_device_without_float64(name, monkeypatch):
    """The "meta" device, which cannot compute at all, stands in for Apple's."""
    jacobian, balancer = np.float32([[1, 0], [-1, 2]]), mtl.balancers.get(name)
    expected = array(balancer.combine(jacobian))
    monkeypatch.setattr(mtl.balancers.float64, "_DEVICES_WITHOUT_FLOAT64", ("meta",))
    batch = mtl.balancers.Batch(ops.ones(2), ops.ones(2, "bool"), ops.ones(2))
    block = Block(ops.convert_to_tensor(jacobian))
    with keras.device("meta"):
        weights = balancer.solve(block.products, batch)
    close(array(weights) @ jacobian, expected)

"""Arrays and streams train alike, for exactly the steps asked."""

import math

import keras
import numpy as np
import pytest
from keras import layers

import mtl_keras as mtl
from mtl_keras import Task
from mtl_keras.training.fast import settings
from tests.helpers import (
    BACKEND,
    QUICK,
    close,
    data_for,
    mixed_tasks,
    same_weights,
    score,
    small_model,
    tf_dataset,
)

TASKS = mixed_tasks()


class Batches(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.x, self.y = x, y

    def __len__(self):
        return math.ceil(len(self.x) / 16)

    def __getitem__(self, index):
        rows = slice(16 * index, 16 * index + 16)
        return self.x[rows], {name: labels[rows] for name, labels in self.y.items()}


def grain_source(x, y, as_loader):
    grain = pytest.importorskip("grain")
    batches = [Batches(x, y)[i] for i in range(len(Batches(x, y)))]
    if not as_loader:
        return grain.MapDataset.source(batches)
    sampler = grain.samplers.IndexSampler(len(batches), num_epochs=1)
    return grain.DataLoader(data_source=batches, sampler=sampler)


def torch_loader(x, y, **options):
    rows = [(x[i], {name: labels[i] for name, labels in y.items()}) for i in range(len(x))]
    return pytest.importorskip("torch").utils.data.DataLoader(rows, batch_size=16, **options)


STREAMS = {
    "grain": lambda x, y: grain_source(x, y, as_loader=False),
    "grain_loader": lambda x, y: grain_source(x, y, as_loader=True),
    "torch": torch_loader,
    "tf.data": lambda x, y: tf_dataset((x, y), 16),
    "PyDataset": Batches,
    "generator": lambda x, y: (Batches(x, y)[i] for i in range(len(Batches(x, y)))),
}


def compiled(**options):
    model = small_model(TASKS)
    model.compile(keras.optimizers.SGD(0.1), **{**QUICK, **options})
    return model


@pytest.mark.parametrize("stream", STREAMS)
def test_a_stream_trains_as_arrays_do(stream):
    x, y = data_for(TASKS, rows=70)
    y["alpha"][::3] = np.nan
    on_arrays, on_stream = compiled(), compiled()
    expected = on_arrays.fit(x, y, 16, shuffle=False, validation_data=(x, y), verbose=0).history
    data, validation = STREAMS[stream](x, y), STREAMS[stream](x, y)
    logs = on_stream.fit(data, shuffle=False, validation_data=validation, verbose=0).history
    same_weights(on_stream.weights, on_arrays.weights)
    close(list(logs.values()), list(expected.values()))


@pytest.mark.slow
def test_a_loader_with_workers_trains_as_arrays_do():
    x, y = data_for(TASKS, rows=70)
    on_arrays, on_stream = compiled(), compiled()
    on_arrays.fit(x, y, 16, 2, shuffle=False, verbose=0)
    on_stream.fit(torch_loader(x, y, num_workers=1, persistent_workers=True), epochs=2, verbose=0)
    same_weights(on_stream.weights, on_arrays.weights)


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_py_dataset_is_shuffled_only_when_asked(shuffle):
    x, y = data_for(TASKS, rows=160)
    on_arrays, on_stream = compiled(), compiled()
    on_arrays.fit(x, y, 16, shuffle=False, verbose=0)
    on_stream.fit(Batches(x, y), shuffle=shuffle, verbose=0)
    kernels = (model.get_weights()[0] for model in (on_arrays, on_stream))
    assert np.allclose(*kernels, atol=1e-5) != shuffle


@pytest.mark.parametrize("stream", STREAMS)
def test_a_bad_label_in_a_stream_stops_training(stream):
    tasks = [TASKS[0], Task.regression("alpha", mean=50, std=10), TASKS[2]]
    x, y = data_for(tasks, rows=160)
    y["mu"][150] = 3
    model = small_model(tasks)
    model.compile(**QUICK)
    with pytest.raises(ValueError, match=r"'mu' has the label 3"):
        model.fit(STREAMS[stream](x, y), shuffle=False, verbose=0)
    assert model.optimizer.iterations.numpy() < 10
    assert np.isfinite(model.predict(x, verbose=0)["mu"]).all()


@pytest.mark.parametrize("name", ["zeta", "alpha"])
def test_a_stream_with_no_label_for_a_task_stops_training(name):
    x, y = data_for(TASKS)
    y[name][:] = np.nan
    with pytest.raises(ValueError, match=f"'{name}' ha. no label in"):
        compiled().fit(Batches(x, y), epochs=3, verbose=0)


def test_inputs_are_fed_by_name():
    a, b = keras.Input((2,), name="zulu"), keras.Input((4,), name="echo")
    model = mtl.models.shared_bottom(layers.Concatenate()([a, b]), TASKS)
    model.compile()
    x, y = data_for(TASKS)
    assert score(model, {"echo": x[:, 2:], "zulu": x[:, :2]}, y) == score(
        model, [x[:, :2], x[:, 2:]], y
    )


def test_default_pacing_runs_exactly_the_steps_asked(capsys):
    x, y = data_for(TASKS, rows=70)
    model = compiled()
    model.fit(
        STREAMS["tf.data"](x, y).repeat(), epochs=2, steps_per_epoch=67, shuffle=False, verbose=0
    )
    assert model.optimizer.iterations.numpy() == 134
    model.fit(x, y, 1, verbose=2)
    assert model.optimizer.iterations.numpy() == 204
    assert "70/70" in capsys.readouterr().out
    batches = []
    watcher = keras.callbacks.LambdaCallback(on_train_batch_end=lambda n, logs: batches.append(n))
    model.fit(x, y, 16, callbacks=[watcher], verbose=0)
    assert batches == [0, 1, 2, 3, 4]


def test_pacing_and_xla_do_not_change_the_result(long_run):
    x, y = data_for(TASKS, rows=70)
    choices = [{"jit_compile": "auto"}, {"steps_per_execution": 1}, {"steps_per_execution": 3}]
    first, *others = (compiled(balancer="grad_norm", **options) for options in choices)
    for model in (first, *others):
        model.fit(x, y, 16, epochs=2, shuffle=False, verbose=0)
    for model in others:
        same_weights(model.weights, first.weights)


def test_a_second_fit_does_not_trace_again():
    calls = []

    class Counting(layers.Layer):
        def call(self, inputs):
            calls.append(1)
            return inputs

    model = small_model(TASKS, Counting())
    model.compile(jit_compile=BACKEND == "jax")
    model.fit(*data_for(TASKS), verbose=0)
    traced = len(calls)
    model.fit(*data_for(TASKS, seed=1), verbose=0)
    assert len(calls) - traced == (2 if BACKEND == "torch" else 0)


@pytest.mark.parametrize(
    ("shape", "layer", "rows"),
    [
        ((8,), lambda: keras.layers.Dense(4), 4096),
        ((8,), lambda: keras.Sequential([keras.layers.Dense(4000), keras.layers.Dense(4)]), 256),
        ((64, 64, 3), keras.layers.GlobalMaxPooling2D, 32),
        ((None, 3), keras.layers.GlobalMaxPooling1D, 32),
        ((8,), lambda: keras.layers.Lambda(abs), 32),
    ],
)
def test_predict_takes_large_batches_only_of_small_rows(shape, layer, rows):
    model = mtl.models.shared_bottom(layer()(keras.Input(shape)), [mtl.Task.binary("a")])
    assert settings.rows_to_predict(model.structure.graph, None) == rows
    assert settings.rows_to_predict(model.structure.graph, 100) == max(rows // 100, 1) * 100


@pytest.mark.parametrize(
    ("count", "tower", "rows"), [(2, (), 32), (64, (), 1024), (64, (2000,), 32)]
)
def test_predict_takes_wider_rows_for_many_tasks_if_all_their_tensors_fit(count, tower, rows):
    tasks = [mtl.Task.binary(f"t{index}") for index in range(count)]
    model = mtl.models.shared_bottom(keras.Input((10_000,)), tasks, tower_units=tower)
    assert settings.rows_to_predict(model.structure.graph, None) == rows

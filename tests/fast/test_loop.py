"""Arrays reach the step many batches at a time, and train as they would one by one."""

import operator

import keras
import numpy as np
import pytest

from mtl_keras.training.fast.batches import SuperBatches, unpack
from tests.helpers import (
    QUICK,
    array,
    close,
    data_for,
    mixed_tasks,
    same_weights,
    score,
    small_model,
)


@pytest.mark.parametrize("rows", [3, 4, 12, 13, 17, 24])
def test_an_epoch_has_every_row_once_in_whole_batches_and_one_short(rows):
    data = (np.arange(rows), {"z": np.arange(rows) / 2, "a": -np.arange(rows, dtype="float32")})
    runs = SuperBatches(data, 4, None, shuffle=True)
    runs.steps_a_call, batches = 3, []
    for stacked, used, rest, *_ in runs:
        assert stacked is None or stacked[0].shape == (3, 4)
        batches += [keras.tree.map_structure(operator.itemgetter(i), stacked) for i in range(used)]
        batches += [rest] if rest else []
    assert [len(x) for x, _ in batches] == [min(4, rows - i) for i in range(0, rows, 4)]
    assert len(batches) == runs.num_batches
    assert sorted(np.concatenate([x for x, _ in batches])) == list(range(rows))
    for x, y in map(unpack, batches):
        assert array(y["z"]).dtype == "float32"
        close(y["z"], x / 2)
        close(y["a"], -x)


def test_the_compiled_loop_trains_as_single_batches_do(long_run):
    tasks = mixed_tasks()
    x, y = data_for(tasks, rows=64 * 2 + 7)  # Two runs: the second has filler and a short batch.
    models = [small_model(tasks), small_model(tasks)]
    for model in models:
        model.compile("adam")
    models[0].fit(x, y, 2, shuffle=False, verbose=0)
    batches = ((x[i : i + 2], {n: v[i : i + 2] for n, v in y.items()}) for i in range(0, len(x), 2))
    models[1].compile("adam", steps_per_execution=1, **QUICK)
    models[1].fit(batches, shuffle=False, verbose=0)
    assert [int(model.optimizer.iterations.numpy()) for model in models] == [68, 68]
    same_weights(models[0].get_weights(), models[1].get_weights(), 1e-4)
    close(*(list(score(model, x, y).values()) for model in models), 1e-3)


def test_watching_batches_changes_neither_the_shuffle_nor_the_result(tmp_path):
    tasks, seen, ends = mixed_tasks(), [], []
    x, y = data_for(tasks, rows=50)
    np.save(tmp_path / "x.npy", x.astype("float64"))
    watcher = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: seen.append(batch)
    )
    for inputs, callbacks in ((x, []), (np.load(tmp_path / "x.npy", "r"), [watcher])):
        model = small_model(tasks)
        model.compile("sgd", **QUICK)
        keras.utils.set_random_seed(1)
        model.fit(inputs, y, 16, epochs=2, callbacks=callbacks, verbose=0)
        ends.append(model.get_weights())
    assert seen == [0, 1, 2, 3] * 2
    same_weights(*ends)

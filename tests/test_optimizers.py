"""LazyAdam."""

import keras
import numpy as np
import pytest
from keras import layers

import mtl_keras as mtl
from tests.helpers import QUICK, array, close, raw, same_weights


def adam_moves(gradients, rate=0.1):
    mean = square = 0
    for step, gradient in enumerate(gradients, start=1):
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        yield -rate * (mean / (1 - 0.9**step)) / np.sqrt(square / (1 - 0.999**step))


def test_rows_in_use_move_as_under_adam_and_the_others_stand_still():
    table, ids = layers.Embedding(4, 1), keras.Input((), dtype="int32")
    model = mtl.MultiTaskModel(ids, {"a": table(ids)}, [raw("a")])
    # With this loss, a row's gradient is the sum of its labels over the batch size.
    model.compile(mtl.optimizers.LazyAdam(0.1), lambda y, value: (y * value)[:, 0], **QUICK)
    start = array(table.embeddings)
    model.train_on_batch(np.int32([1, 1, 2]), {"a": [1.0, 2.0, -6.0]})
    after_first = array(table.embeddings)
    model.train_on_batch(np.int32([1, 1, 1]), {"a": [1.0, 2.0, 9.0]})
    expected = [0, sum(adam_moves([1, 4])), sum(adam_moves([-2])), 0]
    moves = (array(table.embeddings) - start).ravel()
    close(moves, expected)
    assert moves[[0, 3]].tolist() == [0, 0]
    assert array(table.embeddings)[2] == after_first[2]


@pytest.mark.parametrize("options", [{}, {"clipnorm": 0.1}], ids=["plain", "clipped"])
def test_a_large_table_trains_as_on_the_plain_path_and_a_bad_batch_leaves_it_alone(options):
    ids = np.random.default_rng(0).integers(12, size=(24, 2)) * 900
    y, ends = {"a": np.where(np.arange(24) == 9, 1e30, ids[:, 0] / 9000)}, []
    for optimize in (True, False):
        keras.utils.set_random_seed(0)
        x = keras.Input((2,), dtype="int32")
        features = layers.Flatten()(layers.Embedding(10_000, 2)(x))
        model = mtl.MultiTaskModel(x, {"a": layers.Dense(1)(features)}, [raw("a")])
        model.compile(mtl.optimizers.LazyAdam(0.1, **options), optimize=optimize, **QUICK)
        with pytest.warns(RuntimeWarning, match="1 of 3 batches"):
            model.fit(ids, y, 8, shuffle=False, verbose=0)
        ends.append([*model.weights, *model.optimizer.variables])
    same_weights(*ends)

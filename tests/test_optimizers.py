"""LazyAdam."""

import keras
import numpy as np
from keras import layers

import mtl_keras as mtl
from tests.helpers import QUICK, array, close, raw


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

"""LazyAdam."""

import keras
import numpy as np
from keras import layers

import mtl_keras as mtl
from tests.helpers import (
    QUICK,
    array,
    close,
    raw,
)


def test_rows_in_use_move_as_under_adam_and_the_others_stand_still():
    tables = []
    for optimizer in (keras.optimizers.Adam(0.1), mtl.optimizers.LazyAdam(0.1)):
        keras.utils.set_random_seed(0)
        table = layers.Embedding(4, 2)
        model = mtl.models.shared_bottom(
            table(keras.Input((), dtype="int32")), [raw("a")], bottom_units=()
        )
        model.compile(optimizer, **QUICK)
        model.train_on_batch(np.int32([1, 1, 2]), {"a": [1.0, 2.0, 3.0]})
        first = array(table.embeddings)
        model.train_on_batch(np.int32([1, 1, 1]), {"a": [1.0, 2.0, 3.0]})
        tables.append((first, array(table.embeddings)))
    (adam_first, adam), (lazy_first, lazy) = tables
    close(lazy_first, adam_first)
    close(lazy[1], adam[1])
    close(lazy[2], lazy_first[2], 0)
    assert np.abs(adam[2] - adam_first[2]).min() > 0.01

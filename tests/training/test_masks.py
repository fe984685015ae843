"""Keras's attention takes the mask off its inputs. Training sees the masks that `predict` does."""

import keras
import numpy as np
import pytest
from keras import layers

import mtl_keras as mtl
from tests.helpers import BACKEND, close, with_zero_biases

WORDS = np.int32([[1, 2, 0, 0], [3, 0, 0, 0]])


def pooled(x, depth=0):
    x = layers.GlobalAveragePooling1D()(x)
    for _ in range(depth):  # Keras runs the longer of two branches first.
        x = layers.Dense(8)(x)
    return x


def attended(x):
    return layers.Dense(8)(layers.MultiHeadAttention(1, 2)(x, x))


def residual(x):
    return pooled(layers.Add()([x, attended(x)]))


LAYOUTS = {
    "in the trunk": lambda x: [residual(x)] * 3,
    "in the heads": lambda x: [residual(x), residual(x), pooled(x)],
    "in the trunk, after a head": lambda x: [pooled(attended(x))] * 2 + [pooled(x, 4)],
    "in a head, before the trunk": lambda x: [pooled(x)] * 2 + [pooled(attended(x))],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("balancer", "is_frozen"), [(None, True), (None, False), ("mgda", False)])
def test_the_training_loss_is_that_of_the_predictions(layout, balancer, is_frozen, many_stages):
    words, tasks = keras.Input((4,), dtype="int32"), list(map(mtl.Task.binary, "abc"))
    vectors = layers.Embedding(5, 8, "he_normal", mask_zero=True, trainable=not is_frozen)(words)
    heads = [task.head(end) for task, end in zip(tasks, LAYOUTS[layout](vectors), strict=True)]
    model = with_zero_biases(mtl.MultiTaskModel(words, heads, tasks))
    model.compile("sgd", balancer=balancer, run_eagerly=BACKEND == "tensorflow")
    predictions = model.predict(WORDS, verbose=0)
    logs = model.train_on_batch(WORDS, dict.fromkeys("abc", np.ones(2)), return_dict=True)
    close([logs[f"{n}_loss"] for n in "abc"], [-np.log(predictions[n]).mean() for n in "abc"])

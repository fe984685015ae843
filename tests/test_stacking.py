"""TensorFlow's optimizer misreads a stack of one repeated tensor. No result may depend on that."""

import keras
import pytest
from keras import layers

import mtl_keras as mtl
from tests.helpers import data_for, only_tensorflow, raw, same_weights

pytestmark = only_tensorflow
TASKS = [raw("zeta"), raw("alpha")]


def summed_experts_under_like_towers(x):
    first, second = (layers.Dense(5, activation)(x) for activation in ("tanh", "gelu"))
    return first, layers.Add()([layers.Dense(5)(second) for _ in range(2)])


def like_layers_on_one_expert(x):
    first, second = (layers.Dense(4)(x) for _ in range(2))
    return first, layers.Add()([layers.BatchNormalization()(second) for _ in range(2)])


def a_users_stack_of_one_expert(x):
    first, second = (layers.Dense(4)(x) for _ in range(2))
    return first, layers.Flatten()(keras.ops.stack([second, second], axis=1))


def summed_stitches(x):
    columns = [layers.Dense(4, activation)(x) for activation in ("tanh", "gelu", "silu")]
    added = layers.Add()(mtl.layers.CrossStitch()(columns[1:]))
    return mtl.layers.CrossStitch()([columns[0], added])


@pytest.mark.parametrize("balancer", [None, "imtl_g"])
@pytest.mark.parametrize(
    "features",
    [
        summed_experts_under_like_towers,
        like_layers_on_one_expert,
        a_users_stack_of_one_expert,
        summed_stitches,
    ],
)
def test_a_traced_step_equals_an_eager_one(features, balancer):
    inputs = keras.Input((6,))
    pairs = zip(TASKS, features(layers.Dense(6)(inputs)), strict=True)
    outputs = {task.name: task.head(own) for task, own in pairs}
    model, (x, y) = mtl.MultiTaskModel(inputs, outputs, TASKS), data_for(TASKS, rows=8)
    y = {name: labels / 50 for name, labels in y.items()}
    start, ends = model.get_weights(), []
    for options in ({"jit_compile": False}, {"run_eagerly": True}):
        model.set_weights(start)
        model.compile("sgd", balancer=balancer, **options)
        model.fit(x, y, 8, shuffle=False, verbose=0)
        ends.append(model.get_weights())
    same_weights(*ends)

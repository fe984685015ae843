"""Mixed precision and the optimizer's options, under balancers."""

import gc
import weakref

import keras
import numpy as np
import pytest
from keras import layers

from tests.helpers import QUICK, array, close, data_for, mixed_tasks, same_weights, small_model

TASKS = mixed_tasks()
# One for each path through the step. benchmarks/grid.py runs every balancer.
PATHS = [("grad_norm", "pcgrad"), ("famo", "db_mtl"), "uncertainty"]


def one_step(policy, balancer, optimizer=None):
    keras.config.set_dtype_policy(policy)
    keras.utils.set_random_seed(0)
    model = small_model(TASKS, layers.BatchNormalization(name="norm"))
    model.compile(optimizer or keras.optimizers.SGD(0.1), balancer=balancer, **QUICK)
    start = np.concatenate(model.get_weights(), axis=None)
    model.train_on_batch(*data_for(TASKS))
    return model, np.concatenate(model.get_weights(), axis=None) - start


@pytest.mark.parametrize("balancer", PATHS, ids=str)
def test_mixed_precision_is_near_the_float32_update(balancer):
    exact, expected = one_step("float32", balancer)
    scaled = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1), initial_scale=256.0)
    for policy, optimizer, tolerance in (
        ("mixed_float16", scaled, 1e-3),
        ("mixed_bfloat16", None, 1e-2),
    ):
        model, move = one_step(policy, balancer, optimizer)
        np.testing.assert_allclose(move, expected, atol=tolerance)
        close(model.get_layer("norm").moving_mean, array(exact.get_layer("norm").moving_mean), 1e-4)
        assert model.predict_on_batch(np.ones((1, 6)))["alpha"].dtype == "float32"


def test_an_overflow_lowers_the_scale_and_leaves_the_balancers_as_they_were():
    optimizer = keras.optimizers.LossScaleOptimizer(
        keras.optimizers.SGD(0.1), initial_scale=2.0**40
    )
    model, _ = one_step("mixed_float16", ("grad_norm", "gradvac"), optimizer)
    assert optimizer.dynamic_scale.numpy() == 2.0**39
    same_weights(
        model.trainable_weights,
        small_model(TASKS, layers.BatchNormalization()).trainable_weights,
        0,
    )
    close(model.balancer[0].task_weights, [1, 1, 1], 0)
    assert not model.balancer[1].targets.numpy().any()
    assert not model.get_layer("norm").moving_mean.numpy().any()


@pytest.mark.parametrize("balancer", PATHS[:2], ids=str)
def test_clipping_accumulation_and_a_rate_schedule(balancer):
    def trainable_move(model):
        start = small_model(TASKS, layers.BatchNormalization()).trainable_weights
        return np.concatenate(
            [array(a) - array(b) for a, b in zip(model.trainable_weights, start, strict=True)], None
        )

    plain = trainable_move(one_step("float32", balancer)[0])
    rate = keras.optimizers.schedules.PiecewiseConstantDecay([1], [2.0, 0.0])
    optimizer = keras.optimizers.SGD(rate, global_clipnorm=0.01, gradient_accumulation_steps=2)
    model, _ = one_step("float32", balancer, optimizer)
    assert not trainable_move(model).any()
    model.train_on_batch(*data_for(TASKS))
    move = trainable_move(model)
    close(np.linalg.norm(move), 0.02)
    assert move @ plain / np.linalg.norm(move) / np.linalg.norm(plain) > 0.99


def test_a_trained_model_can_be_freed():
    model = one_step("float32", "mgda")[0]
    references = [weakref.ref(part) for part in (model, model.balancer, model.get_layer("trunk"))]
    del model
    keras.backend.clear_session()
    gc.collect()
    assert [reference() for reference in references] == [None] * 3

"""Trains on one device and on two, and prints the largest difference for each setting.

With no arguments, it takes every setting. It runs in its own process, since devices are fixed
when a backend starts.
"""

import contextlib
import functools
import json
import os
import sys

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"

import keras
import numpy as np
import tensorflow as tf

import mtl_keras as mtl
from mtl_keras.layers.routing.learners import LEARNERS
from mtl_keras.training.fast import staging
from tests.helpers import BACKEND, BALANCERS, QUICK, array, data_for, mixed_tasks, small_model

TASKS = mixed_tasks()
SPECIAL = {
    "fixed": lambda: None,
    "scores": lambda: None,
    "representation": lambda: mtl.balancers.MGDA(gradients="representation", update_every=2),
}


@functools.cache  # A second MirroredStrategy in a process clashes with the first.
def two_devices():
    if BACKEND == "jax":
        return keras.distribution.DataParallel()
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def train(setting, scope):
    x, y = data_for(TASKS, rows=48)
    # One is a mean, and the other needs all the labels at once.
    metrics = {"zeta": ["log_loss", "average_precision"]} if setting == "scores" else None
    y["zeta"][:8] = y["alpha"][3:14] = y["mu"][24:31] = np.nan
    keras.utils.set_random_seed(0)
    with scope:
        if setting in LEARNERS:
            model = mtl.models.routing(
                keras.Input((6,)), TASKS, block_units=(6, 6), learner=setting
            )
            balancer = None
        elif setting == "embedding":
            x, balancer = np.int32(np.abs(2 * x)), None  # Ids that repeat within a batch.
            vectors = keras.layers.Embedding(20, 2)(keras.Input((6,), dtype="int32"))
            model = mtl.models.shared_bottom(keras.layers.Flatten()(vectors), TASKS)
        elif setting == "wide":  # Its Gram matrix comes from activations and cotangents.
            units = (256, 256, keras.layers.LayerNormalization(), 256)
            model = mtl.models.shared_bottom(keras.Input((6,)), TASKS, bottom_units=units)
            balancer = "imtl_g"
        else:
            model = small_model(TASKS, keras.layers.Dense(5, kernel_regularizer="l2"))
            balancer = SPECIAL.get(setting, lambda: setting)()
        optimizer = keras.optimizers.SGD(0.1, global_clipnorm=1.0)
        model.compile(optimizer, metrics=metrics, balancer=balancer, **QUICK)
        logs = model.fit(x, y, 16, epochs=3, shuffle=False, verbose=0).history
    values = [array(variable) for variable in model.variables]
    return np.concatenate([*values, *logs.values()], axis=None)


if __name__ == "__main__":
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    gaps, staging._LEAST_SAVING = {}, float("-inf")
    deterministic = [cls.__name__ for cls in BALANCERS if cls.__name__ not in ("RLW", "GradDrop")]
    for setting in sys.argv[1:] or [*SPECIAL, "embedding", "wide", *deterministic, *LEARNERS]:
        one, two = train(setting, contextlib.nullcontext()), train(setting, two_devices().scope())
        gaps[setting] = float((np.abs(one - two) / np.maximum(np.abs(one), 1)).max())
    print(json.dumps(gaps))

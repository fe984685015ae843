"""The whole of what the tests sample: every balancer on every builder, and under every option.

    python -m benchmarks.grid [builders] [options] [recurrent] [kills]

For several devices, run `python -m tests.scaling.devices_script`.
"""

import multiprocessing
import random
import sys
import tempfile
import time
from pathlib import Path

import keras
import numpy as np

import mtl_keras as mtl
from tests.contracts.zoo import OPTIONS, build
from tests.helpers import BALANCERS, GRADIENT_BALANCERS, array, data_for, mixed_tasks, small_model

EAGER = {"run_eagerly": True, "jit_compile": False}


def check_trains(model, x, y, label):
    before = np.concatenate([array(w) for w in model.trainable_weights], axis=None)
    for _ in range(2):
        model.train_on_batch(x, y)
    after = np.concatenate([array(w) for w in model.trainable_weights], axis=None)
    assert np.isfinite(after).all(), label
    assert (after != before).any(), label


def builders():
    trained = refused = 0
    for variant in OPTIONS:
        model, x, y = build(variant, rows=32)
        for cls in BALANCERS:
            try:
                model.compile("sgd", balancer=cls(), **EAGER)
            except ValueError as error:
                if "share none" not in str(error):
                    raise
                refused += 1
                continue
            check_trains(model, x, y, (variant, cls))
            trained += 1
    print(f"{trained} pairs train; `compile` refuses {refused}, where nothing is shared.")


def options():
    tasks, sgd = mixed_tasks(), keras.optimizers.SGD
    rate = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
    settings = [
        ("mixed_float16", lambda: keras.optimizers.LossScaleOptimizer(sgd(), initial_scale=256.0)),
        ("mixed_bfloat16", sgd),
        ("float32", lambda: sgd(rate, clipnorm=0.1, gradient_accumulation_steps=2)),
    ]
    for policy, optimizer in settings:
        keras.config.set_dtype_policy(policy)
        for cls in BALANCERS:
            model = small_model(
                tasks, keras.layers.Dense(4, trainable=False), keras.layers.BatchNormalization()
            )
            model.compile(optimizer(), balancer=cls(), **EAGER)
            check_trains(model, *data_for(tasks), (policy, cls))
    print(f"{len(BALANCERS)} balancers train under each of {len(settings)} settings.")


def recurrent():
    tasks = mixed_tasks()
    x = np.random.default_rng(0).integers(50, size=(64, 5))
    for cls in GRADIENT_BALANCERS:
        vectors = keras.layers.Embedding(5000, 4, mask_zero=True)(keras.Input((5,), dtype="int32"))
        model = mtl.models.shared_bottom(
            keras.layers.LSTM(4)(vectors), tasks, bottom_units=(), tower_units=()
        )
        model.compile(balancer=cls())
        check_trains(model, x, data_for(tasks)[1], cls)
    print(
        f"{len(GRADIENT_BALANCERS)} gradient balancers train an Embedding and an LSTM by default."
    )


def resumable_run(folder, kind, started):
    keras.utils.set_random_seed(0)
    model, x, y = build("routing")
    model.compile("adam", balancer=("dwa", "gradvac"), **EAGER)
    saved = sorted(folder.glob("epoch-*.keras"))
    model = keras.saving.load_model(saved[-1]) if saved else model
    keepers = {
        "backup": keras.callbacks.BackupAndRestore(folder / "backup"),
        "checkpoint": keras.callbacks.ModelCheckpoint(str(folder / "epoch-{epoch:03d}.keras")),
    }
    signal = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: started.set())
    model.fit(
        x,
        y,
        64,
        epochs=60,
        initial_epoch=len(saved),
        shuffle=False,
        verbose=0,
        callbacks=[keepers[kind], signal],
    )
    np.save(folder / "end.npy", np.concatenate([array(v) for v in model.variables], axis=None))


def kills():
    """Kills a run ten times with each callback, and compares its end with an unbroken run's."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["mtl_keras"])

    def finish(kind, count):
        with tempfile.TemporaryDirectory() as folder:
            for attempt in range(count + 1):
                started = context.Event()
                process = context.Process(target=resumable_run, args=(Path(folder), kind, started))
                process.start()
                if attempt < count:
                    assert started.wait(120)
                    time.sleep(random.uniform(0, 1.5))
                    assert process.is_alive(), "The run ended before it could be killed."
                    process.kill()
                process.join()
            return np.load(Path(folder, "end.npy"))

    unbroken = finish("backup", 0)
    for kind in ("backup", "checkpoint"):
        gap = np.abs(finish(kind, 10) - unbroken).max()
        print(f"{kind}: after 10 kills, the largest difference in any variable is {gap:.1g}.")
        assert gap < 1e-6


if __name__ == "__main__":
    for check in (builders, options, recurrent, kills):
        if not sys.argv[1:] or check.__name__ in sys.argv[1:]:
            check()

"""Trained models with every kind of state, which must open and then train on as they would have.

    python -m tests.saved.trained [NAME ...]

Run it on TensorFlow for each new format version, with the names of the models that the change
concerns. Never rewrite an older folder.
"""

import json
import sys
from pathlib import Path

import keras
import numpy as np
import pandas as pd
from keras import layers, ops

import mtl_keras as mtl
from mtl_keras.training.saving import FORMAT_VERSION
from tests.contracts.kinds import planted
from tests.helpers import BALANCERS, array, data_for, mixed_tasks, small_model
from tests.tables.frames import TASKS, make_frame, with_text_and_vectors

ROUTERS = {
    "wpl": {},
    "reinforce": {"agents": "dispatcher"},
    "actor_critic": {"policy": "approximator"},
    "q_learning": {"agents": "single"},
}
# Each backend draws its own random numbers, and has its own way with an id that a batch repeats.
BY_BACKEND = ("RLW", "PCGrad", "GradVac", "GradDrop", "dropout", "columns", "words", "router")
VECTORS = [mtl.Task.regression("zeta", 2, standardize=True), mtl.Task.regression("alpha", 2)]

KINDS = [
    mtl.Task.binary("zeta", main_metric="average_precision"),
    mtl.Task.count("visits", 2),
    mtl.Task.ordinal("grade", 4, main_metric="kappa"),
    mtl.Task.quantile("wait", [0.1, 0.5, 0.9]),
    mtl.Task.zero_inflated("spend", given="zeta"),
    mtl.Task.direction("normal"),
]


@keras.saving.register_keras_serializable("tests")
def quartic_error(labels, predictions):
    return ops.mean((labels - predictions) ** 4, axis=-1)


def every_column(rows, seed):
    frame, rng = make_frame(rows, seed), np.random.default_rng(seed)
    return frame.assign(
        price=rng.lognormal(size=rows),
        waited=pd.to_timedelta(rng.integers(600, size=rows), "s"),
        size=pd.Categorical(rng.choice(["S", "M", "L"], rows)),
        tags=[rng.choice(["new", "sale", "é"], n).tolist() for n in rng.integers(3, size=rows)],
    )


def data(name, seed):
    if name == "kinds":
        labels = {task.name: planted(task.kind, 32, seed)[1] for task in KINDS}
        return planted("binary", 32)[0], labels
    if name == "columns":
        return (every_column(200, seed),)
    if name == "words_and_vectors":
        return (
            with_text_and_vectors(make_frame(48, seed))[
                ["clicked", "watch time", "title", "vector", "城市"]
            ],
        )
    return data_for(VECTORS if name in ("losses", "bare_outputs") else mixed_tasks(), 32, seed)


def recipes():
    """For each name, a function that builds the model, and the arguments of `compile`."""
    tasks, x = mixed_tasks(), keras.Input((6,))

    def small():
        return small_model(tasks)

    def bare_outputs():
        shared = layers.Dense(4, "tanh")(x)
        return mtl.MultiTaskModel(
            x, [layers.Dense(2, name=t.name)(shared) for t in VECTORS], VECTORS
        )

    def without_tasks():
        model = small()
        return mtl.MultiTaskModel(model.input, [model.output[task.name] for task in tasks])

    def lora():
        model = small()
        for task in tasks:
            model.get_layer(task.name).enable_lora(1)
        return model

    def columns(name):
        features = mtl.table_input(data(name, 0)[0], TASKS, embedding_units=2, max_tokens=64)
        return mtl.models.shared_bottom(features, TASKS, bottom_units=4, tower_units=())

    for cls in BALANCERS:
        balancer = cls()
        balancer.bind(tasks, (48, 8))
        if balancer.variables:
            yield cls.__name__, small, {"balancer": balancer}
    for learner, options in ROUTERS.items():
        options = {**options, "learner": learner, "block_units": (6,)}
        yield f"router-{learner}", lambda o=options: mtl.models.routing(x, tasks, **o), {}
    optimizers = {"alpha": "rmsprop", "mu": keras.optimizers.SGD(0.1, 0.9)}
    yield "update_every", small, {"balancer": mtl.balancers.MGDA(update_every=4)}
    yield "alternating", small, {"schedule": mtl.schedules.Alternating({"mu": 2})}
    yield (
        "sequential",
        small,
        {"schedule": mtl.schedules.Sequential(4), "task_optimizers": {"mu": "adam"}},
    )
    yield "task_optimizers", small, {"task_optimizers": optimizers, "loss_weights": {"mu": 0.5}}
    yield (
        "dropout",
        lambda: small_model(tasks, layers.Dropout(0.3), layers.BatchNormalization()),
        {},
    )
    yield "l21", lambda: mtl.models.linear(x, tasks, penalty="l21", strength=0.1), {}
    yield "losses", lambda: small_model(VECTORS), {"loss": [quartic_error, "huber"]}
    yield "bare_outputs", bare_outputs, {"metrics": ["mae", keras.metrics.R2Score()]}
    yield "without_tasks", without_tasks, {"loss": [task.loss for task in tasks]}
    yield "lora", lora, {}
    blocks = {"bottom_units": 4, "tower_units": {"grade": (3, 2)}, "normalization": "layer"}
    yield "kinds", lambda: mtl.models.shared_bottom(keras.Input((2,)), KINDS, **blocks), {}
    for name in ("columns", "words_and_vectors"):
        yield name, lambda name=name: columns(name), {}


def numbers(values):
    return [number for value in values for number in array(value).ravel().tolist()]


def describe(model, name):
    """What the model holds, and what it becomes in two more epochs."""
    predictions = model.structure.by_name(model.predict(data(name, 2)[0], verbose=0))
    found = {
        "predictions": numbers(predictions[key][:4] for key in sorted(predictions)),
        "weights": numbers(model.weights),
        "optimizer": numbers(model.optimizer.variables),
        "balancer": numbers(model.balancer.variables if model.balancer else ()),
        "loss_weights": list(model.get_loss_weights().values()),
    }
    model.fit(*data(name, 1), batch_size=16, epochs=5, initial_epoch=3, shuffle=False, verbose=0)
    return found | {"resumed": numbers(model.weights)}


if __name__ == "__main__":
    folder = Path(__file__).with_name(f"format_{FORMAT_VERSION}") / "trained"
    folder.mkdir(parents=True)
    for name, build, options in recipes():
        if sys.argv[1:] and name not in sys.argv[1:]:
            continue
        keras.utils.set_random_seed(0)
        model = build()
        model.compile(keras.optimizers.Adam(0.01), jit_compile=False, **options)
        model.fit(*data(name, 0), batch_size=16, epochs=3, shuffle=False, verbose=0)
        model.set_loss_weights({model.tasks[0].name: 2.0})
        model.save(folder / f"{name}.keras")
        (folder / f"{name}.json").write_text(json.dumps(describe(model, name)))

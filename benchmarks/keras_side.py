"""The workloads through `model.fit` with default settings. Each function returns an epoch timer."""

import time

import keras
import numpy as np
from keras import layers
from workloads import (
    EMBEDDING_WIDTH,
    EXPERT_UNITS,
    ID_COLUMNS,
    NUM_EXPERTS,
    NUMBER_COLUMNS,
    TOWER_UNITS,
)

import mtl_keras as mtl


def ours(workload, **options):
    x, labels = workload.data()
    names = [f"task_{t}" for t in range(workload.tasks)]
    is_digits = workload.network == "lenet"
    tasks = [mtl.Task.multiclass(n, 10) if is_digits else mtl.Task.binary(n) for n in names]
    if workload.network.startswith("routed"):
        x.append(np.arange(len(x[0]), dtype="int32") % workload.tasks)
    model = BUILDERS[workload.network](workload, tasks)
    balancer = workload.method and mtl.balancers.get(workload.method)
    if workload.representation:
        balancer = type(balancer)(gradients="representation")
    model.compile(
        mtl.optimizers.LazyAdam() if workload.sparse else "adam", balancer=balancer, **options
    )
    return epoch_timer(model, x, dict(zip(names, labels, strict=True)), workload)


def cross_stitch(workload):
    """Workload E's network with a column for each task, on rows that each have one label."""
    x, labels = workload.data()
    tasks = [mtl.Task.binary(f"task_{t}") for t in range(workload.tasks)]
    owners = np.arange(len(x[0])) % workload.tasks
    y = {task.name: np.where(owners == t, labels[t], np.nan) for t, task in enumerate(tasks)}
    model = mtl.models.cross_stitch(
        features(workload), tasks, block_units=(128,) * 3, tower_units=()
    )
    model.compile("adam")
    return epoch_timer(model, x, y, workload)


def stock_keras(workload):
    """Workload B as people write it by hand: a Dense for each expert, and a default `compile`."""
    x, labels = workload.data()
    inputs = keras.Input((499,))
    experts = [
        keras.Sequential([layers.Dense(n, "relu") for n in EXPERT_UNITS])
        for _ in range(NUM_EXPERTS)
    ]
    stacked = keras.ops.stack([expert(inputs) for expert in experts], axis=1)
    outputs = []
    for _ in labels:
        gate = layers.Dense(NUM_EXPERTS, "softmax", use_bias=False)(inputs)
        mixed = keras.ops.sum(gate[..., None] * stacked, axis=1)
        outputs.append(layers.Dense(1, "sigmoid")(layers.Dense(TOWER_UNITS, "relu")(mixed)))
    model = keras.Model(inputs, outputs)
    model.compile("adam", loss=["binary_crossentropy"] * len(outputs))
    return epoch_timer(model, x, list(labels), workload)


def epoch_timer(model, x, y, workload):
    def epoch():
        marks = []

        def finish(*_):
            marks.append(time.perf_counter())
            model.stop_training = True

        clock = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda *_: marks.append(time.perf_counter()),
            on_epoch_end=finish,
            on_train_batch_end=(lambda batch, logs: None) if workload.watched else None,
        )
        # One epoch of a long run, since only a long run is worth compiling for.
        model.fit(x if len(x) > 1 else x[0], y, workload.batch_size, 1000, 0, [clock])
        return marks[1] - marks[0]

    return epoch


def mlp(workload, tasks):
    width, first, second = workload.widths
    dropout = [layers.Dropout(workload.dropout)] if workload.dropout else []
    return mtl.models.shared_bottom(
        keras.Input((width,)),
        tasks,
        bottom_units=(first, *dropout, second),
        tower_units=TOWER_UNITS,
    )


def mmoe(workload, tasks):
    return mtl.models.mmoe(
        keras.Input((499,)),
        tasks,
        num_experts=NUM_EXPERTS,
        expert_units=EXPERT_UNITS,
        tower_units=TOWER_UNITS,
    )


def ids(workload, tasks):
    def normalised(*widths):
        parts = (
            lambda n: layers.Dense(n),
            lambda _: layers.BatchNormalization(),
            lambda _: layers.ReLU(),
        )
        return lambda: keras.Sequential([part(n) for n in widths for part in parts])

    numbers, columns = keras.Input((NUMBER_COLUMNS,)), keras.Input((ID_COLUMNS,), dtype="int32")
    # One table, in which each column has its own range of rows.
    offsets = (np.arange(ID_COLUMNS) * (workload.table_rows // ID_COLUMNS)).tolist()
    vectors = layers.Embedding(workload.table_rows, EMBEDDING_WIDTH)(
        keras.ops.add(columns, np.int32(offsets))
    )
    x = layers.Concatenate()([numbers, layers.Flatten()(vectors)])
    return mtl.models.mmoe(
        x,
        tasks,
        num_experts=NUM_EXPERTS,
        expert_units=normalised(*EXPERT_UNITS),
        tower_units=normalised(TOWER_UNITS),
    )


def lenet(workload, tasks):
    x = keras.Input((28, 28, 1))
    for filters in (10, 20):
        x = layers.ReLU()(layers.MaxPooling2D()(layers.Conv2D(filters, 5)(x)))
    return mtl.models.shared_bottom(layers.Flatten()(x), tasks, bottom_units=50, tower_units=50)


def features(workload):
    if workload.network == "routed_alone":
        return keras.Input((128,))
    x = keras.Input((28, 28, 1))
    for _ in range(4):
        x = layers.MaxPooling2D(padding="same")(
            layers.Conv2D(32, 3, padding="same", activation="relu")(x)
        )
    return layers.Flatten()(x)


def routed(workload, tasks):
    task_ids = keras.Input((), dtype="int32")
    return mtl.models.routing(features(workload), tasks, task_ids, block_units=(128,) * 3)


BUILDERS = {builder.__name__: builder for builder in (mlp, mmoe, ids, lenet, routed)}
BUILDERS["routed_alone"] = routed

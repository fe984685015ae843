"""Times every builder through every interface, beside a plain `keras.Model` on the same graph.

python benchmarks/wide.py [builders] [tasks] [memory]
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import keras
import numpy as np

import mtl_keras as mtl

ROWS, BATCH = 8192, 128


def seconds(function, repeats=1):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def problem(count, rows=ROWS):
    rng = np.random.default_rng(0)
    tasks = [mtl.Task.binary(f"task_{t}") for t in range(count)]
    x = rng.standard_normal((rows, 77), "float32")
    labels = (rng.random((count, rows, 1)) < 0.9).cumprod(axis=0).astype("float32")
    return tasks, x, {task.name: y for task, y in zip(tasks, labels, strict=True)}


def as_plain(model):
    """The same layers under Keras's own training step, with its AUC."""
    plain = keras.Model(model.input, {task.name: model.output[task.name] for task in model.tasks})
    names = [task.name for task in model.tasks]
    plain.compile("adam", dict.fromkeys(names, "bce"), metrics={name: ["auc"] for name in names})
    return plain


def interfaces(model, x, y):
    row = keras.tree.map_structure(lambda a: a[:1], x)
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/model.keras"
        return {
            "first epoch": seconds(lambda: model.fit(x, y, BATCH, verbose=0)),
            "fit": seconds(lambda: model.fit(x, y, BATCH, verbose=0), 2),
            "evaluate": seconds(lambda: model.evaluate(x, y, BATCH, verbose=0), 3),
            "predict": seconds(lambda: model.predict(x, BATCH, verbose=0), 3),
            "one row": seconds(lambda: model.predict_on_batch(row), 20),
            "save": seconds(lambda: model.save(path), 2),
            "load": seconds(lambda: keras.saving.load_model(path)),
        }


def race(name, count):
    tasks, x, y = problem(count)
    times = []
    for is_plain in (False, True):
        inputs = (
            [keras.Input((77,)), keras.Input((77,))] if name == "siamese" else keras.Input((77,))
        )
        model = getattr(mtl.models, name)(inputs, tasks)
        model.compile("adam")
        times.append(
            interfaces(
                as_plain(model) if is_plain else model, [x, x] if name == "siamese" else x, y
            )
        )
    ours, plain = times
    print(
        f"|{name}, {count} tasks|{'|'.join(f'{plain[key] / ours[key]:.1f}' for key in ours)}|",
        flush=True,
    )


def builders():
    print("|Plain time over ours|first epoch|fit|evaluate|predict|one row|save|load|")
    for name in mtl.models.__all__:
        race(name, 2)
    for count in (10, 40):
        race("shared_bottom", count)


def isolated(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def many_tasks(count):
    (tasks, x, y), before, start = problem(count, 2048), peak(), time.perf_counter()
    model = mtl.models.shared_bottom(keras.Input((77,)), tasks)
    model.compile("adam")
    build = time.perf_counter() - start
    first, later = (seconds(lambda: model.fit(x, y, BATCH, verbose=0)) for _ in range(2))
    with tempfile.TemporaryDirectory() as folder:
        save = seconds(lambda: model.save(f"{folder}/model.keras"))
    return (
        f"|{count}|{build:.1f} s|{first:.1f} s|{later:.2f} s|{save:.1f} s|{peak() - before:.0f} MB|"
    )


def tasks():
    print("|Tasks|build|first epoch|later epoch|save|added memory|")
    for count in (20, 200):
        print(isolated(many_tasks, count), flush=True)


def large_table(balancer):
    (tasks, _, y), before = problem(10, 1024), peak()
    vectors = keras.layers.Embedding(1_000_000, 16)(keras.Input((8,), dtype="int32"))
    model = mtl.models.shared_bottom(keras.layers.Flatten()(vectors), tasks)
    model.compile("adam", balancer=balancer)
    model.fit(np.random.default_rng(0).integers(1_000_000, size=(1024, 8)), y, 256, verbose=0)
    return peak() - before


def memory():
    print("|A million-row table, 10 tasks|added memory|")
    for balancer in (
        None,
        mtl.balancers.PCGrad(),
        mtl.balancers.PCGrad(gradients="representation"),
    ):
        print(f"|{balancer}|{isolated(large_table, balancer):.0f} MB|", flush=True)


if __name__ == "__main__":
    # The forked runs come first: a process that has used its backend cannot be forked.
    for experiment in (tasks, memory, builders):
        if not sys.argv[1:] or experiment.__name__ in sys.argv[1:]:
            experiment()

"""Times every builder through every interface, beside a plain `keras.Model` on the same graph.

python -m benchmarks.wide [tasks] [memory] [streaming] [builders] [balancers] [tools]
"""

import functools
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import keras
import numpy as np
import pandas as pd

import mtl_keras as mtl
from tests.helpers import BALANCERS

ROWS, BATCH = 8192, 128


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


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


def interfaces(model, x, y, path):
    """For each way to call a model, the call and how often to time it."""
    row = keras.tree.map_structure(lambda a: a[:1], x)
    return {
        "first epoch": (lambda: model.fit(x, y, BATCH, verbose=0), 1),
        "fit": (lambda: model.fit(x, y, BATCH, verbose=0), 2),
        "evaluate": (lambda: model.evaluate(x, y, BATCH, verbose=0), 3),
        "predict": (lambda: model.predict(x, verbose=0), 2),
        "predict, batch given": (lambda: model.predict(x, BATCH, verbose=0), 4),
        "one row": (lambda: model.predict_on_batch(row), 100),
        "save": (lambda: model.save(path), 3),
        "load": (lambda: keras.saving.load_model(path), 1),
    }


def race(name, count, folder):
    tasks, x, y = problem(count)
    sides = []
    for is_plain in (False, True):
        is_pair = name == "siamese"
        inputs = [keras.Input((77,)), keras.Input((77,))] if is_pair else keras.Input((77,))
        model = getattr(mtl.models, name)(inputs, tasks)
        model.compile("adam")
        model = as_plain(model) if is_plain else model
        sides.append(interfaces(model, [x, x] if is_pair else x, y, f"{folder}/{is_plain}.keras"))
    ratios = {}
    for key, (_, repeats) in sides[0].items():
        turns = [[seconds(side[key][0]) for side in sides] for _ in range(repeats)]
        ours, plain = np.min(turns, axis=0)
        ratios[key] = plain / ours
    return ratios


def builders():
    """The plain model's time over ours."""
    cases = [(name, 2) for name in mtl.models.__all__]
    cases += [("shared_bottom", 10), ("shared_bottom", 40)]
    with tempfile.TemporaryDirectory() as folder:
        table = pd.DataFrame({case: race(*case, folder) for case in cases}).T
    print(table.round(1).to_string(), table.agg(["min", "median", "max"]).round(1), sep="\n")


def balancers():
    """Each balancer's first and later epochs, over those of unbalanced training, at 10 tasks."""
    tasks, x, y = problem(10)

    def start(balancer):
        model = mtl.models.shared_bottom(keras.Input((77,)), tasks)
        model.compile("adam", balancer=balancer)
        epoch = functools.partial(model.fit, x, y, BATCH, verbose=0)
        return seconds(epoch), epoch

    first, unbalanced = start(None)
    for cls in BALANCERS:
        own_first, epoch = start(cls())
        own, plain = np.min([(seconds(epoch), seconds(unbalanced)) for _ in range(4)], axis=0)
        print(f"|{cls.__name__}|{own_first / first:.1f}|{own / plain:.1f}|", flush=True)


def frame_of(rows):
    tasks, x, y = problem(2, rows)
    columns = {"city": np.int32(20 * x[:, 8]).astype(str), **{k: v[:, 0] for k, v in y.items()}}
    return tasks, pd.DataFrame(x[:, :8]).add_prefix("number_").assign(**columns)


def tools():
    """Seconds for the functions around a model, on a small and a large table."""
    for rows in (5_000, 500_000):
        tasks, frame = frame_of(rows)
        model = mtl.models.mmoe(mtl.table_input(frame, tasks), tasks)
        model.compile("adam")
        calls = {
            "table_input": functools.partial(mtl.table_input, frame, tasks),
            "report": functools.partial(mtl.report, model, frame),
            "diagnose": functools.partial(mtl.diagnose, model, frame),
            "diagram": lambda model=model: mtl.plot.architecture(model)._repr_svg_(),
        }
        print(f"|{rows:,} rows|", *(f"{k} {seconds(f):.2f}|" for k, f in calls.items()), sep="")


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


def streamed(chunks):
    (tasks, frame), before = frame_of(100_000), peak()
    model = mtl.models.mmoe(mtl.table_input(frame, tasks), tasks)
    model.compile("adam")
    model.fit(lambda: (frame.copy() for _ in range(chunks)), batch_size=4096, verbose=0)
    return peak() - before


def streaming():
    for chunks in (3, 30):
        print(f"|{chunks} chunks of 100,000 rows|{isolated(streamed, chunks):.0f} MB|", flush=True)


if __name__ == "__main__":
    # The forked runs come first: a process that has used its backend cannot be forked.
    for experiment in (tasks, memory, streaming, builders, balancers, tools):
        if not sys.argv[1:] or experiment.__name__ in sys.argv[1:]:
            experiment()

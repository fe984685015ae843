"""Peak memory, each case in a new process. Needs Linux.

python -m benchmarks.memory [copies] [table] [streaming] [tasks]
"""

import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import keras
import numpy as np

import mtl_keras as mtl
from benchmarks.timing import frame_of, problem, run, seconds


def isolated(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


WIDTH = 6144
COPY = WIDTH**2 * 4 / 2**20


def wide_trunk(balancer, jit_compile):
    (tasks, x, y), before = problem(10, 80, WIDTH), peak()
    model = mtl.models.shared_bottom(keras.Input((WIDTH,)), tasks, bottom_units=WIDTH)
    model.compile("adam", balancer=balancer, jit_compile=jit_compile)
    model.fit(x, y, 32, verbose=0)
    return peak() - before


def copies():
    """What balancing 10 tasks adds, in copies of a trunk so large that it dwarfs all else."""
    settings = {
        "MGDA": mtl.balancers.MGDA(),
        "GradDrop": mtl.balancers.GradDrop(),
        "MGDA-UB": mtl.balancers.MGDA(gradients="representation"),
    }
    for jit_compile in ("auto", False):
        unbalanced = isolated(wide_trunk, None, jit_compile)
        for name, balancer in settings.items():
            total = isolated(wide_trunk, balancer, jit_compile)
            print(
                f"|{name}, jit_compile={jit_compile}|{total:.0f} MB|{total / unbalanced:.2f}x|"
                f"{(total - unbalanced) / COPY:.1f} copies|",
                flush=True,
            )


def large_table(balancer):
    (tasks, _, y), before = problem(10, 1024), peak()
    vectors = keras.layers.Embedding(1_000_000, 16)(keras.Input((8,), dtype="int32"))
    model = mtl.models.shared_bottom(keras.layers.Flatten()(vectors), tasks)
    model.compile("adam", balancer=balancer)
    model.fit(np.random.default_rng(0).integers(1_000_000, size=(1024, 8)), y, 256, verbose=0)
    return peak() - before


def table():
    """A million-row embedding table, with 10 tasks."""
    pcgrad = mtl.balancers.PCGrad
    for balancer in (None, pcgrad(), pcgrad(gradients="representation")):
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


def many_tasks(count):
    (tasks, x, y), before, start = problem(count, 2048), peak(), time.perf_counter()
    y = {name: np.float32(x[:, :1] > 0) for name in y}
    model = mtl.models.shared_bottom(keras.Input((77,)), tasks)
    model.compile("adam")
    build = time.perf_counter() - start
    first, later = (seconds(lambda: model.fit(x, y, 128, verbose=0)) for _ in range(2))
    with tempfile.TemporaryDirectory() as folder:
        save = seconds(lambda: model.save(f"{folder}/model.keras"))
    return (
        f"|{count}|{build:.1f} s|{first:.1f} s|{later:.2f} s|{save:.1f} s|{peak() - before:.0f} MB|"
    )


def tasks():
    print("|Tasks|Build|First epoch|Later epoch|Save|Added memory|")
    for count in (20, 200):
        print(isolated(many_tasks, count), flush=True)


if __name__ == "__main__":
    run(copies, table, streaming, tasks)

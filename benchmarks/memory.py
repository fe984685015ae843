"""Peak memory, each case in a new process. Needs Linux.

python -m benchmarks.memory [copies] [balancers] [table] [streaming] [tasks]
"""

import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import keras
import numpy as np
from keras import layers

import mtl_keras as mtl
from benchmarks.timing import frame_of, problem, run, seconds
from tests.helpers import BALANCERS


def isolated(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


COPY = 144  # MB
# Each has that many weights: its input's shape, and its layers.
TRUNKS = {
    "One dense layer": ((6144,), lambda: [layers.Dense(6144, "relu")]),
    "9 dense layers with batch normalisation": (
        (2048,),
        lambda: [
            part for _ in range(9) for part in (layers.Dense(2048), layers.BatchNormalization())
        ],
    ),
    "9 other layers": (
        (2048,),
        lambda: [layers.EinsumDense("ab,bc->ac", 2048, "relu") for _ in range(9)],
    ),
    "16 convolutions": (
        (4, 4, 512),
        lambda: [*(layers.Conv2D(512, 3, padding="same") for _ in range(16)), layers.Flatten()],
    ),
}


def large_trunk(name, balancer, jit_compile):
    (tasks, _, y), (shape, make), before = problem(10, 80), TRUNKS[name], peak()
    x = np.random.default_rng(0).standard_normal((80, *shape), "float32")
    model = mtl.models.shared_bottom(keras.Input(shape), tasks, bottom_units=make())
    model.compile("adam", balancer=balancer, jit_compile=jit_compile)
    # One epoch of a long run, since only a long run is worth compiling for.
    stop = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: setattr(model, "stop_training", True)
    )
    model.fit(x, y, 32, 1000, 0, [stop])
    return peak() - before


def weigh(name, balancers, jit_compile="auto"):
    unbalanced = isolated(large_trunk, name, None, jit_compile)
    for balancer in balancers:
        total = isolated(large_trunk, name, balancer, jit_compile)
        print(
            f"|{name}, jit_compile={jit_compile}|{balancer}|{total:.0f} MB|"
            f"{total / unbalanced:.2f}x|{(total - unbalanced) / COPY:.1f} copies|",
            flush=True,
        )


def copies():
    """What balancing 10 tasks adds, in copies of a trunk so large that it dwarfs all else."""
    for name in TRUNKS:
        for jit_compile in ("auto", False):
            weigh(name, ["MGDA", "GradDrop"], jit_compile)


def balancers():
    """The same for every balancer that reads the Gram matrix."""
    kinds = (cls for cls in BALANCERS if issubclass(cls, mtl.balancers.GramBalancer))
    weigh("One dense layer", [*(cls.__name__ for cls in kinds), "GradNorm"])


def large_table(balancer):
    (tasks, _, y), before = problem(10, 1024), peak()
    vectors = layers.Embedding(1_000_000, 16)(keras.Input((8,), dtype="int32"))
    model = mtl.models.shared_bottom(layers.Flatten()(vectors), tasks)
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
    run(copies, balancers, table, streaming, tasks)

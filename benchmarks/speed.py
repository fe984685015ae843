"""Times training steps beside the peers, in turns, and prints a Markdown table.

    python benchmarks/speed.py [text that a row's name must hold ...]

It times TensorFlow, then JAX, or only the one that KERAS_BACKEND names. Each contender has its own
forked process, so this needs Linux.
"""

import dataclasses
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

if "KERAS_BACKEND" not in os.environ:  # Keras reads it once, when it is imported.
    for backend in ("tensorflow", "jax"):
        print(f"\n### {backend}\n", flush=True)
        subprocess.run(
            [sys.executable, *sys.argv], env={**os.environ, "KERAS_BACKEND": backend}, check=True
        )
    sys.exit()
# The contenders share one GPU, if there is one.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")

from keras_side import cross_stitch, ours, stock_keras
from torch_side import libmtl, torch_rechub, torchjd
from workloads import Workload

ROUNDS = 5
NAMES = {
    "torchjd": "TorchJD",
    "libmtl": "LibMTL",
    "torch_rechub": "torch-rechub",
    "torch_rechub_dense": "torch-rechub, dense",
    "stock_keras": "Plain Keras",
    "unbalanced": "Ours, unbalanced",
    "two_tasks": "Ours, 2 tasks",
    "cross_stitch": "Our `cross_stitch`",
}


def unbalanced(workload):
    return ours(dataclasses.replace(workload, method=None, representation=False))


def two_tasks(workload):
    return ours(dataclasses.replace(workload, tasks=2))


def torch_rechub_dense(workload):
    return torch_rechub(dataclasses.replace(workload, sparse=False))


def rows():
    for tasks in (2, 10, 40):
        for method in ("MGDA", "PCGrad", "CAGrad", "UPGrad"):
            # LibMTL has no UPGrad, and its released CAGrad works for exactly 3 tasks.
            peers = [torchjd, libmtl] if method in ("MGDA", "PCGrad") else [torchjd]
            yield f"A {method}, {tasks} tasks", Workload("mlp", tasks, method), peers
    for tasks in (10, 40):
        yield (
            f"A MGDA-UB, {tasks} tasks",
            Workload("mlp", tasks, "MGDA", True),
            [libmtl, unbalanced],
        )
    yield "A GradNorm, 10 tasks", Workload("mlp", 10, "GradNorm"), [libmtl, unbalanced]
    for method in ("DWA", "DTP", "Uncertainty", "RLW", "GLS", "STCH"):
        yield f"A {method}, 10 tasks", Workload("mlp", 10, method), [unbalanced]
    yield "B MMoE", Workload("mmoe"), [stock_keras, libmtl]
    yield "C 26,000 rows", Workload("ids", table_rows=26_000), [torch_rechub]
    yield "C 1,040,000 rows", Workload("ids", table_rows=1_040_000), [torch_rechub]
    yield (
        "C 1,040,000 rows, sparse",
        Workload("ids", table_rows=1_040_000, sparse=True),
        [torch_rechub, torch_rechub_dense],
    )
    yield "D LeNet", Workload("lenet"), [libmtl]
    yield "D LeNet, MGDA", Workload("lenet", method="MGDA"), [libmtl]
    yield "E routing, 20 tasks", Workload("routed", 20), [two_tasks, cross_stitch]
    yield "E without convolutions", Workload("routed_alone", 20), [two_tasks, cross_stitch]


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def start(contender, workload):
    """In the contender's process: builds it and runs the first epoch."""
    global epoch, baseline
    baseline = peak_megabytes()
    epoch = contender(workload)
    return epoch()


def run_epoch():
    return epoch(), peak_megabytes() - baseline


def race(name, workload, peers):
    contenders = [ours, *peers]
    pools = [ProcessPoolExecutor(1, multiprocessing.get_context("fork")) for _ in contenders]
    firsts = [p.submit(start, c, workload).result() for p, c in zip(pools, contenders, strict=True)]
    rounds = [[pool.submit(run_epoch).result() for pool in pools] for _ in range(ROUNDS)]
    for pool in pools:
        pool.shutdown()
    cells = []
    for index, contender in enumerate(contenders):
        step = 1000 * statistics.median(turn[index][0] for turn in rounds) / workload.steps
        ratios = sorted(turn[index][0] / turn[0][0] for turn in rounds)
        cost = f"{step:.1f} ms ({firsts[index]:.1f} s, {rounds[-1][index][1]:.0f} MB)"
        spread = f"**{statistics.median(ratios):.2f}x** ({ratios[0]:.2f}-{ratios[-1]:.2f})"
        cells.append(f"{NAMES[contender.__name__]}: {cost}: {spread}" if index else cost)
    print(f"|{name}|{cells[0]}|{'<br>'.join(cells[1:])}|", flush=True)


if __name__ == "__main__":
    print("|Workload|Our step (first epoch, added peak memory)|Others, and their time over ours|")
    print("|-|-|-|", flush=True)
    for row in rows():
        if not sys.argv[1:] or any(text in row[0] for text in sys.argv[1:]):
            race(*row)

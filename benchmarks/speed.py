"""Times training steps beside the peers, in turns, and prints a Markdown table.

    python benchmarks/speed.py [text that a row's name must hold ...]

It times TensorFlow, then JAX, or only the one that KERAS_BACKEND names. Each contender has its own
forked process, so this needs Linux.
"""

import dataclasses
import os
import subprocess
import sys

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
from racing import race_all
from torch_side import libmtl, torch_rechub, torchjd_autogram, torchjd_autojac
from workloads import WORKLOADS

NAMES = {
    "torchjd_autojac": "TorchJD `autojac`",
    "torchjd_autogram": "TorchJD `autogram`",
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


def peers_of(workload):
    if workload.network != "mlp":
        return {
            "mmoe": [stock_keras, libmtl],
            "ids": [torch_rechub, torch_rechub_dense] if workload.sparse else [torch_rechub],
            "lenet": [libmtl],
        }.get(workload.network, [two_tasks, cross_stitch])
    if workload.representation or workload.method == "GradNorm":
        return [libmtl, unbalanced]
    torchjd = [torchjd_autojac, torchjd_autogram]
    if workload.widths[0] > 256:  # Here copies of the gradient would show in the memory.
        return [*torchjd, unbalanced]
    if workload.method in ("MGDA", "PCGrad"):
        return [*torchjd, libmtl]
    # LibMTL has no UPGrad, and its released CAGrad works for exactly 3 tasks.
    return torchjd if workload.method in ("CAGrad", "UPGrad") else [unbalanced]


if __name__ == "__main__":
    rows = (
        (name, workload, ours, {NAMES[peer.__name__]: peer for peer in peers_of(workload)})
        for name, workload in WORKLOADS.items()
    )
    race_all(rows, sys.argv[1:])

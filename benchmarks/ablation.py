"""Shows what each speed-up in mtl_keras/training/fast gains, by timing a workload without it.

python benchmarks/ablation.py [text that a row's name must hold ...]
"""

import functools
import sys
from unittest import mock

from keras_side import ours
from racing import race_all
from workloads import WORKLOADS, Workload, with_ids

MANY_TASKS = Workload("mlp", 40)
# For each speed-up: a workload that it is meant for, and what to replace with what.
SPEED_UPS = {
    "Fused layers, towers": (MANY_TASKS, "layers.fusion_key", lambda *_: None),
    "Fused layers, experts": (
        with_ids(26_000),
        "layers.fusion_key",
        lambda *_: None,
    ),
    "One product for all towers": (
        Workload("mlp", 40, "MGDA", representation=True),
        "stacks.Stacks.original",
        lambda _, tensor: tensor,
    ),
    "Fused losses": (MANY_TASKS, "losses.fusion_key", lambda *_: None),
    "Fused metrics": (MANY_TASKS, "metrics.fusion_key", lambda *_: None),
    "Packed labels": (
        Workload("mlp", 40, watched=True),
        "batches._pack",
        lambda by_task: {f'["{name}"]': array[:, None] for name, array in by_task.items()},
    ),
    "Fused Adam": (with_ids(1_040_000), "engine._is_plain_adam", lambda _: False),
    "Sparse lookups": (
        with_ids(1_040_000, method="PCGrad"),
        "staging.large_tables",
        lambda *_: [],
    ),
    "Gram matrix from activations": (
        WORKLOADS["F1 UPGrad, 10 tasks"],
        "dense.is_plain_dense",
        lambda _: False,
    ),
    "Many steps a call": (Workload("mmoe"), "loop._MOST_STEPS_A_CALL", 1),
    "XLA": (Workload("mlp", 10), "settings.suits_xla", lambda *_: False),
    "XLA with dropout": (Workload("mlp", 10, dropout=0.1), "settings.suits_xla", lambda *_: False),
}


def without(name, workload):
    _, target, replacement = SPEED_UPS[name]
    mock.patch(f"mtl_keras.training.fast.{target}", replacement).start()
    return ours(workload)


def rows():
    for name, (workload, *_) in SPEED_UPS.items():
        yield name, workload, ours, {"Without": functools.partial(without, name)}
    yield "All", Workload("mmoe"), ours, {"Without": functools.partial(ours, optimize=False)}


if __name__ == "__main__":
    race_all(rows(), sys.argv[1:])

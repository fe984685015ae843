"""Times workloads A to F in turns with another checkout of this library, such as the last release.

python benchmarks/against.py CHECKOUT [text that a row's name must hold ...]
"""

import functools
import importlib
import sys
from pathlib import Path

import keras  # noqa: F401  Loaded once, before the contenders' processes fork.
from racing import race_all
from workloads import WORKLOADS


def from_checkout(folder, workload):
    sys.path.insert(0, str(folder))
    keras_side = importlib.import_module("keras_side")
    assert Path(keras_side.mtl.__file__).is_relative_to(folder), f"{folder} has no mtl_keras"
    return keras_side.ours(workload)


if __name__ == "__main__":
    ours, other = (
        functools.partial(from_checkout, Path(folder).resolve())
        for folder in (Path(__file__).parent.parent, sys.argv[1])
    )
    rows = ((name, workload, ours, {"The other": other}) for name, workload in WORKLOADS.items())
    race_all(rows, sys.argv[2:])

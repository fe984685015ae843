"""What the scripts that time or weigh the library's features share."""

import sys
import time

import numpy as np
import pandas as pd

import mtl_keras as mtl


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def in_turns(functions, repeats):
    """The least time of each function, when they take turns."""
    return np.min([[seconds(function) for function in functions] for _ in range(repeats)], axis=0)


def problem(count, rows, width=77):
    """Binary tasks, each of which can be 1 only where the one before it is."""
    rng = np.random.default_rng(0)
    tasks = [mtl.Task.binary(f"task_{t}") for t in range(count)]
    x = rng.standard_normal((rows, width), "float32")
    labels = (rng.random((count, rows, 1)) < 0.95).cumprod(axis=0).astype("float32")
    return tasks, x, {task.name: y for task, y in zip(tasks, labels, strict=True)}


def frame_of(rows):
    tasks, x, y = problem(2, rows)
    columns = {
        "city": np.char.add("c", np.int32(20 * x[:, 8]).astype(str)),
        **{k: v[:, 0] for k, v in y.items()},
    }
    return tasks, pd.DataFrame(x[:, :8]).add_prefix("number_").assign(**columns)


def run(*experiments):
    """Runs those that the command line names, or all."""
    by_name = {experiment.__name__: experiment for experiment in experiments}
    if unknown := set(sys.argv[1:]) - set(by_name):
        sys.exit(f"{sorted(unknown)} are not among {list(by_name)}")
    for name in sys.argv[1:] or by_name:
        print(f"\n### {name}\n", flush=True)
        by_name[name]()

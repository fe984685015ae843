"""Time and memory to learn a table's encoding, build a model on it, and encode it."""

import tracemalloc

import pandas as pd
from common import run
from timing import in_turns

import mtl_keras as mtl


def measure(name, frame, tasks):
    def build():
        return mtl.models.mmoe(mtl.table_input(frame, tasks), tasks)

    model = build()
    building, encoding = in_turns([build, lambda: model.encode(frame)], 2)
    tracemalloc.start()
    mtl.table_input(frame, tasks)
    model.encode(frame)
    peak = tracemalloc.get_traced_memory()[1] / 2**20
    tracemalloc.stop()
    times = f"{building:.2f} s|{encoding:.2f} s"
    print(f"|{name}|{len(frame):,}|{frame.shape[1]:,}|{times}|{peak:,.0f} MB|", flush=True)


def wide(folder):
    """QM8's fingerprints, then with ten times the rows, and with ten times the columns."""
    frame = pd.read_parquet(folder / "tables/qm8.parquet")
    tasks = [mtl.Task.regression(name) for name in frame.select_dtypes("float")]
    frame = frame.select_dtypes("integer")
    measure("QM8", frame, tasks)
    measure("QM8", pd.concat([frame] * 10, ignore_index=True), tasks)
    measure("QM8", pd.concat([frame.add_suffix(f"_{i}") for i in range(10)], axis=1), tasks)


def long(folder):
    """Census-Income, most of whose columns are text, then with ten times the rows."""
    data = mtl.datasets.census_income(path=folder / "census_income", as_frame=True)
    for copies in (1, 10):
        measure("Census-Income", pd.concat([data.train.x] * copies, ignore_index=True), data.tasks)


if __name__ == "__main__":
    run(__doc__, wide, long)

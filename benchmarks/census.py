"""Test AUC on Census-Income: MMoE under five balancers, and from the raw table."""

import time

import keras
import pandas as pd
from common import fit, over_seeds, run

import mtl_keras as mtl


def balancers(folder):
    data = mtl.datasets.census_income(path=folder / "census_income")

    def experiment(balancer):
        start = time.perf_counter()
        model = mtl.models.mmoe(keras.Input(data.train.x.shape[1:]), data.tasks)
        model.compile("adam", balancer=balancer)
        fit(model, data.train, data.validation, epochs=8)
        return {**mtl.report(model, *data.test)["auc"], "seconds": time.perf_counter() - start}

    for name in ("grad_norm", "dwa", "dtp", "uncertainty", "mgda"):
        over_seeds(name, lambda _, name=name: experiment(name), seeds=[0])


def table(folder, epochs=5, rate=None, batch_size=256, **options):
    """`table_input` and `mmoe` as they come."""
    for group in (1, 2):
        data = mtl.datasets.census_income(group, path=folder / "census_income", as_frame=True)

        def experiment(_, data=data):
            model = mtl.models.mmoe(
                mtl.table_input(data.train.x, data.tasks), data.tasks, **options
            )
            model.compile(keras.optimizers.Adam(rate or 1e-3))
            fit(model, data.train, data.validation, epochs, batch_size)
            return mtl.report(model, *data.test)["auc"]

        over_seeds(f"group {group}", experiment)


def encoding(folder):
    """Rows a second, and the peak memory that encoding adds, at 1 and 10 times the rows."""
    import tracemalloc

    data = mtl.datasets.census_income(path=folder / "census_income", as_frame=True)
    model = mtl.models.mmoe(mtl.table_input(data.train.x, data.tasks), data.tasks)
    for copies in (1, 10):
        frame = pd.concat([data.train.x] * copies, ignore_index=True)
        start = time.perf_counter()
        model.encode(frame)
        seconds = time.perf_counter() - start
        tracemalloc.start()
        model.encode(frame)
        peak = tracemalloc.get_traced_memory()[1] / 2**20
        tracemalloc.stop()
        print(f"|{len(frame):,} rows|{len(frame) / seconds:,.0f} rows/s|{peak:.0f} MB|")


if __name__ == "__main__":
    run(__doc__, balancers, table, encoding)

"""ToxCast: 617 binary tasks, most of whose labels are missing, stopped on their mean AUC."""

import time

from common import fit, over_seeds, parts, run, split_table

import mtl_keras as mtl


def measure(folder, builder):
    frame, index = split_table(folder, "toxcast")
    train, validation, test = parts(frame)
    tasks = list(map(mtl.Task.binary, index["tasks"]))

    def experiment(seed):
        start = time.perf_counter()
        model = builder(mtl.table_input(train, tasks), tasks)
        model.compile("adam")
        logs = fit(model, (train, None), (validation, None), 100, 256, 3, "val_mean_auc").history
        return {
            "seconds": time.perf_counter() - start,
            "epochs": len(logs["loss"]),
            "validation AUC": max(logs["val_mean_auc"]),
            "test AUC": mtl.report(model, test)["auc"].mean(),
        }

    print(over_seeds(builder.__name__, experiment, 3))


def shared_bottom(folder):
    measure(folder, mtl.models.shared_bottom)


def mmoe(folder):
    measure(folder, mtl.models.mmoe)


if __name__ == "__main__":
    run(__doc__, shared_bottom, mmoe)

"""ToxCast: 617 binary tasks, most of whose labels are missing, stopped on their mean AUC."""

import time

import keras
from common import fit, over_seeds, parts, run, split_table

import mtl_keras as mtl


def measure(folder, rate=0.001, **options):
    frame, index = split_table(folder, "toxcast")
    train, validation, test = parts(frame)
    tasks = list(map(mtl.Task.binary, index["tasks"]))

    def experiment(seed):
        start = time.perf_counter()
        model = mtl.models.shared_bottom(mtl.table_input(train, tasks), tasks, **options)
        model.compile(keras.optimizers.Adam(rate))
        logs = fit(model, (train, None), (validation, None), 100, 256, 3, "val_mean_auc").history
        return {
            "seconds": time.perf_counter() - start,
            "epochs": len(logs["loss"]),
            "validation AUC": max(logs["val_mean_auc"]),
            "test AUC": mtl.report(model, test)["auc"].mean(),
        }

    over_seeds("shared_bottom", experiment, 3)


def without_towers(folder):
    measure(folder, tower_units=())


def default_towers(folder):
    measure(folder)


def higher_rate(folder):
    measure(folder, 0.003)


if __name__ == "__main__":
    run(__doc__, without_towers, default_towers, higher_rate)

"""KuaiRand (Gao et al. 2022): a `compare` report on rare labels, and watch time in seconds."""

import math
from functools import partial

import keras
import numpy as np
import pandas as pd
from common import over_seeds, parts, run, split_table

import mtl_keras as mtl


def make(builder, balancer, x, tasks):
    model = builder(x, tasks)
    model.compile("adam", balancer=balancer)
    return model


def report(folder):
    frame = pd.read_csv(folder / "kuairand_extract/processed_standard_kcore_15.csv.gz", sep="\t")
    frame["log_watch_time"] = np.log1p(frame["play_time_ms"] / 1000)
    tasks = [
        *map(mtl.Task.binary, ["is_click", "is_comment", "is_follow"]),
        mtl.Task.regression("log_watch_time"),
    ]
    # The other columns are outcomes, which are unknown when predicting, or repeat the time.
    features = ["user_id", "video_id", "hourmin", "duration_ms"]
    candidates = {
        "shared_bottom": partial(make, mtl.models.shared_bottom, None),
        "mmoe": partial(make, mtl.models.mmoe, None),
        "mmoe + uncertainty": partial(make, mtl.models.mmoe, "uncertainty"),
    }
    comparison = mtl.compare(
        candidates, tasks, frame[features + [task.name for task in tasks]], patience=2
    )
    comparison.save("kuairand_report.html")
    print(comparison)


def watch_time(folder):
    frame, index = split_table(folder, "kuairand")
    seconds = pd.read_parquet(folder / "kuairand_pure/log.parquet")["play_time_ms"] / 1000
    frame = frame.drop(columns=list(index["tasks"])).assign(watched=seconds, interval=seconds)
    train, validation, test = parts(frame)
    tasks = [mtl.Task.zero_inflated("watched"), mtl.Task.quantile("interval", [0.1, 0.5, 0.9])]

    def figures(model, rows):
        scores = mtl.report(model, rows)
        return {
            "predicted over observed": scores.at["watched", "calibration"],
            "least prediction": model.predict(rows, verbose=0)["watched"].min(),
            **scores.loc["interval"].filter(like="coverage"),
        }

    def experiment(seed):
        x = mtl.table_input(train, tasks, categorical=index["categorical"])
        model = mtl.models.shared_bottom(x, tasks)
        # At a constant rate, the median's coverage can end 4 points off.
        rate = keras.optimizers.schedules.CosineDecay(0.003, math.ceil(len(train) / 256))
        model.compile(keras.optimizers.Adam(rate))
        model.fit(train, batch_size=256, verbose=0)
        held_out = {"validation": validation, "test": test}
        return {
            f"{part} {key}": value
            for part, rows in held_out.items()
            for key, value in figures(model, rows).items()
        }

    over_seeds("shared_bottom", experiment, 3)


if __name__ == "__main__":
    run(__doc__, report, watch_time)

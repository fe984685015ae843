"""A `compare` report on a KuaiRand extract (Gao et al. 2022): rare labels and watch time."""

from functools import partial

import numpy as np
import pandas as pd
from common import run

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


if __name__ == "__main__":
    run(__doc__, report)

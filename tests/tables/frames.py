"""A table with every kind of column."""

import numpy as np
import pandas as pd

import mtl_keras as mtl

TASKS = [mtl.Task.binary("clicked", positive="yes"), mtl.Task.regression("watch time")]


def make_frame(rows=1000, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "城市": rng.choice(["a", "Zürich", None], rows),
            "age": np.where(rng.random(rows) < 0.1, np.nan, rng.integers(18, 80, rows)),
            "user_id": rng.integers(1000, 1010, rows),
            "code": rng.choice([0, 1, 2, 30, np.nan], rows),
            "member": rng.random(rows) < 0.5,
            "seen": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(1, 10**7, rows), "s"),
            "history": [rng.integers(5, size=n).tolist() for n in rng.integers(4, size=rows)],
        }
    )
    clicked = (frame["城市"] == "a") ^ frame["history"].map(lambda items: 3 in items)
    parts = [
        frame["age"].fillna(100) / 40,
        frame["user_id"] % 2,
        frame["code"] == 1,
        frame["member"],
        frame["seen"].dt.hour / 12,
    ]
    return frame.assign(clicked=np.where(clicked, "yes", "no"), **{"watch time": 100 * sum(parts)})


def table_model(frame):
    return mtl.models.shared_bottom(mtl.table_input(frame, TASKS), TASKS, bottom_units=32)


def bare_model(frame, **options):
    """The table's features, straight into the heads."""
    features = mtl.table_input(frame, TASKS, **options)
    return mtl.models.shared_bottom(features, TASKS, bottom_units=(), tower_units=())


def same_arrays(found, expected):
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(found[name], values, err_msg=str(name))


def with_text_and_vectors(frame):
    """A title and a vector, each of which tells one label."""
    rng, rows = np.random.default_rng(len(frame)), len(frame)
    filler = rng.choice([f"word{i}" for i in range(60)], (rows, 3))
    hints = np.where(frame["clicked"] == "yes", "Superb", "很差")
    vectors = rng.normal(5, 100, (rows, 12))
    vectors[:, 3] = frame["watch time"] / 1e4
    titles = [f"{a} {b}, {hint}! {c}" for (a, b, c), hint in zip(filler, hints, strict=True)]
    return frame.assign(title=titles, vector=list(vectors))

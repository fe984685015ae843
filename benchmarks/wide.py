"""Times every builder and balancer through every interface, beside stock Keras on the same layers.

python -m benchmarks.wide [builders] [sizes] [balancers]

Figures are stock Keras's time over ours: above 1, we are faster.
"""

import tempfile

import keras
import numpy as np
import pandas as pd

import mtl_keras as mtl
from benchmarks import by_hand
from benchmarks.timing import in_turns, problem, run, seconds
from tests.helpers import BALANCERS

ROWS, BATCH = 5000, 96  # The last batch is short, as it usually is.
REPEATS = {"first epoch": 1, "one row": 100, "load": 3}


def interfaces(model, x, y, batch, path):
    row = keras.tree.map_structure(lambda a: a[:1], x)
    watcher = keras.callbacks.TerminateOnNaN()
    return {
        "first epoch": lambda: model.fit(x, y, batch, verbose=0),
        "fit": lambda: model.fit(x, y, batch, verbose=0),
        "fit, watched": lambda: model.fit(x, y, batch, verbose=0, callbacks=[watcher]),
        "evaluate": lambda: model.evaluate(x, y, batch, verbose=0),
        "predict": lambda: model.predict(x, batch, verbose=0),
        "predict, no batch": lambda: model.predict(x, verbose=0),
        "one row": lambda: model.predict_on_batch(row),
        "save": lambda: model.save(path),
        "load": lambda: keras.saving.load_model(path),
    }


def race(make, x, y, batch=BATCH):
    ours = make()
    ours.compile("adam")
    with tempfile.TemporaryDirectory() as folder:
        sides = [
            interfaces(model, x, y, batch, f"{folder}/{name}.keras")
            for name, model in (("plain", by_hand.plain(make())), ("ours", ours))
        ]
        times = {key: in_turns([s[key] for s in sides], REPEATS.get(key, 2)) for key in sides[0]}
    return {key: plain / own for key, (plain, own) in times.items()}


def show(ratios):
    table = pd.DataFrame(ratios).T
    print(pd.concat([table, table.agg(["min", "median", "max"])]).round(1).to_string(), flush=True)


def builders():
    tasks, x, y = problem(2, ROWS)

    def of(name):
        build, count = getattr(mtl.models, name), 2 if name == "siamese" else 1

        def make():
            inputs = [keras.Input((77,)) for _ in range(count)]
            return build(inputs if count > 1 else inputs[0], tasks)

        return race(make, [x] * count if count > 1 else x, y)

    show({name: of(name) for name in mtl.models.__all__})


def sizes():
    """More tasks, and inputs from small to large."""

    def of(name, count, rows, width, batch, **options):
        tasks, x, y = problem(count, rows, width)
        build = getattr(mtl.models, name)
        return race(lambda: build(keras.Input((width,)), tasks, **options), x, y, batch)

    wide = {"bottom_units": (1024, 512), "tower_units": 200}
    show(
        {
            "shared_bottom, 10 tasks": of("shared_bottom", 10, ROWS, 77, BATCH),
            "shared_bottom, 40 tasks": of("shared_bottom", 40, ROWS, 77, BATCH),
            "mmoe, 10 tasks": of("mmoe", 10, ROWS, 77, BATCH),
            "ple, 10 tasks": of("ple", 10, ROWS, 77, BATCH),
            "mmoe, 150 rows": of("mmoe", 3, 150, 4, 32),
            "mmoe, 200,000 rows": of("mmoe", 3, 200_000, 130, 2048),
            "shared_bottom, wide": of("shared_bottom", 3, ROWS, 700, 200, **wide),
        }
    )


def balancers():
    """At 10 tasks. One that reads gradients races a step that only takes and adds them.

    `evaluate` and `predict` never run a balancer.
    """
    tasks, x, y = problem(10, ROWS)

    def make():
        return mtl.models.shared_bottom(keras.Input((77,)), tasks)

    with tempfile.TemporaryDirectory() as folder:
        plain = interfaces(by_hand.plain(make()), x, y, BATCH, f"{folder}/plain.keras")
        task_by_task = interfaces(by_hand.plain(make(), by_hand.TaskByTask), x, y, BATCH, None)
        first, _ = in_turns([plain["first epoch"], task_by_task["first epoch"]], 1)
        ratios = {}
        for cls in BALANCERS:
            model = make()
            model.compile("adam", balancer=cls())
            ours = interfaces(model, x, y, BATCH, f"{folder}/ours.keras")
            own = ratios[cls.__name__] = {"first epoch": first / seconds(ours["first epoch"])}
            reads_gradients = getattr(cls(), "needs_gradient_norms", True)
            for key, repeats in (("fit", 3), ("save", 1), ("load", 2)):
                other = task_by_task if reads_gradients and key == "fit" else plain
                own[key] = np.divide(*in_turns([other[key], ours[key]], repeats))
    show(ratios)


if __name__ == "__main__":
    run(builders, sizes, balancers)

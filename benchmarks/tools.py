"""Times the functions around a model beside the same work written in stock Keras.

python -m benchmarks.tools [tables] [comparing] [looking]
"""

import functools

import keras
import numpy as np
from sklearn import metrics

import mtl_keras as mtl
from benchmarks import by_hand
from benchmarks.timing import frame_of, in_turns, problem, run


def show(name, ours, stock, repeats=1):
    own, other = in_turns([ours, stock], repeats)
    print(f"|{name}|{own:.2f} s|{other:.2f} s|**{other / own:.1f}x**|", flush=True)


def tables():
    for rows in (5_000, 500_000):
        time_table(rows)


def time_table(rows):
    tasks, frame = frame_of(rows)
    numbers = [name for name in frame if name.startswith("number")]
    ours = functools.partial(mtl.table_input, frame, tasks)
    stock = functools.partial(by_hand.table_features, frame, numbers, ["city"])
    show(f"`table_input`, {rows:,} rows", ours, stock, 2)

    model, plain = mtl.models.mmoe(ours(), tasks), by_hand.plain(mtl.models.mmoe(stock()[1], tasks))
    model.compile("adam")

    def arrays():
        return {"numbers": frame[numbers].to_numpy(), "city": frame["city"].to_numpy(object)}

    def fit_by_hand():
        plain.fit(arrays(), {t.name: frame[t.name].to_numpy() for t in tasks}, 256, verbose=0)

    def report_by_hand():
        for name, p in plain.predict(arrays(), 1024, verbose=0).items():
            for score in (metrics.roc_auc_score, metrics.average_precision_score, metrics.log_loss):
                score(frame[name], p)
            for score in (
                metrics.accuracy_score,
                metrics.balanced_accuracy_score,
                metrics.f1_score,
            ):
                score(frame[name], p > 0.5)

    fit = functools.partial(model.fit, frame, batch_size=256, verbose=0)
    show(f"A later epoch on the table, {rows:,} rows", fit, fit_by_hand, 2)
    show(f"`report`, {rows:,} rows", lambda: mtl.report(model, frame), report_by_hand, 2)


def comparing():
    for rows, seeds in ((2_000, 1), (2_000, 3), (60_000, 1)):
        time_comparison(rows, seeds)


def time_comparison(rows, seeds, epochs=8):
    """Two candidates and three baselines. Neither side stops early."""
    tasks, x, y = problem(3, rows)
    builders = {"bottom": mtl.models.shared_bottom, "mmoe": mtl.models.mmoe}

    def make(build, x, tasks):
        model = build(x, tasks)
        model.compile("adam")
        return model

    def ours():
        candidates = {name: functools.partial(make, build) for name, build in builders.items()}
        mtl.compare(candidates, tasks, x, y, seeds, epochs, patience=epochs, verbose=False)

    def stock():
        parts = np.split(np.arange(rows), [int(0.7 * rows), int(0.85 * rows)])
        runs = [(build, tasks) for build in builders.values()]
        for build, some in seeds * (runs + [(builders["bottom"], [task]) for task in tasks]):
            model = by_hand.plain(build(keras.Input(x.shape[1:]), some))
            train, *held_out = [(x[p], {t.name: y[t.name][p] for t in some}) for p in parts]
            stop = keras.callbacks.EarlyStopping(patience=epochs, restore_best_weights=True)
            model.fit(*train, 256, epochs, 0, [stop], validation_data=held_out[0])
            for inputs, labels in held_out:
                for name, p in model.predict(inputs, 256, verbose=0).items():
                    metrics.roc_auc_score(labels[name], p)

    show(f"`compare`, {rows:,} rows, seeds={seeds}", ours, stock)


def looking():
    for count in (2, 10, 40):
        time_looking(count)


def time_looking(count):
    tasks, x, y = problem(count, 20_000)
    model = mtl.models.mmoe(keras.Input(x.shape[1:]), tasks)
    model.compile("adam")
    stock = functools.partial(by_hand.cosines, model, model.shared_weights, x, y)
    show(f"`diagnose`, {count} tasks", lambda: mtl.diagnose(model, x, y), stock, 2)
    show(
        f"A diagram, {count} tasks",
        lambda: mtl.plot.architecture(model).render("svg"),
        lambda: keras.utils.model_to_dot(model, splines="spline").create_svg(),
        2,
    )


if __name__ == "__main__":
    run(tables, comparing, looking)

"""Test AUC on Census-Income: MMoE under five balancers, and from the raw table."""

import time

import keras
from common import fit, over_seeds, run
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score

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


def from_table(folder, train):
    for group in (1, 2):
        data = mtl.datasets.census_income(group, path=folder / "census_income", as_frame=True)

        def experiment(_, data=data):
            model = mtl.models.mmoe(mtl.table_input(data.train.x, data.tasks), data.tasks)
            train(model, data)
            return mtl.report(model, *data.test)["auc"]

        over_seeds(f"group {group}", experiment)


def table(folder):
    """`table_input`, `mmoe` and Adam as they come."""

    def train(model, data):
        model.compile("adam")
        fit(model, data.train, data.validation, epochs=5)

    from_table(folder, train)


def tuned(folder):
    """The same model, with the optimizer that did best on validation."""

    def train(model, data):
        rate = keras.optimizers.schedules.CosineDecay(3e-3, 6 * 780)
        model.compile(keras.optimizers.AdamW(rate, weight_decay=0.05))
        model.fit(*data.train, 256, epochs=6, verbose=0)

    from_table(folder, train)


def boosting(folder):
    """scikit-learn's gradient boosting on the same columns and splits."""
    for group in (1, 2):
        data = mtl.datasets.census_income(group, path=folder / "census_income", as_frame=True)
        kinds = dict.fromkeys(data.train.x.select_dtypes(exclude="number"), "category")

        def experiment(seed, data=data, kinds=kinds):
            trees = HistGradientBoostingClassifier(max_iter=500, random_state=seed)
            return {
                name: roc_auc_score(
                    data.test.y[name],
                    trees.fit(data.train.x.astype(kinds), y).predict_proba(
                        data.test.x.astype(kinds)
                    )[:, 1],
                )
                for name, y in data.train.y.items()
            }

        over_seeds(f"group {group}", experiment, seeds=[0])


if __name__ == "__main__":
    run(__doc__, balancers, table, tuned, boosting)

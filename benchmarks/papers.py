"""The papers' experiments, scaled to two cores. docs/papers.md lists the departures."""

from functools import partial

import common
import keras
from common import fit, over_seeds
from keras import layers

import mtl_keras as mtl

M = mtl.models


def census(folder):
    """The MMoE paper's table, with SNR and PLE added. Every builder has its default sizes."""
    builders = [
        M.single_task,
        M.shared_bottom,
        M.soft_sharing,
        M.cross_stitch,
        M.moe,
        M.mmoe,
        M.snr,
        M.ple,
    ]
    for group in (1, 2):
        data = mtl.datasets.census_income(group, path=folder / "census_income")

        def experiment(_, builder, data=data):
            model = builder(keras.Input(data.train.x.shape[1:]), data.tasks)
            model.compile(
                keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(5e-3, 4 * 195))
            )
            model.fit(*data.train, 1024, epochs=4, verbose=0)
            return mtl.report(model, *data.test, batch_size=8192)["auc"]

        for builder in builders:
            over_seeds(builder.__name__, partial(experiment, builder=builder))


def correlation(_):
    """The MMoE paper's synthetic tasks: test RMSE in standard deviations, averaged over both."""
    experts = {"num_experts": 8, "expert_units": 16}
    builders = [
        partial(M.shared_bottom, bottom_units=113),
        partial(M.moe, **experts),
        partial(M.mmoe, **experts),
    ]

    def experiment(seed, builder):
        found = {}
        model = builder(
            keras.Input((100,)),
            [mtl.Task.regression(n, standardize=False) for n in ("first", "second")],
            tower_units=8,
        )
        model.compile(keras.optimizers.Adam(0.01))
        model.optimizer.build(model.trainable_weights)
        state = [*model.weights, *model.optimizer.variables]
        start = [variable.numpy().copy() for variable in state]
        for cosine in (1.0, 0.9, 0.5):
            data = mtl.datasets.correlated_tasks(cosine, rows=50_000, seed=seed)
            for variable, value in zip(state, start, strict=True):
                variable.assign(value)
            fit(model, data.train, data.validation, epochs=15, patience=15)
            found[f"p={cosine}"] = (
                mtl.report(model, *data.test)["rmse"].mean() / data.test.y["first"].std()
            )
        return found

    for builder in builders:
        over_seeds(builder.func.__name__, partial(experiment, builder=builder))


def lenet():
    return keras.Sequential(
        [
            *(layers.Conv2D(10, 5), layers.MaxPooling2D(), layers.ReLU()),
            *(layers.Conv2D(20, 5), layers.MaxPooling2D(), layers.ReLU()),
            *(layers.Flatten(), layers.Dense(50, "relu")),
        ]
    )


def multi_mnist(images, epochs):
    data = mtl.datasets.multi_mnist(data=images)
    methods = {
        "single task": (M.single_task, lambda: None),
        "uniform": (M.shared_bottom, lambda: None),
        "uncertainty": (M.shared_bottom, mtl.balancers.Uncertainty),
        "GradNorm": (M.shared_bottom, mtl.balancers.GradNorm),
        "MGDA-UB": (
            M.shared_bottom,
            lambda: mtl.balancers.MGDA(gradients="representation", normalization="loss+"),
        ),
    }

    def experiment(_, builder, balancer):
        model = builder(keras.Input((28, 28, 1)), data.tasks, bottom_units=lenet, tower_units=50)
        rate = keras.optimizers.schedules.CosineDecay(5e-3, epochs * len(data.train.x) // 128)
        model.compile(keras.optimizers.Adam(rate), balancer=balancer())
        model.fit(*data.train, 128, epochs=epochs, verbose=0)
        return 100 * mtl.report(model, *data.test)["accuracy"]

    for name, (builder, balancer) in methods.items():
        over_seeds(name, partial(experiment, builder=builder, balancer=balancer), digits=1)


def multi_digits(folder):
    multi_mnist(common.digits(folder), epochs=12)


def multi_fashion(folder):
    multi_mnist(common.fashion(folder), epochs=2)


if __name__ == "__main__":
    common.run(__doc__, census, correlation, multi_digits, multi_fashion)

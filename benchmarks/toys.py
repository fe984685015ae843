"""The two-task toy of CAGrad and Nash-MTL, and GradNorm's toy regression, with their pictures.

python benchmarks/toys.py
"""

from pathlib import Path

import keras
import numpy as np
from common import over_seeds
from keras import ops

import mtl_keras as mtl
from mtl_keras.plot.style import finish, panels

PICTURES = Path(__file__).parent.parent / "docs/images"
STARTS = [(-8.5, 7.5), (-8.5, -5.0), (9.0, 9.0)]


def toy_losses(point, scale):
    x, y = point[..., :1], point[..., 1:]
    above, below = ops.relu(ops.tanh(y / 2)), ops.relu(ops.tanh(-y / 2))

    def loss(valley, centre):
        bowl = ((x - centre) ** 2 + 0.1 * (y + 8) ** 2) / 10 - 20
        return above * (ops.log(ops.maximum(ops.abs(valley), 5e-6)) + 6) + below * bowl

    return scale * loss(ops.tanh(y) - (x + 7) / 2, 7), loss((3 - x) / 2 - ops.tanh(y) + 2, -7)


def descend(balancer, scale, steps):
    """Yields the path from each start. The model's one kernel is the point."""
    one = keras.Input((1,))
    point = keras.layers.Dense(2, use_bias=False)
    model = mtl.MultiTaskModel(
        one, dict(zip(("first", "second"), toy_losses(point(one), scale), strict=True))
    )
    model.compile(
        keras.optimizers.Adam(1e-3, epsilon=1e-8),
        lambda _, value: value[:, 0],
        balancer=balancer,
        steps_per_execution=500,
        jit_compile=True,
    )
    model.optimizer.build(model.trainable_weights)
    fresh = [variable.numpy().copy() for variable in model.optimizer.variables]
    for start in STARTS:
        model.optimizer.set_weights(fresh)
        point.kernel.assign([start])
        path = [start]
        record = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_, path=path: path.append(point.kernel.numpy()[0].copy())
        )
        ones = np.ones((1000, 1), "float32")
        model.fit(ones, [ones, ones], 1, epochs=steps // 1000, callbacks=[record], verbose=0)
        yield np.array(path)


def two_tasks():
    runs = [(name, 1.0, 70_000) for name in (None, "mgda", "pcgrad", "cagrad")]
    runs += [(name, 0.1, 35_000) for name in (None, "nash_mtl")]
    figure, axes = panels(len(runs), height=3.4)
    grid = np.stack(np.meshgrid(*[np.linspace(-12, 12, 200)] * 2), axis=-1)
    for panel, (name, scale, steps) in zip(axes, runs, strict=True):
        title = f"{name or 'plain sum'}{', first loss x 0.1' * (scale < 1)}"
        surface = ops.convert_to_numpy(
            sum(toy_losses(ops.convert_to_tensor(grid, "float32"), scale))
        )
        panel.contourf(grid[..., 0], grid[..., 1], surface[..., 0], 20, cmap="Greys_r", alpha=0.5)
        ends = []
        for path in descend(name, scale, steps):
            panel.plot(*path.T, "-o", markevery=[-1])
            ends.append(f"({path[-1, 0]:.1f}, {path[-1, 1]:.1f})")
        panel.set(title=title, xlim=(-12, 12), ylim=(-12, 12))
        print(f"|{title}|{'|'.join(ends)}|", flush=True)
    finish(figure, PICTURES / "two_task_toy.png")


def gradnorm_regression():
    figure, (scores, weights) = panels(2, width=5)

    def experiment(seed, name, balancer):
        rng = np.random.default_rng(seed)
        x = rng.uniform(-1, 1, (22_000, 250)).astype("float32")
        x /= np.linalg.norm(x, axis=1, keepdims=True)
        common = rng.normal(0, 10, (250, 100))
        y = {
            f"sigma_{s}": s * np.tanh(x @ (common + rng.normal(0, 3.5, common.shape)))
            for s in (1, 100)
        }
        train, test = mtl.datasets.Split(x, y).divide(2000, seed)
        tasks = [mtl.Task.regression(task, 100, standardize=False) for task in y]
        model = mtl.models.shared_bottom(
            keras.Input((250,)), tasks, bottom_units=(100,) * 4, tower_units=()
        )
        model.compile("adam", balancer=balancer())
        first = model.evaluate(*test, 100, verbose=0, return_dict=True)
        logs = model.fit(*train, 100, epochs=25, validation_data=tuple(test), verbose=0).history
        curve = sum(np.array(logs[f"val_{task}_loss"]) / first[f"{task}_loss"] for task in y)
        if seed == 0:
            scores.plot(curve, label=name)
            for task in y if name == "GradNorm" else ():
                weights.plot(logs[f"{task}_weight"], label=task)
        return {"sum of test L(t)/L(0)": curve[-1]}

    methods = {
        "equal": lambda: None,
        "uncertainty": mtl.balancers.Uncertainty,
        "GradNorm": lambda: mtl.balancers.GradNorm(alpha=0.12),
    }
    for method in methods.items():
        over_seeds(method[0], lambda seed, method=method: experiment(seed, *method), digits=3)
    for panel, title in ((scores, "sum of test L(t) / L(0)"), (weights, "GradNorm's weights")):
        panel.set(title=title, xlabel="epoch")
        panel.legend(frameon=False)
    finish(figure, PICTURES / "gradnorm_toy.png")


if __name__ == "__main__":
    two_tasks()
    gradnorm_regression()

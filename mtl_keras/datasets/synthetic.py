"""Generated problems whose truth is known."""

import numpy as np

from mtl_keras import checks
from mtl_keras.datasets.splits import Dataset, Split
from mtl_keras.tasks import Task


def logic_gates(
    *, points: int = 200, side: float = 0.6, noise: float = 0.1, seed: int = 0
) -> Dataset:
    """AND, OR and XOR of noisy points around the corners of a square.

    Args:
        points: Around each corner, in each of the three splits.
        noise: The standard deviation of each coordinate.
    """
    rng = np.random.default_rng(seed)
    corners = np.repeat(
        [[0, 0], [0, 1], [1, 0], [1, 1]],
        checks.whole_number("points", points, maximum=checks.MOST_ROWS),
        axis=0,
    )
    checks.positive("side", side)
    checks.number("noise", noise, minimum=0)

    def draw() -> Split:
        bits = rng.permutation(corners)
        x = (side * bits + rng.normal(0, noise, bits.shape)).astype("float32")
        a, b = bits.T
        return Split(x, {"and": a & b, "or": a | b, "xor": a ^ b})

    return Dataset([Task.binary(name) for name in ("and", "or", "xor")], draw(), draw(), draw())


def correlated_tasks(
    correlation: float = 0.5,
    *,
    rows: int = 10_000,
    features: int = 100,
    scale: float = 1.0,
    sines: int = 10,
    seed: int = 0,
) -> Dataset:
    """Two regression tasks whose weight vectors have a chosen cosine (Ma et al. 2018).

    y_k = w_k.x + sum_i sin(a_i w_k.x + b_i) + noise of variance 0.01. The paper leaves the length
    of w (`scale`), the number of `sines`, and a and b open; here a and b are standard normal.
    `info["weights"]` holds w.
    """
    checks.number("correlation", correlation, -1, 1)
    checks.whole_number("rows", rows, minimum=10, maximum=checks.MOST_ROWS)
    checks.whole_number("features", features, minimum=2, maximum=checks.MOST_UNITS)
    rng = np.random.default_rng(seed)
    u, v = np.linalg.qr(rng.standard_normal((features, 2)))[0].T
    weights = scale * np.stack([u, correlation * u + np.sqrt(1 - correlation**2) * v])
    a, b = rng.standard_normal(
        (2, checks.whole_number("sines", sines, minimum=0, maximum=checks.MOST_UNITS))
    )
    x = rng.standard_normal((rows, features), "float32")
    linear = weights @ x.T
    y = linear + np.sin(a * linear[..., None] + b).sum(axis=-1) + rng.normal(0, 0.1, linear.shape)
    tasks = [Task.regression("first"), Task.regression("second")]
    labels = {task.name: values.astype("float32") for task, values in zip(tasks, y, strict=True)}
    return Dataset.from_rows(tasks, Split(x, labels), seed, weights=weights)

"""Multi-task problems made from labelled images."""

from typing import Any

import keras
import numpy as np
from sklearn.datasets import load_digits

from mtl_keras import checks
from mtl_keras.datasets.splits import Dataset, Split, merge
from mtl_keras.tasks import Task

_PAIR_TASKS = [Task.multiclass("left", 10), Task.multiclass("right", 10)]


def multi_digits(*, rows: int = 12_000, seed: int = 0) -> Dataset:
    """Two overlaid digits on 12x12 pixels. Needs no network.

    Made from the 1,797 digits bundled with scikit-learn (Alpaydin and Kaynak, UCI). They are
    split before pairing, so no test digit is ever trained on.

    Args:
        rows: Training pairs. Validation and test each get a sixth as many.
    """
    checks.whole_number("rows", rows, minimum=6, maximum=checks.MOST_ROWS)
    digits, rng = load_digits(), np.random.default_rng(seed)
    source = Dataset.from_rows([], Split(digits.images / 16, {"label": digits.target}), seed)
    sizes = ((source.train, rows), (source.validation, rows // 6), (source.test, rows // 6))
    return Dataset(
        list(_PAIR_TASKS), *(_overlay(split, count, 12, 4, rng) for split, count in sizes)
    )


def multi_mnist(source: str = "digits", *, data: Any = None, seed: int = 0) -> Dataset:
    """Sener and Koltun's MultiMNIST: two images overlaid at offsets (0, 0) and (6, 6).

    The 36x36 canvas is resized to 28x28 and standardised. A tenth of the training images is held
    out for validation before pairing.

    Args:
        source: "digits" or "fashion", downloaded by `keras.datasets`.
        data: Images to use instead, as `keras.datasets.mnist.load_data` returns them.
    """
    rng = np.random.default_rng(seed)
    nearest = (np.arange(28) + 0.5) * 36 // 28

    def pair(split: Split) -> Split:
        x, y = _overlay(split, len(split.x), 36, 6, rng)
        return Split((x[:, nearest.astype(int)][:, :, nearest.astype(int)] - 0.1307) / 0.3081, y)

    return Dataset(list(_PAIR_TASKS), *map(pair, _splits(data or _download(source), seed)))


def mnist_mtl(
    source: str = "digits", *, data: Any = None, rows_per_task: int = 10_000, seed: int = 0
) -> Dataset:
    """Ten one-against-rest tasks, "is_0" to "is_9" (Rosenbaum et al. 2018).

    Each task draws its own training rows, and is scored on every validation and test image. x is
    a dict of "image" and "task_id". Always answering no scores 90%, so use balanced accuracy.
    `source` and `data` are as for `multi_mnist`.
    """
    checks.whole_number("rows_per_task", rows_per_task, maximum=checks.MOST_ROWS)
    tasks, rng = [Task.binary(f"is_{digit}") for digit in range(10)], np.random.default_rng(seed)

    def spread(split: Split, limit: int | None) -> Split:
        drawn = (split.take(rng.permutation(len(split.x))[:limit]) for _ in tasks)
        parts = {
            task.name: ({"image": x[..., None]}, y["label"] == digit)
            for digit, (task, (x, y)) in enumerate(zip(tasks, drawn, strict=True))
        }
        return merge(parts, task_ids="task_id", seed=seed)

    splits = _splits(data or _download(source), seed)
    return Dataset(tasks, *map(spread, splits, (rows_per_task, None, None), strict=True))


def cifar_mtl(*, fine: Any = None, coarse: Any = None, seed: int = 0) -> Dataset:
    """CIFAR-100's 20 superclasses as five-way tasks, "superclass_0" to "superclass_19".

    Classes are numbered in order within each superclass. x is a dict of "image" and "task_id".
    Tested on arrays of CIFAR's shape only, not on the real set (Krizhevsky 2009).

    Args:
        fine: With `coarse`, what `keras.datasets.cifar100.load_data` returns in each label mode.
    """
    if (fine is None) != (coarse is None):
        raise ValueError("Pass both `fine` and `coarse`, or neither to download them.")
    fine = fine or keras.datasets.cifar100.load_data("fine")
    coarse = coarse or keras.datasets.cifar100.load_data("coarse")
    members = [np.unique(fine[0][1][coarse[0][1] == group]) for group in range(20)]
    tasks = [Task.multiclass(f"superclass_{group}", 5) for group in range(20)]

    def spread(split: Split) -> Split:
        own = (split.take(np.isin(split.y["label"], classes)) for classes in members)
        parts = {
            task.name: ({"image": x}, np.searchsorted(classes, y["label"]))
            for task, classes, (x, y) in zip(tasks, members, own, strict=True)
        }
        return merge(parts, task_ids="task_id", seed=seed)

    return Dataset(tasks, *map(spread, _splits(fine, seed)))


def _download(source: str) -> Any:
    modules = {"digits": keras.datasets.mnist, "fashion": keras.datasets.fashion_mnist}
    return modules[checks.one_of("source", source, modules)].load_data()


def _splits(data: Any, seed: int) -> tuple[Split, Split, Split]:
    train, test = (Split(np.asarray(x, "float32") / 255, {"label": np.ravel(y)}) for x, y in data)
    return *train.divide(0.1, seed), test


def _overlay(
    source: Split, count: int, canvas: int, offset: int, rng: np.random.Generator
) -> Split:
    size, available = source.x.shape[1], len(source.x)
    left = rng.permutation(np.resize(np.arange(available), count))
    right = rng.integers(available, size=count)
    images = np.zeros((count, canvas, canvas), "float32")
    images[:, :size, :size] = source.x[left]
    corner = images[:, offset : offset + size, offset : offset + size]
    np.maximum(corner, source.x[right], out=corner, casting="same_kind")
    return Split(
        images[..., None], {"left": source.y["label"][left], "right": source.y["label"][right]}
    )

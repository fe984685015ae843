"""Generators and loaders. Each returns a `Dataset`: tasks, and three splits of (x, y)."""

from mtl_keras.datasets.census import census_income
from mtl_keras.datasets.clinc import clinc150
from mtl_keras.datasets.images import cifar_mtl, mnist_mtl, multi_digits, multi_mnist
from mtl_keras.datasets.splits import Dataset, Split, merge
from mtl_keras.datasets.synthetic import correlated_tasks, logic_gates

__all__ = [
    "Dataset",
    "Split",
    "census_income",
    "cifar_mtl",
    "clinc150",
    "correlated_tasks",
    "logic_gates",
    "merge",
    "mnist_mtl",
    "multi_digits",
    "multi_mnist",
]

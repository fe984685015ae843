"""Multi-task learning for Keras 3: any architecture, any balancer, ordinary `fit`."""

import importlib
from typing import TYPE_CHECKING, Any

from mtl_keras import balancers, callbacks, layers, models, optimizers, schedules
from mtl_keras.loading import load_model
from mtl_keras.models.pruning import prune
from mtl_keras.tables import table_input
from mtl_keras.tasks import Score, Task
from mtl_keras.ties import Tie
from mtl_keras.training.model import MultiTaskModel

if TYPE_CHECKING:
    from mtl_keras import datasets, plot
    from mtl_keras.analysis import compare, diagnose, report

__all__ = [
    "MultiTaskModel",
    "Score",
    "Task",
    "Tie",
    "balancers",
    "callbacks",
    "compare",
    "datasets",
    "diagnose",
    "layers",
    "load_model",
    "models",
    "optimizers",
    "plot",
    "prune",
    "report",
    "schedules",
    "table_input",
]


def __getattr__(name: str) -> Any:
    # These load plotting libraries and much of scikit-learn, so they wait until they are used.
    if name in ("datasets", "plot"):
        return importlib.import_module(f"{__name__}.{name}")
    if name in ("compare", "diagnose", "report"):
        return getattr(importlib.import_module(f"{__name__}.analysis"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

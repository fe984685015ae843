"""Multi-task learning for Keras 3: any architecture, any balancer, ordinary `fit`."""

from mtl_keras import balancers, callbacks, layers, models, schedules
from mtl_keras.models.pruning import prune
from mtl_keras.tasks import Task
from mtl_keras.ties import Tie
from mtl_keras.training.model import MultiTaskModel

__all__ = [
    "MultiTaskModel",
    "Task",
    "Tie",
    "balancers",
    "callbacks",
    "layers",
    "models",
    "prune",
    "schedules",
]

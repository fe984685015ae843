"""What a model is asked to predict. Each kind of task has a file of its own."""

from mtl_keras.tasks import migration as migration
from mtl_keras.tasks.base import Task
from mtl_keras.tasks.binary import Binary, Multilabel
from mtl_keras.tasks.count import Count
from mtl_keras.tasks.direction import Direction
from mtl_keras.tasks.lists import check_tasks, conditions
from mtl_keras.tasks.multiclass import Multiclass
from mtl_keras.tasks.ordinal import Ordinal
from mtl_keras.tasks.quantile import Quantile
from mtl_keras.tasks.regression import Regression
from mtl_keras.tasks.scores import Score
from mtl_keras.tasks.undeclared import Undeclared
from mtl_keras.tasks.zero_inflated import ZeroInflated

__all__ = ["KINDS", "Score", "Task", "Undeclared", "check_tasks", "conditions"]

KINDS = (
    *(Binary, Multiclass, Multilabel, Ordinal),
    *(Regression, Count, Quantile, ZeroInflated, Direction),
)
for _kind in KINDS:
    setattr(Task, _kind.kind, _kind)

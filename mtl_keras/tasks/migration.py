"""Opens the tasks of formats 1 to 3, which were all of one class and named their kind."""

from typing import Any

import keras

from mtl_keras.tasks.base import Task
from mtl_keras.tasks.undeclared import Undeclared


@keras.saving.register_keras_serializable("mtl_keras", name="Task")
class _SavedTask:
    get_config = Task.get_config  # Keras registers no class without one.

    @staticmethod
    def from_config(config: dict[str, Any]) -> Task:
        config = dict(config)
        kind, units = config.pop("kind"), config.pop("units", 1)
        is_default = config.pop("standardize_is_default", False)
        standardize = config.pop("standardize", False)
        own = {
            "multiclass": {"classes": units},
            "multilabel": {"num_labels": units},
            "regression": {"units": units, "standardize": None if is_default else standardize},
        }
        return getattr(Task, kind, Undeclared)(**own.get(kind, {}) | config)

"""Assignments that can be held back, so that a bad batch leaves no trace."""

import threading
from collections.abc import Iterable
from typing import Any, Self

import keras
from keras import ops

from mtl_keras.types import Tensor

_open = threading.local()  # Each device's step is traced in its own thread.


def note(layer: keras.Layer, record: Any) -> None:
    """Lets a layer hand a structure of tensors to the training step that is running it."""
    if transaction := getattr(_open, "innermost", None):
        transaction.notes.setdefault(id(layer), []).append(record)


class Transaction(keras.StatelessScope):
    """Within `with`, assignments to Keras variables are recorded instead of made.

    Transactions nest: an inner one reads through to the outer, and commits into it.

    Args:
        values: Pairs of a variable and the value that it should appear to have.
    """

    def __init__(self, values: Iterable[tuple[keras.Variable, Tensor]] = ()) -> None:
        super().__init__(collect_losses=True, initialize_variables=False)
        self.state_mapping = {id(variable): value for variable, value in values}
        self.notes: dict[int, list[Any]] = {}
        self.changed: dict[int, keras.Variable] = {}

    def __enter__(self) -> Self:
        self._outer, _open.innermost = getattr(_open, "innermost", None), self
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        _open.innermost = self._outer
        super().__exit__(*exception)

    def add_update(self, update: tuple[keras.Variable, Tensor]) -> None:
        super().add_update(update)
        self.changed[id(update[0])] = update[0]

    def get_current_value(self, variable: keras.Variable) -> Any:
        value = super().get_current_value(variable)
        if value is None and self.original_scope is not None:
            return self.original_scope.get_current_value(variable)
        return value

    def commit(self, when: Tensor | None = None, only_trainable: bool = False) -> None:
        """Makes the recorded assignments, unless `when` is false, and forgets them."""
        for key, variable in list(self.changed.items()):
            if variable.trainable or not only_trainable:
                del self.changed[key]
                value = self.state_mapping.pop(key)
                variable.assign(value if when is None else ops.where(when, value, variable.value))

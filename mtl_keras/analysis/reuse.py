"""Lets models that differ only in their seed train through one compiled step."""

import contextlib
from collections.abc import Iterator

from mtl_keras.analysis.identity import state_of
from mtl_keras.training.model import MultiTaskModel


class StandIns:
    """A step is compiled for one model's variables, so later models' values move into those."""

    def __init__(self) -> None:
        self._by_blueprint: dict[str, MultiTaskModel] = {}

    @contextlib.contextmanager
    def training(self, model: MultiTaskModel, design: str | None) -> Iterator[MultiTaskModel]:
        """Yields the model to train in place of this untrained one, which then gets the result.

        Args:
            design: The model's blueprint, if it has one.
        """
        model.prepare("fit", with_optimizer=True)  # So that it has all its variables.
        stand_in = model if design is None else self._by_blueprint.setdefault(design, model)
        if stand_in is model:
            yield model
            return
        _swap_state(model, stand_in)
        try:
            yield stand_in
        finally:
            _swap_state(model, stand_in)


def _swap_state(first: MultiTaskModel, second: MultiTaskModel) -> None:
    for left, right in zip(state_of(first), state_of(second), strict=True):
        value = left.numpy().copy()
        left.assign(right.numpy())
        right.assign(value)
    seen = [model.structure.seen_labels for model in (first, second)]
    seen[0].by_task, seen[1].by_task = seen[1].by_task, seen[0].by_task
    first.history, second.history = (getattr(m, "history", None) for m in (second, first))

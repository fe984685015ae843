"""Moves between like tensors and their stack, so that one operation can serve them all."""

from collections.abc import Iterable, Sequence

from mtl_keras import stacking
from mtl_keras.tasks import Task
from mtl_keras.types import Tensor


class Stacks:
    """Remembers what it split, so that joining the same parts again costs nothing.

    Args:
        copies: Pairs of a tensor that is differentiated on its own, and the one that it equals.
    """

    def __init__(self, copies: Iterable[tuple[Tensor, Tensor]] = ()) -> None:
        self._originals = {id(copy): original for copy, original in copies}
        # The parts are kept too, or their ids could be reused.
        self._known: dict[tuple[int, ...], tuple[Tensor, Sequence[Tensor]]] = {}

    def split(self, stacked: Tensor, count: int) -> list[Tensor]:
        parts = stacking.unstack(stacked, count)
        self._known[tuple(map(id, parts))] = stacked, parts
        return parts

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        known = self._known.get(tuple(map(id, parts)))
        return known[0] if known else stacking.stack(parts)

    def original(self, tensor: Tensor) -> Tensor:
        return self._originals.get(id(tensor), tensor)


def task_key(task: Task) -> object:
    """Equal for tasks whose links, losses and scores are the same functions."""
    of_labels = ("name", "given", "ignore_label", "main_metric", "classes")
    settings = {k: v for k, v in task.get_config().items() if k not in of_labels}
    return type(task), task.units, task.is_linked and repr(settings)


def layout(tensors: Iterable[Tensor | None]) -> object:
    """Equal for lists of tensors that can be stacked; None if they have unknown sizes."""
    found = [None if t is None else (tuple(t.shape), str(t.dtype)) for t in tensors]
    return None if any(own and None in own[0][1:] for own in found) else tuple(found)

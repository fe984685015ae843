"""Finds the calls of like layers that can run as one."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import keras

from mtl_keras.training.fast import layers
from mtl_keras.training.fast.rows import row_origins
from mtl_keras.training.graph.graph import Call
from mtl_keras.training.graph.sharing import Sharing


class Grouping:
    def __init__(self, sharing: Sharing) -> None:
        self.sharing, calls = sharing, sharing.graph.calls
        self._origins = row_origins(calls)
        self._uses = sharing.graph.weight_uses()
        operations = {call.operation: call for call in calls}.values()
        self._owners = Counter(id(weight) for call in operations for weight in call.weights)
        self._known: dict[tuple[Call, ...], list[list[Call]]] = {}

    def groups(self, calls: Sequence[Call]) -> list[list[Call]]:
        """The calls in order, each with the later ones like it whose inputs are there by then."""
        if tuple(calls) not in self._known:
            self._known[tuple(calls)] = self._find(calls)
        return self._known[tuple(calls)]

    def _find(self, calls: Sequence[Call]) -> list[list[Call]]:
        keys = {call: self._key(call) or call for call in calls}
        alike: dict[object, list[Call]] = defaultdict(list)
        for call, key in keys.items():
            alike[key].append(call)
        groups, waiting = [], set(calls)
        for call in calls:
            if call in waiting:
                others = (other for other in alike[keys[call]] if other in waiting)
                ready = [c for c in others if all(value.call not in waiting for value in c.inputs)]
                waiting -= set(ready)
                # In the tasks' order, a stack can go on to the losses as it is.
                groups.append(sorted(ready, key=lambda c: self.sharing.head_owner(c) or 0))
        return groups

    def _key(self, call: Call) -> object:
        """Equal for calls that can run as one; None for a call that must run alone."""
        has_options = any(option is not None for option in keras.tree.flatten(call.node.kwargs))
        takes_one_tensor = len(call.node.args) == len(call.inputs) == 1 and not has_options
        if self.sharing.graph.has_masks or not (takes_one_tensor or layers.is_mixture(call)):
            return None
        # State must see its calls in order, and another layer might assign to a shared weight.
        if any((self._owners if w.trainable else self._uses)[id(w)] > 1 for w in call.weights):
            return None
        settings = layers.fusion_key(call.operation, call.inputs[0].symbol)
        # A layer that no loss reaches must get no gradient, rather than a gradient of 0.
        is_trained = bool(self.sharing.users[call])
        rows = self._origins.get(call.inputs[0], call)  # A stage may have calls of its own making.
        return settings and (settings, call.training, rows, is_trained, *call.inputs[1:])

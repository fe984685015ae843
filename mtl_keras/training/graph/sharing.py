"""Works out from the graph which weights are shared and which are one task's own."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import keras

from mtl_keras.training.graph.graph import Call, Graph, Value, ancestors
from mtl_keras.training.graph.masks import mask_rivals


class Sharing:
    """Splits a graph into three stages for differentiating.

    Args:
        reads: For each task, the values that its loss is computed from.
        representation: Where a model with a single task has its trunk end.

    Attributes:
        users: The tasks whose gradient reaches each call.
        fixed: Calls that depend on no trainable weight.
        trunk: Calls that several tasks train, with all they depend on.
        heads: The remaining calls, each trained by one task at most.
        learners: Calls whose layer also learns from rewards.
        frontier: The trunk's values that each task reads; under None, those that no loss needs.
    """

    def __init__(
        self, graph: Graph, reads: Sequence[Sequence[Value]], representation: Sequence[Value] = ()
    ) -> None:
        self.graph, self.num_tasks = graph, len(reads)
        self.users: dict[Call, set[int]] = defaultdict(set)
        self._weight_users: dict[int, set[int]] = defaultdict(set)
        for task, values in enumerate(reads):
            for value in ancestors(values, through_stops=False):
                if value.call:
                    self.users[value.call].add(task)
                    for weight in value.call.weights_behind(value.index):
                        self._weight_users[id(weight)].add(task)

        if len(reads) > 1:
            self._shared = {key for key, users in self._weight_users.items() if len(users) > 1}
        else:
            ends = representation or _before_last_weights(reads[0])
            calls = {value.call for value in ancestors(ends) if value.call}
            self._shared = {id(w) for call in calls for w in call.weights} & set(self._weight_users)

        self.shared_calls = [
            call
            for call in graph.calls
            if len(self.users[call]) > 1 or any(map(self.is_shared, call.weights))
        ]
        self.learners = [call for call in graph.calls if call.notes and call.operation.trainable]
        self._split()
        entries: dict[int | None, list[Value]] = {**dict(enumerate(map(list, reads))), None: []}
        for call in self.heads:
            entries[self.head_owner(call)] += call.inputs
        trunk = set(self.trunk)
        self.frontier = {
            task: [value for value in dict.fromkeys(values) if value.call in trunk]
            for task, values in entries.items()
        }

    def head_owner(self, call: Call) -> int | None:
        return min(self.users[call], default=None)

    def is_shared(self, weight: keras.Variable) -> bool:
        return id(weight) in self._shared

    def owner(self, weight: keras.Variable) -> int | None:
        """The one task that trains `weight`, if there is just one."""
        return None if self.is_shared(weight) else min(self._weight_users[id(weight)], default=None)

    def has_own_weights(self, task: int) -> bool:
        """Whether any weight is this task's alone, frozen or not."""
        return any(
            users == {task} and key not in self._shared for key, users in self._weight_users.items()
        )

    @property
    def shared_weights(self) -> list[keras.Variable]:
        return [weight for weight in trainable(self.trunk) if self.is_shared(weight)]

    @property
    def shares_nothing(self) -> bool:
        """True unless some shared weight trains, or would if its layer were not frozen."""
        frozen = (s for s in self.shared_calls if s.weights and not s.operation.trainable)
        return not self.shared_weights and not any(frozen)

    @property
    def last_shared_weights(self) -> list[keras.Variable]:
        """The kernels of the shared layers that no other shared kernel follows."""
        candidates = {s: [w for w in trainable([s]) if self.is_shared(w)] for s in self.trunk}
        kernels = {s: [w for w in found if len(w.shape) > 1] for s, found in candidates.items()}
        chosen = kernels if any(kernels.values()) else candidates
        inputs = (value for call, found in chosen.items() if found for value in call.inputs)
        earlier = {value.call for value in ancestors(inputs)}
        return distinct(w for call, found in chosen.items() if call not in earlier for w in found)

    @property
    def has_one_representation(self) -> bool:
        by_task = (values for task, values in self.frontier.items() if task is not None)
        read = [{value for value in values if value.is_float} for values in by_task]
        return all(values == read[0] for values in read)

    def _split(self) -> None:
        graph = self.graph
        rivals = mask_rivals(graph)
        before = {c: [*(value.call for value in c.inputs), *rivals[c]] for c in graph.calls}
        learning: set[Call | None] = set()
        for call in graph.calls:
            if trainable([call]) or not learning.isdisjoint(before[call]):
                learning.add(call)
        trunk: set[Call | None] = set(self.shared_calls)
        for call in reversed(graph.calls):
            if call in trunk:
                trunk.update(before[call])
        self.fixed = [call for call in graph.calls if call not in learning]
        self.trunk = [call for call in graph.calls if call in learning and call in trunk]
        self.heads = [call for call in graph.calls if call in learning and call not in trunk]


def trainable(calls: Iterable[Call]) -> list[keras.Variable]:
    return distinct(weight for call in calls for weight in call.weights if weight.trainable)


def distinct(weights: Iterable[keras.Variable]) -> list[keras.Variable]:
    return list({id(weight): weight for weight in weights}.values())


def _before_last_weights(values: Sequence[Value]) -> list[Value]:
    call = values[0].call
    if call is None:
        return []
    return call.inputs if call.weights else _before_last_weights(call.inputs)

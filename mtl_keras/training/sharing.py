"""Works out from the graph which weights are shared and which are one task's own."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import keras

from mtl_keras.training.graph import Graph, Step, Value, ancestors


class Sharing:
    """Splits a graph into three stages for differentiating.

    Args:
        reads: For each task, the values that its loss is computed from.
        representation: Where a model with a single task has its trunk end.

    Attributes:
        users: The tasks whose gradient reaches each step.
        fixed: Steps that depend on no trainable weight.
        trunk: Steps that several tasks train, with all they depend on.
        heads: The remaining steps, each trained by one task at most.
        learners: Steps whose layer also learns from rewards.
        frontier: The trunk's values that each task reads; under None, those that no loss needs.
    """

    def __init__(
        self, graph: Graph, reads: Sequence[Sequence[Value]], representation: Sequence[Value] = ()
    ) -> None:
        self.users: dict[Step, set[int]] = defaultdict(set)
        self._weight_users: dict[int, set[int]] = defaultdict(set)
        for task, values in enumerate(reads):
            for value in ancestors(values, through_stops=False):
                if value.step:
                    self.users[value.step].add(task)
                    for weight in value.step.weights_behind(value.index):
                        self._weight_users[id(weight)].add(task)

        if len(reads) > 1:
            self._shared = {key for key, users in self._weight_users.items() if len(users) > 1}
        else:
            ends = representation or _before_last_weights(reads[0])
            steps = {value.step for value in ancestors(ends) if value.step}
            self._shared = {id(w) for step in steps for w in step.weights} & set(self._weight_users)

        self.shared_steps = [
            step
            for step in graph.steps
            if len(self.users[step]) > 1 or any(map(self.is_shared, step.weights))
        ]
        self.learners = [step for step in graph.steps if step.notes and step.operation.trainable]
        self._split(graph)
        entries: dict[int | None, list[Value]] = {**dict(enumerate(map(list, reads))), None: []}
        for step in self.heads:
            entries[self.head_owner(step)] += step.inputs
        trunk = set(self.trunk)
        self.frontier = {
            task: [value for value in dict.fromkeys(values) if value.step in trunk]
            for task, values in entries.items()
        }

    def head_owner(self, step: Step) -> int | None:
        return min(self.users[step], default=None)

    def is_shared(self, weight: keras.Variable) -> bool:
        return id(weight) in self._shared

    def owner(self, weight: keras.Variable) -> int | None:
        """The one task that trains `weight`, if there is just one."""
        return None if self.is_shared(weight) else min(self._weight_users[id(weight)], default=None)

    @property
    def shared_weights(self) -> list[keras.Variable]:
        return [weight for weight in trainable(self.trunk) if self.is_shared(weight)]

    @property
    def shares_nothing(self) -> bool:
        """True unless some shared weight trains, or would if its layer were not frozen."""
        frozen = (s for s in self.shared_steps if s.weights and not s.operation.trainable)
        return not self.shared_weights and not any(frozen)

    @property
    def last_shared_weights(self) -> list[keras.Variable]:
        """The kernels of the shared layers that no other shared kernel follows."""
        candidates = {s: [w for w in trainable([s]) if self.is_shared(w)] for s in self.trunk}
        kernels = {s: [w for w in found if len(w.shape) > 1] for s, found in candidates.items()}
        chosen = kernels if any(kernels.values()) else candidates
        inputs = (value for step, found in chosen.items() if found for value in step.inputs)
        earlier = {value.step for value in ancestors(inputs)}
        return distinct(w for step, found in chosen.items() if step not in earlier for w in found)

    @property
    def has_one_representation(self) -> bool:
        read = [set(values) for task, values in self.frontier.items() if task is not None]
        return all(values == read[0] for values in read)

    def _split(self, graph: Graph) -> None:
        learning: set[Step | None] = set()
        for step in graph.steps:
            if trainable([step]) or any(value.step in learning for value in step.inputs):
                learning.add(step)
        trunk: set[Step | None] = set(self.shared_steps)
        for step in reversed(graph.steps):
            if step in trunk:
                trunk.update(value.step for value in step.inputs)
        self.fixed = [step for step in graph.steps if step not in learning]
        self.trunk = [step for step in graph.steps if step in learning and step in trunk]
        self.heads = [step for step in graph.steps if step in learning and step not in trunk]


def trainable(steps: Iterable[Step]) -> list[keras.Variable]:
    return distinct(weight for step in steps for weight in step.weights if weight.trainable)


def distinct(weights: Iterable[keras.Variable]) -> list[keras.Variable]:
    return list({id(weight): weight for weight in weights}.values())


def _before_last_weights(values: Sequence[Value]) -> list[Value]:
    step = values[0].step
    if step is None:
        return []
    return step.inputs if step.weights else _before_last_weights(step.inputs)

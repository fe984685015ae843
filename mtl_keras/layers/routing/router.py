"""The agents that choose a block for each example at each depth."""

import types
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from mtl_keras import checks, devices
from mtl_keras.adam import Adam
from mtl_keras.layers.base import Layer
from mtl_keras.layers.routing.learners import LEARNERS, Experience
from mtl_keras.layers.routing.policies import Approximator, Table
from mtl_keras.saving import register
from mtl_keras.types import Shape, Tensor


class Decision(NamedTuple):
    features: Tensor
    agents: Tensor
    actions: Tensor


@register
class Router(Layer):
    """Who chooses the blocks, and how they learn. See `mtl.models.routing` for the arguments.

    Its weights are not trainable in Keras's sense: it has its own learning rate.
    """

    def __init__(
        self,
        *,
        learner: str = "wpl",
        agents: str = "per_task",
        policy: str = "tabular",
        num_agents: int | None = None,
        policy_units: int = 32,
        learning_rate: float | None = None,
        rho: float = 0.0,
        gamma: float = 1.0,
        epsilon: float = 0.1,
        **kwargs: Any,
    ) -> None:
        kwargs.setdefault("dtype", "float32")
        super().__init__(**kwargs)
        self.learner = checks.one_of("learner", learner, LEARNERS)
        self.agents = checks.one_of("agents", agents, ["per_task", "single", "dispatcher"])
        self.policy = checks.one_of("policy", policy, ["tabular", "approximator"])
        if learner == "wpl" and policy != "tabular":
            raise ValueError(
                "learner='wpl' keeps its probabilities in a table. Use policy='tabular', or "
                "learner='reinforce', 'q_learning' or 'actor_critic'."
            )
        if num_agents is not None and agents != "dispatcher":
            raise ValueError(
                f"`num_agents`={num_agents} needs agents='dispatcher', not {agents!r}."
            )
        self.num_agents = (
            None
            if num_agents is None
            else checks.whole_number("num_agents", num_agents, maximum=checks.MOST_COPIES)
        )
        self.policy_units = checks.whole_number(
            "policy_units", policy_units, maximum=checks.MOST_UNITS
        )
        default_rate = 0.05 if learner == "wpl" else 0.01
        self.learning_rate = checks.number(
            "learning_rate", default_rate if learning_rate is None else learning_rate, 0, 1
        )
        self.rho, self.gamma = checks.number("rho", rho, 0, 1), checks.number("gamma", gamma, 0, 1)
        self.epsilon = checks.number("epsilon", epsilon, 0, 1)
        self._history = types.SimpleNamespace(epochs=[])  # Kept from Keras, which tracks lists.
        self.rule = LEARNERS[learner](self.learning_rate, self.gamma, self.epsilon)

    def prepare(self, num_tasks: int, num_blocks: int, depths: Sequence[tuple[int, bool]]) -> None:
        """Makes the policies, given each depth's input width and whether it may PASS."""
        self.num_tasks, self.num_blocks = num_tasks, num_blocks
        agents = 1 if self.agents == "single" else self.num_agents or num_tasks
        sizes = [(agents, num_blocks + can_pass, width) for width, can_pass in depths]
        self.dispatches = self.agents == "dispatcher"
        if self.dispatches:
            sizes.insert(0, (num_tasks, agents, depths[0][0]))
        self.policies = [self._make_policy(*size) for size in sizes]
        # The running mean probability of each block, for the collaboration reward.
        start = keras.initializers.Constant(1 / num_blocks)
        self.usage = self.add_weight(
            (len(depths), num_blocks), start, trainable=False, name="usage"
        )
        self._adams = tuple(
            Adam(partial(self._add_moment, weight.shape), self.learning_rate)
            for weight in self.policy_weights
        )
        self.built = True

    @property
    def policy_weights(self) -> list[keras.Variable]:
        """Those that learn by gradient descent."""
        return (
            [w for policy in self.policies for w in policy.weights]
            if self.rule.uses_gradients
            else []
        )

    def decide(
        self, number: int, x: Tensor, agents: Tensor, tasks: Tensor, draws: Tensor | None
    ) -> Decision:
        """Samples with the uniform `draws`, or without them takes the best action."""
        features = self._features(x, tasks)
        scores = ops.stop_gradient(self.policies[number](features, agents)[:, :-1])
        if draws is None:
            # Keras's `argmax` uses an operation that ONNX lacks.
            is_best, count = scores == ops.max(scores, axis=1, keepdims=True), scores.shape[1]
            places = ops.where(is_best, ops.arange(count, dtype="int32"), count - 1)
            return Decision(features, agents, ops.min(places, axis=1))
        bounds = ops.cumsum(self.rule.probabilities(scores), axis=1)[:, :-1]
        return Decision(
            features, agents, ops.sum(ops.cast(draws[:, None] >= bounds, "int32"), axis=1)
        )

    def loss(self, decisions: Sequence[Decision], final: Tensor, mask: Tensor) -> Tensor:
        """Learns from each row's final reward. Returns the loss for `policy_weights`."""
        rows = ops.maximum(devices.all_sum(ops.sum(mask)), 1e-12)
        later: list[Experience] = []
        usage: list[Tensor] = []
        bonus, total = ops.zeros_like(final), ops.zeros(())
        for number, (features, agents, actions) in reversed(list(enumerate(decisions))):
            policy, depth = self.policies[number], number - self.dispatches
            outputs, taken = policy(features, agents), ops.one_hot(actions, policy.num_actions)
            scores, value, reward = outputs[:, :-1], outputs[:, -1], ops.zeros_like(final)
            if depth >= 0:
                reward = self.rho * ops.sum(taken[:, : self.num_blocks] * self.usage[depth], axis=1)
                chances = ops.stop_gradient(self.rule.probabilities(scores))[:, : self.num_blocks]
                usage.insert(
                    0,
                    devices.all_sum(ops.sum((chances - self.usage[depth]) * mask[:, None], axis=0)),
                )
            bonus = reward + self.gamma * bonus
            reward = reward if later else reward + final
            now = Experience(policy, agents, taken, scores, value, reward, bonus + final, mask)
            total += ops.sum(self.rule.loss(now, later) * mask) / rows
            later.insert(0, now)
        self.usage.assign_add(0.01 * ops.stack(usage) / rows)
        return total

    @property
    def history(self) -> list[Any]:
        """By epoch and depth, (agents, actions) probabilities; for an approximator, their mean."""
        return self._history.epochs

    def end_epoch(self) -> None:
        if self.policy == "tabular":
            tables = (policy.table.value[:, :-1] for policy in self.policies[self.dispatches :])
            now = [self.rule.probabilities(scores) for scores in tables]
        else:
            now = ops.unstack(self.usage.value[:, None])
        self.history.append([ops.convert_to_numpy(probabilities) for probabilities in now])

    def descend(self, gradients: Sequence[Tensor]) -> None:
        for weight, adam, gradient in zip(self.policy_weights, self._adams, gradients, strict=True):
            weight.assign_sub(adam.step(gradient))

    def _features(self, x: Tensor, tasks: Tensor) -> Tensor:
        """What an approximator sees: the example, averaged over any positions, and its task."""
        if self.policy == "tabular":
            return tasks
        x = ops.stop_gradient(ops.cast(x, "float32"))
        x = ops.mean(x, axis=list(range(1, len(x.shape) - 1))) if len(x.shape) > 2 else x
        return ops.concatenate([x, ops.one_hot(tasks, self.num_tasks)], axis=1)

    def _make_policy(self, agents: int, actions: int, width: int) -> keras.Layer:
        if self.policy == "approximator":
            return Approximator(agents, actions, width + self.num_tasks, self.policy_units)
        return Table(np.full((agents, actions), 0.0 if self.rule.uses_gradients else 1 / actions))

    def _add_moment(self, shape: Shape, name: str) -> keras.Variable:
        return self.add_weight(shape, "zeros", trainable=False, name=name)

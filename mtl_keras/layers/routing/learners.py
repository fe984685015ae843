"""How agents act on their scores, and learn from rewards."""

import dataclasses
from collections.abc import Sequence

from keras import ops

from mtl_keras import devices
from mtl_keras.layers.routing.policies import Table
from mtl_keras.types import Tensor


@dataclasses.dataclass
class Experience:
    """One decision, for each row of a batch.

    Attributes:
        actions: One-hot.
        reward: That of this decision alone; the last one's includes the final reward.
        returns: The discounted rewards from this decision on, plus the final reward.
        mask: Each row's sample and class weight, or 0 if it earned no reward.
    """

    policy: Table
    agents: Tensor
    actions: Tensor
    scores: Tensor
    value: Tensor
    reward: Tensor
    returns: Tensor
    mask: Tensor

    def chosen(self, by_action: Tensor) -> Tensor:
        return ops.sum(by_action * self.actions, axis=1)


@dataclasses.dataclass
class Learner:
    """A subclass turns scores into probabilities, and experience into a loss for each row."""

    learning_rate: float
    gamma: float
    epsilon: float
    uses_gradients = True

    def probabilities(self, scores: Tensor) -> Tensor:
        return ops.softmax(scores)

    def loss(self, now: Experience, later: Sequence[Experience]) -> Tensor:
        raise NotImplementedError


class Reinforce(Learner):
    """-R log pi(a), with the batch's mean return as the baseline (Williams 1992)."""

    def loss(self, now: Experience, later: Sequence[Experience]) -> Tensor:
        total, count = (devices.all_sum(ops.sum(v)) for v in (now.returns * now.mask, now.mask))
        # Each row's baseline leaves that row out, so that a batch of one still learns.
        baseline = ops.divide_no_nan(total - now.returns * now.mask, count - now.mask)
        return -(now.returns - baseline) * now.chosen(ops.log_softmax(now.scores))


class ActorCritic(Learner):
    """-(R - V) log pi(a) + (V - R)^2, with the first bracket held constant."""

    def loss(self, now: Experience, later: Sequence[Experience]) -> Tensor:
        advantage = now.returns - now.value
        actor = -ops.stop_gradient(advantage) * now.chosen(ops.log_softmax(now.scores))
        return actor + ops.square(advantage)


class QLearning(Learner):
    """Epsilon-greedy, with Q(a) moved towards r + gamma max Q(next decision) (Watkins 1989)."""

    def probabilities(self, scores: Tensor) -> Tensor:
        best = ops.one_hot(ops.argmax(scores, axis=1), scores.shape[1])
        return (1 - self.epsilon) * best + self.epsilon / scores.shape[1]

    def loss(self, now: Experience, later: Sequence[Experience]) -> Tensor:
        future = self.gamma * ops.max(later[0].scores, axis=1) if later else 0.0
        return ops.square(now.chosen(now.scores) - ops.stop_gradient(now.reward + future))


class WPL(Learner):
    """The weighted policy learner (Abdallah and Lesser 2006), which slows near certainty.

    Its table holds probabilities and each agent's mean return B. An action that was taken moves by
    rate e (1 - pi) if e > 0 and by rate e pi otherwise, where e is its mean return in the batch
    less B. Scaling each row's own e instead lets the rewards' noise pull the policy to uniform.
    """

    uses_gradients = False

    def probabilities(self, scores: Tensor) -> Tensor:
        return scores

    def loss(self, now: Experience, later: Sequence[Experience]) -> Tensor:
        table, rate = now.policy.table, self.learning_rate
        members = ops.one_hot(now.agents, table.shape[0]) * now.mask[:, None]
        chosen = ops.stack([now.actions, now.actions * now.returns[:, None]])
        uses, earned = ops.unstack(devices.all_sum(ops.matmul(ops.transpose(members), chosen)), 2)
        counts = ops.sum(uses, axis=1, keepdims=True)

        policy, baseline = table.value[:, :-1], table.value[:, -1:]
        mean_return = ops.divide_no_nan(ops.sum(earned, axis=1, keepdims=True), counts)
        baseline = baseline + rate * (mean_return - baseline)
        advantage = ops.divide_no_nan(earned - uses * baseline, uses)
        step = rate * advantage * ops.where(advantage > 0, 1 - policy, policy)
        policy = ops.clip(policy + step, 1e-3, 1.0)  # The floor keeps every action in play.
        updated = ops.concatenate([policy / ops.sum(policy, axis=1, keepdims=True), baseline], 1)
        table.assign(ops.where(counts > 0, updated, table.value))
        return ops.zeros_like(now.returns)


LEARNERS: dict[str, type[Learner]] = {
    "wpl": WPL,
    "reinforce": Reinforce,
    "q_learning": QLearning,
    "actor_critic": ActorCritic,
}

"""The training and test steps, for every backend."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from mtl_keras import devices
from mtl_keras.balancers import Batch, float64
from mtl_keras.ties import by_feature
from mtl_keras.training.backend import backend
from mtl_keras.training.graph.sharing import Sharing
from mtl_keras.training.hooks import LearnsFromRewards
from mtl_keras.training.objective.logs import Logbook
from mtl_keras.training.objective.measurements import Lazy, Measurements
from mtl_keras.training.objective.measuring import outcome
from mtl_keras.training.objective.objective import Objective
from mtl_keras.training.objective.penalties import WeightPenalties
from mtl_keras.training.step.balancing import Balancing
from mtl_keras.training.step.engine import Engine, Wanted
from mtl_keras.training.step.faults import Faults
from mtl_keras.training.step.gradients import Gradients
from mtl_keras.training.step.passes import Inputs, StagedPass, WholePass
from mtl_keras.training.step.stage import Stage
from mtl_keras.training.step.turns import Turns
from mtl_keras.training.step.updates import Updates
from mtl_keras.transaction import Transaction
from mtl_keras.types import Tensor


class Data(NamedTuple):
    """One batch: a tensor for each of the model's inputs, and labels and weights by task."""

    x: Sequence[Tensor]
    labels: Mapping[str, Tensor]
    weights: Mapping[str, Tensor]


@dataclasses.dataclass
class Step:
    """The parts that a step works with.

    Attributes:
        loss_weights: The user's fixed weight for each task.
        count: The number of training steps so far.
    """

    engine: Engine
    objective: Objective
    sharing: Sharing
    penalties: WeightPenalties
    balancing: Balancing
    updates: Updates
    turns: Turns | None
    faults: Faults
    logbook: Logbook
    loss_weights: keras.Variable
    count: keras.Variable
    seed: keras.Variable

    def test(self, data: Data) -> None:
        inputs, fixed_penalties = self._start(data, training=False)
        results = inputs.run(training=False)
        batch, _ = self._summarise(results.measurements)
        penalty = sum(fixed_penalties + results.penalties, self.penalties.total())
        self.logbook.record(batch.losses, results.measurements, penalty)

    def train(self, data: Data, optimizer: keras.Optimizer) -> None:
        """Trains on one batch, or leaves everything as it was if the batch turns out to be bad."""
        scale = optimizer.scale_loss(ops.ones(()))
        with Transaction() as changes, backend.repeatable(self.seed, self.count):
            inputs, fixed_penalties = self._start(data, training=True)
            bad_ids = self.faults.take_out_bad_ids(inputs.values)
            forward = self._forward_pass(inputs, optimizer)
            _, penalties, measurements, notes = forward.results
            batch, divisors = self._summarise(measurements)
            missed = ops.zeros_like(batch.active)
            if self.turns:
                batch, missed = self.turns.take(batch, self.count)
            gradients, weights = self._balanced_gradients(forward, batch, divisors, scale)
            for call, record in zip(self.sharing.learners, notes, strict=True):
                _learn_from_rewards(call.operation, record, batch, measurements)
            sparse = [group for group in self.penalties.tied if group.makes_zeros]
            pulls = [[gradients.of(kernel) / scale for kernel in g.kernels] for g in sparse]
            before = [by_feature(group.kernels) for group in sparse]
            weight_penalty = self._add_weight_penalties(gradients, scale)
            penalty = sum(fixed_penalties + penalties, weight_penalty)
            self.logbook.record(batch.losses, measurements, penalty)
            self.logbook.record_weights(weights, batch.active)

        bad_losses = batch.active & ~ops.isfinite(batch.losses)
        too_low = batch.active & self.balancing.below_bounds(batch.losses)
        sound_batch = ~ops.any(ops.stack([ops.any(bad_losses | too_low), *bad_ids]))
        sound_gradients, blamed = self._check_gradients(gradients)
        sound = sound_batch & sound_gradients
        # Under loss scaling an overflow is routine; the optimizer must see it to lower the scale.
        is_scaled = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
        accepted = sound_batch if is_scaled else sound
        # The optimizer starts from whatever the layers have assigned to their own weights.
        changes.commit(when=sound, only_trainable=True)
        self.updates.apply(optimizer, gradients, accepted, batch.active, self.engine)

        self._show_progress_to_balancer(data, batch, changes)
        with changes:
            for group, old, pull in zip(sparse, before, pulls, strict=True):
                group.make_zeros(old, pull)
        changes.commit(when=sound)
        self.count.assign_add(1)
        culprits = ops.where(ops.any(bad_losses), bad_losses, blamed & batch.active & ~accepted)
        self.faults.record(batch.active, missed, culprits, too_low, bad_ids, ~accepted)

    def gram_matrix(self, data: Data) -> Tensor:
        """The products of the tasks' gradients on the shared weights. NaN marks "no label"."""
        with Transaction():
            inputs = dataclasses.replace(self._start(data, training=True)[0], reshape=None)
            shared = self.sharing.shared_weights
            stages = self.engine.stages(self.sharing, inputs.values, Wanted(shared))
            staged = StagedPass(inputs, stages)
            divisors = self._summarise(staged.results.measurements)[1]
            staged.backward_through_heads(ops.divide_no_nan(1.0, divisors))
            matrix = staged.gram_matrix(shared).matrix
        with float64.enabled():
            matrix = float64.cast(matrix, "float32")
        labelled = staged.results.measurements.vector("count") * divisors > 0
        return ops.where(labelled[:, None] & labelled, matrix, np.nan)

    def _start(self, data: Data, training: bool) -> tuple[Inputs, list[Tensor]]:
        """Runs the calls that need no differentiating. Also returns the penalties that they add."""
        values = dict(zip(self.sharing.graph.inputs, data.x, strict=True))
        penalties = self.engine.forward(self.sharing).run(self.sharing.fixed, values, training)
        balancer = self.balancing.of_losses
        reshape = balancer.example_losses if balancer and training else None
        parts = (self.engine, self.objective, self.sharing)
        return Inputs(*parts, values, data.labels, data.weights, reshape), penalties

    def _forward_pass(self, inputs: Inputs, optimizer: keras.Optimizer) -> WholePass | StagedPass:
        if not self.balancing.needs_task_gradients:
            return WholePass(inputs, self.engine.whole(self.sharing, inputs.values, optimizer))
        if self.balancing.needs_whole_tables:
            return StagedPass(inputs, [Stage(self.sharing.trunk)])
        wanted = self.balancing.wanted
        return StagedPass(inputs, self.engine.stages(self.sharing, inputs.values, wanted))

    def _summarise(self, measurements: Measurements) -> tuple[Batch, Tensor]:
        """The batch across all devices, and what each task's total is divided by."""
        own = map(measurements.vector, ("total", "divisor", "count"))
        totals, divisors, counts = map(devices.all_sum, own)
        loss_weights = ops.convert_to_tensor(self.loss_weights)
        active = (counts > 0) & (loss_weights > 0)
        terms = self.objective.terms
        outcomes = Lazy(len(terms), lambda t: outcome(terms[t], measurements[t]))
        losses = ops.divide_no_nan(totals, divisors)
        return Batch(losses, active, loss_weights, None, outcomes), divisors

    def _balanced_gradients(
        self, forward: WholePass | StagedPass, batch: Batch, divisors: Tensor, scale: Tensor
    ) -> tuple[Gradients, Tensor]:
        """The gradients, with those of `add_loss`, and the tasks' weights."""
        gradients, summed = Gradients(), Gradients()
        factors = ops.where(batch.active, ops.divide_no_nan(scale, divisors), 0.0)
        penalty_factor = scale / devices.replicas()
        if isinstance(forward, StagedPass):
            forward.backward_through_heads(factors)
            summed, weights = self.balancing.add_gradients(forward, batch, scale, gradients)
            forward.add_penalty_gradients(gradients, penalty_factor)
        else:
            weights = self.balancing.weigh_losses(batch)
            forward.add_gradients(gradients, factors * weights * batch.loss_weights, penalty_factor)
        gradients.sum_over_devices()
        gradients.add(self.updates.weights, map(summed.get, self.updates.weights))
        return gradients, weights

    def _add_weight_penalties(self, gradients: Gradients, scale: Tensor) -> Tensor:
        if not (weights := self.penalties.weights):
            return self.penalties.total()
        (penalty,), _, pullback = backend.differentiate(
            lambda _: ([self.penalties.total()], None), weights
        )
        gradients.add(weights, pullback([scale], range(len(weights))))
        return penalty

    def _check_gradients(self, gradients: Gradients) -> tuple[Tensor, Tensor]:
        """Whether all are finite, and for each task whether one of its own is not."""
        shared = len(self.objective.terms)
        weights = [weight for weight in self.updates.weights if gradients.get(weight) is not None]
        owners = [shared if o is None else o for o in map(self.sharing.owner, weights)]
        totals = self.engine.sums([ops.zeros(()), *map(gradients.get, weights)])
        by_owner = ops.segment_sum(totals, np.array([shared, *owners], "int32"), shared + 1)
        finite = ops.isfinite(by_owner)
        return ops.all(finite), ~finite[:-1]

    def _show_progress_to_balancer(self, data: Data, batch: Batch, changes: Transaction) -> None:
        balancer = self.balancing.of_losses
        if not (balancer and balancer.needs_losses_after_step):
            return
        # Uncommitted seeds repeat the first pass's dropout, and this pass's changes are dropped.
        with Transaction(), backend.repeatable(self.seed, self.count):
            results = self._start(data, training=True)[0].run(training=True)
        losses = self._summarise(results.measurements)[0].losses
        with changes, balancer.changing_only(batch.active):
            balancer.after_step(batch, ops.where(ops.isfinite(losses), losses, batch.losses))


def _learn_from_rewards(
    layer: LearnsFromRewards, record: Any, batch: Batch, measurements: Measurements
) -> None:
    losses = [measurements[task].losses for task in range(len(batch.outcomes))]
    weights = layer.policy_weights
    _, _, pullback = backend.differentiate(
        lambda _: ([layer.learn(record, batch, losses)], None), weights
    )
    found = Gradients()
    found.add(weights, pullback([ops.ones(())], range(len(weights))))
    found.sum_over_devices()
    layer.descend([backend.dense(found.of(weight)) for weight in weights])

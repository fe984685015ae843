"""The training and test steps, for every backend."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from mtl_keras import devices
from mtl_keras.balancers import Batch
from mtl_keras.ties import by_feature
from mtl_keras.training.backend import backend
from mtl_keras.training.gradients import Gradients
from mtl_keras.training.labels import Packed
from mtl_keras.training.lookups import find_lookups
from mtl_keras.training.objective import Measure
from mtl_keras.training.passes import Inputs, StagedPass, WholePass
from mtl_keras.training.plan import Plan
from mtl_keras.training.running import run
from mtl_keras.training.stacks import Stacks
from mtl_keras.transaction import Transaction
from mtl_keras.types import Tensor


def test_step(plan: Plan, x: Sequence[Tensor], packed: Packed) -> None:
    inputs, fixed_penalties = start(plan, x, packed, training=False)
    _, penalties, measures, _ = inputs.forward(training=False)
    batch, _ = summarise(plan, measures)
    _record(plan, batch, measures, fixed_penalties + penalties, plan.penalties.total())


def train_step(plan: Plan, optimizer: keras.Optimizer, x: Sequence[Tensor], packed: Packed) -> None:
    """Trains on one batch, or leaves everything as it was if the batch turns out to be bad."""
    balancing = plan.balancing
    is_scaled = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    scale = optimizer.scale_loss(ops.ones(()))

    with Transaction() as changes, backend.repeatable(plan.seed, plan.steps):
        inputs, fixed_penalties = start(plan, x, packed, training=True)
        bad_ids = plan.faults.take_out_bad_ids(inputs.values)
        if balancing.needs_task_gradients:
            lookups = (
                [] if balancing.needs_whole_tables else find_lookups(plan.sharing, inputs.values)
            )
            forward: Any = StagedPass(inputs, lookups, plan.structure.graph.has_masks)
        else:
            forward = WholePass(inputs)
        batch, divisors = summarise(plan, forward.measures, scheduled=True)
        gradients, weights = _task_gradients(plan, forward, batch, divisors, scale)
        for step, notes in zip(plan.sharing.learners, forward.notes, strict=True):
            _learn_from_rewards(step.operation, notes, batch, forward.measures)
        sparse = [group for group in plan.penalties.tied if group.makes_zeros]
        pulls = [[gradients.of(kernel) / scale for kernel in group.kernels] for group in sparse]
        before = [by_feature(group.kernels) for group in sparse]
        weight_penalty = _add_weight_penalties(plan, gradients, scale)
        _record(plan, batch, forward.measures, fixed_penalties + forward.penalties, weight_penalty)
        plan.scoreboard.record_weights(weights, batch.active)

    bad_losses = batch.active & ~ops.isfinite(batch.losses)
    too_low = batch.active & balancing.below_bounds(batch.losses)
    bad_ids = [devices.all_sum(ops.cast(flag, "int32")) > 0 for flag in bad_ids]
    sound_batch = ~ops.any(ops.stack([ops.any(bad_losses | too_low), *bad_ids]))
    sound_gradients, blamed = _check_gradients(plan, gradients)
    sound = sound_batch & sound_gradients
    # Under loss scaling an overflow is routine, and the optimizer must see it to lower the scale.
    accepted = sound_batch if is_scaled else sound
    plan.updates.apply(optimizer, gradients, accepted, batch.active)

    balancer = balancing.of_losses
    if balancer and balancer.needs_losses_after_step:
        # Uncommitted seeds repeat the first pass's dropout, and this pass's changes are dropped.
        with Transaction(), backend.repeatable(plan.seed, plan.steps):
            measures = start(plan, x, packed, training=True)[0].forward(training=True)[2]
        losses = summarise(plan, measures)[0].losses
        with changes, balancer.changing_only(batch.active):
            balancer.after_step(batch, ops.where(ops.isfinite(losses), losses, batch.losses))
    with changes:
        for group, old, pull in zip(sparse, before, pulls, strict=True):
            group.make_zeros(old, pull)
    changes.commit(when=sound)
    plan.steps.assign_add(1)
    culprits = ops.where(ops.any(bad_losses), bad_losses, blamed & batch.active & ~accepted)
    plan.faults.record(batch.active, culprits, too_low, bad_ids, ~accepted)


def start(
    plan: Plan, x: Sequence[Tensor], packed: Packed, training: bool
) -> tuple[Inputs, list[Tensor]]:
    """Runs the steps that need no differentiating. Also returns the penalties that they add."""
    values = dict(zip(plan.structure.graph.inputs, x, strict=True))
    penalties = run(plan.sharing.fixed, plan.sharing, values, training, Stacks())
    balancer = plan.balancing.of_losses
    reshape = balancer.example_losses if balancer and training else None
    return Inputs(plan.objective, plan.sharing, values, packed, reshape), penalties


def summarise(
    plan: Plan, measures: Sequence[Measure], scheduled: bool = False
) -> tuple[Batch, Tensor]:
    """The batch across all devices, and what each task's total is divided by."""
    sums = devices.all_sum(
        ops.stack([ops.stack(column) for column in zip(*(m[:3] for m in measures), strict=True)])
    )
    totals, divisors, counts = ops.unstack(sums, 3)
    loss_weights = ops.convert_to_tensor(plan.loss_weights)
    active = (counts > 0) & (loss_weights > 0)
    if scheduled and plan.updates.schedule:
        turn = plan.updates.schedule.task_at(plan.steps.value, plan.names)
        active &= ops.equal(ops.arange(len(measures), dtype="int32"), turn)
    outcomes = [term.outcome(m) for term, m in zip(plan.objective.terms, measures, strict=True)]
    losses = ops.divide_no_nan(totals, divisors)
    return Batch(losses, active, loss_weights, None, outcomes), divisors


def _task_gradients(
    plan: Plan, forward: WholePass | StagedPass, batch: Batch, divisors: Tensor, scale: Tensor
) -> tuple[Gradients, Tensor]:
    """The balanced gradients, with those of `add_loss`, and the tasks' weights."""
    gradients, summed = Gradients(), Gradients()
    factors = ops.where(batch.active, ops.divide_no_nan(scale, divisors), 0.0)
    penalty_factor = scale / devices.replicas()
    if isinstance(forward, StagedPass):
        forward.backward_through_heads(factors)
        summed, weights = plan.balancing.add_gradients(forward, batch, scale, gradients)
        forward.add_penalty_gradients(gradients, penalty_factor)
    else:
        weights = plan.balancing.weigh_losses(batch)
        forward.add_gradients(gradients, factors * weights * batch.loss_weights, penalty_factor)
    gradients.sum_over_devices()
    gradients.merge(summed)
    return gradients, weights


def _learn_from_rewards(layer: Any, notes: Any, batch: Batch, measures: Sequence[Measure]) -> None:
    losses = [measure.losses for measure in measures]
    weights = layer.policy_weights
    _, _, pullback = backend.differentiate(
        lambda _: ([layer.learn(notes, batch, losses)], None), weights
    )
    found = Gradients()
    found.add(weights, pullback([ops.ones(())], range(len(weights))))
    found.sum_over_devices()
    layer.descend([backend.dense(found.of(weight)) for weight in weights])


def _add_weight_penalties(plan: Plan, gradients: Gradients, scale: Tensor) -> Tensor:
    weights = plan.penalties.weights
    (penalty,), _, pullback = backend.differentiate(
        lambda _: ([plan.penalties.total()], None), weights
    )
    gradients.add(weights, pullback([scale], range(len(weights))))
    return penalty


def _check_gradients(plan: Plan, gradients: Gradients) -> tuple[Tensor, Tensor]:
    """Whether all are finite, and for each task whether one of its own is not."""
    count = len(plan.names)
    owners = [count if o is None else o for o in map(plan.sharing.owner, plan.weights)]
    sums = [ops.sum(backend.stored_values(gradients.of(weight))) for weight in plan.weights]
    totals = ops.stack([ops.zeros(()), *(ops.cast(total, "float32") for total in sums)])
    finite = ops.isfinite(ops.segment_sum(totals, np.array([count, *owners], "int32"), count + 1))
    return ops.all(finite), ~finite[:-1]


def _record(
    plan: Plan,
    batch: Batch,
    measures: Sequence[Measure],
    penalties: Sequence[Tensor],
    weight_penalty: Tensor,
) -> None:
    counts = ops.stack([measure.count for measure in measures])
    rows = ops.shape(measures[0].predictions)[0]
    plan.scoreboard.record(
        batch.losses * counts, counts, sum(penalties, weight_penalty), rows, batch.outcomes
    )

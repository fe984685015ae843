"""Applies a loss balancer, a gradient balancer, or both, to a batch's gradients."""

import copy
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from keras import ops

from mtl_keras import balancers, devices
from mtl_keras.balancers import (
    Balancer,
    Batch,
    GradientBalancer,
    GramBalancer,
    LossBalancer,
    float64,
)
from mtl_keras.balancers.jacobian import Products, total_products
from mtl_keras.tasks import Task
from mtl_keras.training.graph.sharing import Sharing, trainable
from mtl_keras.training.step import entrywise
from mtl_keras.training.step.engine import Wanted
from mtl_keras.training.step.gradients import Gradients
from mtl_keras.training.step.passes import StagedPass
from mtl_keras.types import Tensor


class Balancing:
    """The balancers of one compiled model.

    Args:
        identifier: What `compile` got: None, a balancer or its name, or a pair.
        own: Balancers that this model already uses, and whose state carries on.
    """

    def __init__(
        self, identifier: Any, tasks: Sequence[Task], sharing: Sharing, own: Sequence[Balancer] = ()
    ) -> None:
        listed = identifier if isinstance(identifier, list | tuple) else [identifier]
        found = [balancers.get(item) for item in listed if item is not None]
        of_losses = [b for b in found if isinstance(b, LossBalancer)]
        of_gradients = [b for b in found if isinstance(b, GradientBalancer)]
        if found != [*of_losses[:1], *of_gradients[:1]]:
            raise ValueError(
                "`balancer` must be one balancer, or a pair: a loss balancer, then a gradient "
                f"balancer, such as ('imtl_l', 'imtl_g'). Received: {found}."
            )
        self._sharing = sharing
        for balancer in found:
            self._check_suits(balancer)
        sizes = tuple(math.prod(w.shape) for w in sharing.shared_weights)
        self.all = tuple(_bound(balancer, tuple(tasks), sizes, own) for balancer in found)
        self.of_losses = next((b for b in self.all if isinstance(b, LossBalancer)), None)
        self.of_gradients = next((b for b in self.all if isinstance(b, GradientBalancer)), None)
        if not sharing.shared_weights:
            self.of_gradients = None  # The trunk is frozen: each head keeps its own gradient.

    @property
    def needs_task_gradients(self) -> bool:
        wants_norms = self.of_losses and self.of_losses.needs_gradient_norms
        return bool(self._sharing.shared_weights and (self.of_gradients or wants_norms))

    @property
    def wanted(self) -> Wanted:
        balancer = self.of_gradients
        is_gram = isinstance(balancer, GramBalancer)
        if balancer and getattr(balancer, "gradients", None) != "representation":
            return Wanted(self._sharing.shared_weights, only_products=is_gram)
        wants_norms = self.of_losses and self.of_losses.needs_gradient_norms
        return Wanted(self._sharing.last_shared_weights if wants_norms else [])

    @property
    def needs_whole_tables(self) -> bool:
        return bool(self.of_gradients and self.of_gradients.needs_whole_tables)

    def below_bounds(self, losses: Tensor) -> Tensor:
        """Which losses are lower than one of the methods admits."""
        too_low = ops.zeros_like(losses, dtype="bool")
        for balancer in self.all:
            if balancer.needs_positive_losses:
                too_low |= ops.subtract(losses, balancer.lowest_losses) < -1e-6
        return too_low

    def weigh_losses(self, batch: Batch) -> Tensor:
        if self.of_losses is None:
            return ops.ones_like(batch.losses)
        if batch.norms is None and self.of_losses.needs_gradient_norms:
            batch = dataclasses.replace(batch, norms=ops.zeros_like(batch.losses))
        with self.of_losses.changing_only(batch.active):
            return ops.where(batch.active, ops.cast(self.of_losses.weights(batch), "float32"), 0.0)

    def add_gradients(
        self, staged: StagedPass, batch: Batch, scale: Tensor, gradients: Gradients
    ) -> tuple[Gradients, Tensor]:
        """Adds this device's balanced gradients, which like `staged`'s are times `scale`.

        Returns the gradients that are already summed over devices, and the tasks' weights.
        """
        sharing, balancer = self._sharing, self.of_gradients
        unscale = 1 / scale
        if self.of_losses and self.of_losses.needs_gradient_norms:
            matrix = staged.gram_matrix(sharing.last_shared_weights).matrix
            with float64.enabled():
                norms = float64.cast(float64.xp.sqrt(float64.xp.diagonal(matrix)), "float32")
            batch = dataclasses.replace(batch, norms=ops.multiply(norms, unscale))
        weights = self.weigh_losses(batch)
        own = ops.where(batch.active, weights * batch.loss_weights, 0.0)
        direction, rest = Gradients(), trainable(sharing.trunk)
        if balancer:
            batch = dataclasses.replace(batch, losses=batch.losses * weights)
            own = ops.where(batch.active, own * balancer.own_weights(batch), 0.0)
            rest = [weight for weight in rest if not sharing.is_shared(weight)]
            with balancer.changing_only(batch.active):
                if isinstance(balancer, GramBalancer):
                    weights = self._solve(
                        balancer, staged, batch, weights, unscale, gradients, direction
                    )
                else:
                    self._combine(balancer, staged, batch, weights * unscale, unscale, direction)
        staged.add_head_gradients(gradients, own)
        staged.add_trunk_gradients(gradients, own, rest)
        return direction, weights

    def _solve(
        self,
        balancer: GramBalancer,
        staged: StagedPass,
        batch: Batch,
        loss_factors: Tensor,
        unscale: Tensor,
        local: Gradients,
        summed: Gradients,
    ) -> Tensor:
        shared = self._sharing.shared_weights
        is_exact = balancer.gradients == "parameters"
        is_whole = is_exact and balancer.update_every == 1 and len(staged.trunk.stages) == 1
        held = staged.map_blocks(lambda _, block: block, shared) if is_whole else []

        def products() -> Products:
            if is_exact and not held:
                return staged.gram_matrix(shared)
            return total_products(b.products() for b in held or staged.representation_blocks())

        # Devices cannot exchange values inside a condition, so they measure at every step.
        measured = products() if devices.replicas() > 1 else None
        solved = balancer.solve(lambda: measured or products(), batch, loss_factors * unscale)
        with float64.enabled():
            weights = float64.cast(solved, "float32")
        weights = ops.multiply(weights, loss_factors)
        final = weights * batch.loss_weights
        if held:
            rows = [block.weighted_sum(final) for block in held]
            summed.add(shared, map(staged.trunk.gradient, shared, rows, strict=True))
        else:
            staged.add_trunk_gradients(local, final, shared)
        return weights

    def _combine(
        self,
        balancer: GradientBalancer,
        staged: StagedPass,
        batch: Batch,
        factors: Tensor,
        unscale: Tensor,
        summed: Gradients,
    ) -> None:
        shared = self._sharing.shared_weights
        factors = ops.where(batch.active, factors, 0.0)
        if entrywise.suits(balancer):
            found = entrywise.direction(balancer, staged, shared, factors, batch)
        else:
            blocks = staged.map_blocks(lambda _, block: block.columns(factors), shared)
            found = balancer.direction(blocks, batch)
        summed.add(
            shared,
            map(staged.trunk.gradient, shared, (own / unscale for own in found), strict=True),
        )

    def _check_suits(self, balancer: Balancer) -> None:
        name = type(balancer).__name__
        reads_gradients = isinstance(balancer, GradientBalancer) or (
            isinstance(balancer, LossBalancer) and balancer.needs_gradient_norms
        )
        if reads_gradients and self._sharing.shares_nothing:
            raise ValueError(
                f"{name} balances gradients on shared weights, but this model's tasks share none. "
                "Use a model with a shared trunk, or a balancer such as Uncertainty or DWA."
            )
        on_representation = getattr(balancer, "gradients", None) == "representation"
        if on_representation and not self._sharing.has_one_representation:
            raise ValueError(
                f"{name}(gradients='representation') needs one shared representation, but this "
                "model's tasks read different features. Use gradients='parameters'."
            )


def _bound(
    balancer: Balancer, tasks: tuple[Task, ...], sizes: tuple[int, ...], own: Sequence[Balancer]
) -> Balancer:
    if balancer in own and (balancer.tasks, balancer.sizes) == (tasks, sizes):
        return balancer
    if balancer.tasks:
        balancer = copy.copy(balancer)  # Its state belongs to another model.
    balancer.bind(tasks, sizes)
    return balancer

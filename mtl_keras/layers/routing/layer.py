"""The routed stack of blocks."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import keras
from keras import ops

from mtl_keras import checks, devices
from mtl_keras.layers.base import Layer
from mtl_keras.layers.routing.bank import BlockBank
from mtl_keras.layers.routing.router import Decision, Router
from mtl_keras.saving import register
from mtl_keras.transaction import note
from mtl_keras.types import Tensor

if TYPE_CHECKING:  # At run time the balancers import the layers.
    from mtl_keras.balancers.batch import Batch, Outcome

PASS = -1


@register
class Routing(Layer):
    """Sends each example through one block at each depth, as a router chooses.

    Called on `x`, it routes every row for every task and returns a list by task. Called on
    `[x, task_ids]`, it routes each row for its own task and returns one tensor. Training samples
    routes, and inference takes the best. The router learns only inside a `MultiTaskModel`.
    Rosenbaum, Klinger and Riemer 2018, "Routing Networks".

    Args:
        task_names: The tasks, in the order of their ids.
        blocks: For each depth, a layer or model to make `num_blocks` copies of.
        num_blocks: By default, as many as there are tasks.
        repeats: Passes through all of `blocks`; above 1, depths share their blocks.
        allow_pass: Whether a row may skip a depth; by default wherever the shapes allow.
        router: An `mtl.layers.Router`; by default WPL with a table for each task.
    """

    def __init__(
        self,
        task_names: Sequence[str],
        blocks: Sequence[keras.Layer],
        *,
        num_blocks: int | None = None,
        repeats: int = 1,
        allow_pass: bool | None = None,
        router: Router | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not blocks:
            raise ValueError(
                "A routing network needs a block for at least one depth. Received none."
            )
        self.task_names = tuple(task_names)
        self.num_blocks = len(task_names) if num_blocks is None else num_blocks
        self.repeats = checks.whole_number("repeats", repeats, maximum=checks.MOST_LEVELS)
        self.allow_pass = checks.one_of("allow_pass", allow_pass, [None, True, False])
        self.banks = [
            BlockBank(block, self.num_blocks, dtype=self.dtype_policy) for block in blocks
        ]
        self.router = router or Router()
        self.seed, self.generator = seed, keras.random.SeedGenerator(seed)
        self.id_limit = 0

    @property
    def blocks(self) -> list[keras.Layer]:
        return [bank.block for bank in self.banks]

    def build(self, input_shape: Any) -> None:
        has_ids = isinstance(input_shape[0], list | tuple)
        self.id_limit = len(self.task_names) if has_ids else 0
        shape, depths = tuple(input_shape[0] if has_ids else input_shape), []
        for depth, bank in enumerate(list(self.banks) * self.repeats, start=1):
            if not bank.built:
                bank.build([shape, (None,)])
            after = bank.compute_output_shape([shape])
            if (self.allow_pass or self.repeats > 1) and not bank.can_pass:
                need = "PASS" if self.allow_pass else "Sharing blocks across depths"
                raise ValueError(
                    f"{need} needs equal widths, but depth {depth} maps {shape[1:]} to "
                    f"{after[1:]}. Bring the input to that shape first, or drop the option."
                )
            depths.append((shape[-1], bank.can_pass and self.allow_pass is not False))
            shape = after
        self._output_shape = shape
        self.router.prepare(len(self.task_names), self.num_blocks, depths)

    def call(self, inputs: Any, training: bool | None = None, route_of: int | None = None) -> Any:
        x, ids = inputs if self.id_limit else (inputs, None)
        rows, count = ops.shape(x)[0], len(self.task_names)
        if route_of is not None:
            decisions = self._route(x, ops.full((rows,), route_of, "int32"), None, False)[1]
            route = ops.stack([d.actions for d in decisions[self.router.dispatches :]], axis=1)
            return ops.where(route < self.num_blocks, route, PASS)
        if ids is None:
            x, tasks = (
                ops.repeat(x, count, axis=0),
                ops.tile(ops.arange(count, dtype="int32"), [rows]),
            )
        else:
            tasks = ops.clip(ops.cast(ops.ravel(ids), "int32"), 0, count - 1)
        draws = None
        if training and self.trainable:
            draws = devices.uniform_by_row(
                ops.shape(x)[0], len(self.router.policies), self.generator
            )
        x, decisions = self._route(x, tasks, draws, training)
        note(self, (tasks, decisions))
        if ids is not None:
            return x
        return list(ops.unstack(ops.reshape(x, (-1, count, *ops.shape(x)[1:])), count, axis=1))

    def compute_output_spec(
        self, inputs: Any, training: Any = None, route_of: int | None = None
    ) -> Any:
        rows = keras.tree.flatten(inputs)[0].shape[0]
        if route_of is not None:
            return keras.KerasTensor((rows, len(self.banks) * self.repeats), "int32")
        shape = (rows, *self._output_shape[1:])
        outputs = [keras.KerasTensor(shape, self.compute_dtype) for _ in self.task_names]
        return outputs[0] if self.id_limit else outputs

    def routes(self, inputs: Sequence[Tensor], output: int, task: str) -> Tensor:
        """What `model.routes` reads."""
        return self(
            list(inputs) if self.id_limit else inputs[0], route_of=self.task_names.index(task)
        )

    # What the training step uses.

    def learn(self, record: Any, batch: "Batch", losses: Sequence[Tensor]) -> Tensor:
        tasks, decisions = record
        nothing = ops.zeros((ops.shape(losses[0])[0], 2))
        by_name = {
            outcome.task.name: _reward(outcome, loss) * ops.cast(batch.active[index], "float32")
            for index, (outcome, loss) in enumerate(zip(batch.outcomes, losses, strict=True))
        }
        table = ops.stack([by_name.get(name, nothing) for name in self.task_names], axis=1)
        if self.id_limit:
            table = ops.take_along_axis(table, tasks[:, None, None], axis=1)
        rewards, mask = ops.unstack(ops.reshape(table, (-1, 2)), 2, axis=1)
        return self.router.loss(decisions, rewards, mask)

    @property
    def policy_weights(self) -> list[keras.Variable]:
        return self.router.policy_weights

    def end_epoch(self) -> None:
        self.router.end_epoch()

    def descend(self, gradients: Sequence[Tensor]) -> None:
        self.router.descend(gradients)

    def _route(
        self, x: Tensor, tasks: Tensor, draws: Tensor | None, training: bool | None
    ) -> tuple[Tensor, list[Decision]]:
        decisions: list[Decision] = []

        def decide(x: Tensor, agents: Tensor) -> Tensor:
            draw = None if draws is None else draws[:, len(decisions)]
            decisions.append(self.router.decide(len(decisions), x, agents, tasks, draw))
            return decisions[-1].actions

        agents = ops.zeros_like(tasks) if self.router.agents == "single" else tasks
        if self.router.dispatches:
            agents = decide(x, tasks)
        for bank in list(self.banks) * self.repeats:
            x = bank([x, decide(x, agents)], training=training)
        return x, decisions


def _reward(outcome: "Outcome", losses: Tensor) -> Tensor:
    """For each row, the mean of +-1 for a class or of minus the loss; and how much it counts."""

    def by_row(values: Tensor) -> Tensor:
        return (
            ops.sum(values, axis=list(range(1, len(values.shape))))
            if len(values.shape) > 1
            else values
        )

    labels = by_row(outcome.mask)
    earned = (
        (2 * outcome.correct() - 1) * outcome.mask if outcome.task.is_classification else -losses
    )
    weight = ops.minimum(labels, 1.0)
    if outcome.weights is not None:
        weight = ops.divide_no_nan(by_row(outcome.weights * outcome.mask), labels)
    return ops.stack([ops.divide_no_nan(by_row(earned), labels), weight], axis=1)

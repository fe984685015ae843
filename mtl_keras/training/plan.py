"""Everything that `compile` decides and creates."""

import random
import zlib
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from mtl_keras import checks
from mtl_keras.balancers import Balancer
from mtl_keras.training.balancing import Balancing
from mtl_keras.training.faults import Faults
from mtl_keras.training.labels import LabelReader
from mtl_keras.training.objective import Objective
from mtl_keras.training.penalties import WeightPenalties
from mtl_keras.training.scoreboard import Scoreboard
from mtl_keras.training.sharing import Sharing
from mtl_keras.training.structure import Structure
from mtl_keras.training.updates import Updates


class Plan:
    """A plain object: Keras would never let go of a layer or metric held by the model itself.

    Args:
        arguments: Those of `compile`, by name.
        weights: The model's trainable weights.
        previous: The plan that this one replaces.
    """

    def __init__(
        self,
        structure: Structure,
        weights: Sequence[keras.Variable],
        arguments: dict[str, Any],
        previous: "Plan | None",
    ) -> None:
        self.structure, self.arguments = structure, arguments
        self._listed = [task.name for task in structure.tasks]
        losses = checks.by_task("loss", arguments["loss"], self._listed)
        self.objective = Objective(
            structure.graph, structure.outputs, structure.tasks, structure.scales, losses
        )
        self.names = self.objective.names
        if not self.names:
            raise ValueError(
                f"None of the outputs {self._listed} has a loss. Pass `loss=` to `compile`, or "
                "`tasks=` to MultiTaskModel."
            )
        self._shapes = [structure.outputs[name].shape for name in self.names]
        self._first_loss_weights = self.merge_loss_weights(
            arguments["loss_weights"], np.ones(len(self.names), "float32")
        )
        self.loss_weights = keras.Variable(
            self._first_loss_weights, dtype="float32", trainable=False, name="loss_weights"
        )
        self.steps = keras.Variable(0, dtype="int32", trainable=False, name="steps")
        self.epochs = keras.Variable(0, dtype="int32", trainable=False, name="epochs")
        seed = random.getrandbits(31)  # So `keras.utils.set_random_seed` governs it.
        self.seed = keras.Variable(seed, dtype="int32", trainable=False, name="seed")
        self.faults = Faults(self.names, structure.graph)
        self.scoreboard = Scoreboard(
            self.objective.tasks,
            self._shapes,
            structure.tasks,
            arguments["metrics"],
            arguments["weighted_metrics"],
            lambda: keras.ops.convert_to_tensor(self.loss_weights),
        )
        self._kept: Sequence[Balancer] = previous._kept if previous else ()
        self.arrange(weights)

    def arrange(self, weights: Sequence[keras.Variable]) -> None:
        """Works out what depends on which weights are frozen."""
        structure = self.structure
        self.weights = list(weights)
        marked = [structure.graph.value_of(symbol) for symbol in structure.representation]
        self.sharing = Sharing(structure.graph, [t.reads for t in self.objective.terms], marked)
        self.penalties = WeightPenalties(weights, structure.tied)
        self.updates = Updates(
            self.names,
            weights,
            self.sharing,
            self.arguments["task_optimizers"],
            self.arguments["schedule"],
        )
        self.arguments["task_optimizers"] = self.updates.task_optimizers
        self.set_balancer(self.arguments["balancer"])

    def set_balancer(self, identifier: Any) -> None:
        if identifier and self.updates.schedule:
            raise ValueError(
                "A `balancer` weighs tasks within a step, but under a `schedule` each step has "
                "one task. Use one or the other."
            )
        self.balancing = Balancing(identifier, self.objective.tasks, self.sharing, self._kept)
        self._kept = self.balancing.all
        self.arguments["balancer"] = list(self.balancing.all)

    def merge_loss_weights(self, given: Any, current: np.ndarray) -> np.ndarray:
        merged = dict(zip(self.names, current, strict=True))
        for name, weight in checks.by_task("loss_weights", given, self._listed).items():
            merged[name] = checks.number(f"loss_weights[{name!r}]", weight, minimum=0)
        weights = np.array([merged[name] for name in self.names], "float32")
        if not weights.any():
            raise ValueError(f"`loss_weights` leaves no task above 0. Received: {given!r}.")
        return weights

    def label_reader(self, class_weight: Any = None) -> LabelReader:
        structure = self.structure
        return LabelReader(
            self.objective.tasks, self._shapes, structure.tasks, structure.other_tasks, class_weight
        )

    def saved_state(self, optimizer: keras.Optimizer) -> dict[str, Sequence[keras.Variable]]:
        """Groups of variables, named so that they load only into a model compiled alike."""
        fingerprint = zlib.crc32(self._first_loss_weights.tobytes())
        return {
            "steps": [self.steps],
            "epochs": [self.epochs],
            "seed": [self.seed],
            f"loss_weights_{fingerprint:08x}": [self.loss_weights],
            "task_optimizers": self.updates.variables(optimizer),
            **{f"balancer_{type(b).__name__}": b.variables for b in self.balancing.all},
        }

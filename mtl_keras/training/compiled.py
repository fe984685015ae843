"""Everything that `compile` decides and creates."""

import dataclasses
import random
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from mtl_keras import checks
from mtl_keras.balancers import Balancer
from mtl_keras.schedules import Schedule
from mtl_keras.training.data.base import Source
from mtl_keras.training.data.finite import require_finite
from mtl_keras.training.data.labels import LabelReader
from mtl_keras.training.data.reader import Reader
from mtl_keras.training.data.sources import Arrays
from mtl_keras.training.fast.engine import FastEngine
from mtl_keras.training.objective.label_checks import LabelChecks
from mtl_keras.training.objective.logs import Logbook, task_metrics
from mtl_keras.training.objective.objective import Objective, Term
from mtl_keras.training.objective.penalties import WeightPenalties
from mtl_keras.training.step.balancing import Balancing
from mtl_keras.training.step.engine import Engine
from mtl_keras.training.step.faults import Faults, Tally
from mtl_keras.training.step.step import Step
from mtl_keras.training.step.turns import Turns
from mtl_keras.training.step.updates import Updates
from mtl_keras.training.structure import Structure


@dataclasses.dataclass
class Arguments:
    """Those of `compile` that Keras does not keep. Their names are keys of a saved model."""

    loss: Any
    loss_weights: Any
    metrics: Any
    weighted_metrics: Any
    steps_per_execution: int | str
    jit_compile: bool | str
    balancer: Any
    task_optimizers: Mapping[str, Any] | None
    schedule: Schedule | None
    optimize: bool


class Compilation:
    """A plain object: Keras would never let go of a layer or metric held by the model itself.

    Args:
        weights: The model's trainable weights.
        previous: The compilation that this one replaces.

    Attributes:
        xla_pays: Whether a run has been long enough to be worth compiling for.
    """

    xla_pays = False

    def __init__(
        self,
        structure: Structure,
        weights: Sequence[keras.Variable],
        arguments: Arguments,
        previous: Compilation | None,
    ) -> None:
        self.structure, self.arguments = structure, arguments
        self.engine = FastEngine() if arguments.optimize else Engine()
        self._listed = [task.name for task in structure.tasks]
        self.objective = Objective(structure, checks.by_task("loss", arguments.loss, self._listed))
        self.names, terms = self.objective.names, self.objective.terms
        if not self.names:
            raise ValueError(
                f"None of the outputs {self._listed} has a loss. Pass `loss=` to `compile`, or "
                "`tasks=` to MultiTaskModel."
            )
        self._first_loss_weights = self.merge_loss_weights(
            arguments.loss_weights, np.ones(len(self.names), "float32")
        )
        self.loss_weights = keras.Variable(
            self._first_loss_weights, dtype="float32", trainable=False, name="loss_weights"
        )
        self.steps, self.epochs = _counter("steps"), _counter("epochs")
        self.seed = _counter("seed", random.getrandbits(31))  # So `set_random_seed` governs it.
        self.faults = Faults(self.names, structure.graph)
        metrics = task_metrics(
            terms, structure.tasks, arguments.metrics, arguments.weighted_metrics
        )
        self.logbook = Logbook(self.names, metrics, self.engine.scorers(metrics), self.loss_weights)
        self._label_checks = LabelChecks(terms, metrics)
        self._kept: Sequence[Balancer] = previous.balancing.all if previous else ()
        self.arrange(weights)
        self.turns = Turns(arguments.schedule, self.names) if arguments.schedule else None

    @property
    def step(self) -> Step:
        return Step(
            engine=self.engine,
            objective=self.objective,
            sharing=self.sharing,
            penalties=self.penalties,
            balancing=self.balancing,
            updates=self.updates,
            turns=self.turns,
            faults=self.faults,
            logbook=self.logbook,
            loss_weights=self.loss_weights,
            count=self.steps,
            seed=self.seed,
        )

    @property
    def trained_terms(self) -> list[Term]:
        """Those with a loss weight above 0."""
        weights = self.loss_weights.numpy()
        return [term for term in self.objective.terms if weights[term.index] > 0]

    def arrange(self, weights: Sequence[keras.Variable]) -> None:
        """Works out what depends on which weights are frozen."""
        structure, arguments = self.structure, self.arguments
        self.sharing = structure.sharing([term.reads for term in self.objective.terms])
        self.penalties = WeightPenalties(weights, structure.tied)
        self.updates = Updates(
            self.names, weights, self.sharing, arguments.task_optimizers, arguments.schedule
        )
        arguments.task_optimizers = self.updates.task_optimizers
        self.set_balancer(arguments.balancer)

    def set_balancer(self, identifier: Any) -> None:
        if identifier and self.updates.schedule:
            raise ValueError(
                "A `balancer` weighs tasks within a step, but under a `schedule` each step has "
                "one task. Use one or the other."
            )
        self.balancing = Balancing(identifier, self.objective.tasks, self.sharing, self._kept)
        self._kept = self.balancing.all
        self.arguments.balancer = list(self.balancing.all)

    def merge_loss_weights(self, given: Any, current: np.ndarray) -> np.ndarray:
        merged = dict(zip(self.names, current, strict=True))
        for name, weight in checks.by_task("loss_weights", given, self._listed).items():
            merged[name] = checks.number(f"loss_weights[{name!r}]", weight, minimum=0)
        weights = np.array([merged[name] for name in self.names], "float32")
        if not weights.any():
            raise ValueError(f"`loss_weights` leaves no task above 0. Received: {given!r}.")
        return weights

    def refuse_idle_arguments(self) -> None:
        """Refuses an optimizer that would move nothing, and a metric that would not be logged."""
        for name in () if self.updates.schedule else self.updates.task_optimizers:
            if not self.sharing.has_own_weights(self.names.index(name)):
                raise ValueError(
                    f"`task_optimizers` names {name!r}, but every weight behind that task serves "
                    "another task too, so its optimizer would move nothing. Give the task a layer "
                    "of its own. A layer or subclassed model with an output for each task must "
                    "say which weights feed which, with `weights_by_output()`."
                )
        for argument in ("metrics", "weighted_metrics"):
            given = getattr(self.arguments, argument)
            for name in given if isinstance(given, Mapping) else ():
                if given[name] and name not in self.names:
                    raise ValueError(
                        f"`{argument}` names {name!r}, which has no loss and so is not scored. "
                        "Give it a loss, with a loss weight of 0 if it should not train."
                    )

    def reader(self, class_weight: Any = None, in_training: bool = False) -> Reader:
        structure, terms = self.structure, self.objective.terms
        shapes = [term.shape for term in terms]
        labels = LabelReader(
            self.objective.tasks,
            shapes,
            structure.tasks,
            structure.other_tasks,
            structure.seen_labels,
            in_training,
            class_weight,
        )
        return Reader(structure, labels, self._label_checks.padding_inputs, [self._label_checks])

    def require_finite(self, source: Source, argument: str) -> None:
        if isinstance(source, Arrays):
            ends = [term.output.value for term in self.objective.terms]
            require_finite(self.structure.graph, ends, source.x, argument)

    def report_faults(self) -> Tally:
        names = [type(b).__name__ for b in self.balancing.all if b.needs_positive_losses]
        return self.faults.report(" with ".join(names))

    def saved_state(self, optimizer: keras.Optimizer) -> dict[str, Sequence[keras.Variable]]:
        """Groups of variables, named so that they load only into a model compiled alike."""
        fingerprint = zlib.crc32(self._first_loss_weights.tobytes())
        return {
            "steps": [self.steps],
            "epochs": [self.epochs],
            "seed": [self.seed],
            f"loss_weights_{fingerprint:08x}": [self.loss_weights],
            "turns": [self.turns.waiting] if self.turns else [],
            "task_optimizers": self.updates.variables(optimizer),
            **{f"balancer_{type(b).__name__}": b.variables for b in self.balancing.all},
        }


def _counter(name: str, start: int = 0) -> keras.Variable:
    # Not "int32": TensorFlow keeps such variables on the host, out of XLA's reach on a GPU.
    return keras.Variable(start, dtype="int", trainable=False, name=name)

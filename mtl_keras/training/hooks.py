"""What a layer can tell the training code about itself. No base class is needed."""

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import keras
import numpy as np
import pandas as pd

from mtl_keras.balancers import Batch
from mtl_keras.layers.base import Layer
from mtl_keras.types import Tensor


@runtime_checkable
class WeightsByOutput(Protocol):
    def weights_by_output(self) -> Sequence[Sequence[keras.Variable]]:
        """For each output, the weights that it depends on. By default, it depends on all."""


@runtime_checkable
class InputsByOutput(Protocol):
    def inputs_by_output(self) -> Sequence[Sequence[int]]:
        """For each output, the positions of the inputs that it depends on."""


_DOCUMENTED = (WeightsByOutput, InputsByOutput)


@runtime_checkable
class PassesFirstInput(Protocol):
    """Returns its first input's values, so the logits behind that input are its own."""

    passes_first_input: bool


@runtime_checkable
class RowFilter(Protocol):
    """Takes `[predictions, task_ids]`, and leaves out other tasks' rows."""

    def own_rows(self, task_ids: Tensor) -> Tensor: ...


@runtime_checkable
class TakesIds(Protocol):
    """Its last input holds ids below `id_limit`, unless that is 0."""

    id_limit: int


@runtime_checkable
class LearnsFromRewards(Protocol):
    """Passes a record of each call to `transaction.note`, and learns from how the rows fared."""

    @property
    def policy_weights(self) -> list[keras.Variable]: ...

    def learn(self, record: Any, batch: Batch, losses: Sequence[Tensor]) -> Tensor:
        """Returns the loss for `policy_weights`, given each task's loss on each entry."""

    def descend(self, gradients: Sequence[Tensor]) -> None: ...

    def end_epoch(self) -> None: ...


@runtime_checkable
class ReadsTables(Protocol):
    def read_table(self, frame: pd.DataFrame) -> dict[str, np.ndarray]:
        """Some of the model's inputs, by name. They may hold NaN."""

    def raw_columns(self) -> Any:
        """The same in TensorFlow operations, for a SavedModel."""

    def list_columns(self) -> list[dict[str, Any]]:
        """The rows of `model.columns`."""

    def fingerprints(self) -> dict[str, str]:
        """For each column, a digest of its encoding."""


@runtime_checkable
class HasGates(Protocol):
    def gates(self, inputs: Sequence[Tensor], output: int, task: str) -> Tensor:
        """From the call's symbolic inputs, the experts' weights behind one output."""


@runtime_checkable
class HasRoutes(Protocol):
    def routes(self, inputs: Sequence[Tensor], output: int, task: str) -> Tensor:
        """From the call's symbolic inputs, the blocks that a task runs."""


def find[H](layer: object, hook: type[H]) -> H | None:
    """The layer, if it has this hook.

    Only the documented hooks are looked for on users' layers, since there a method such as `learn`
    means something else.
    """
    may_have = isinstance(layer, Layer) or hook in _DOCUMENTED
    return layer if may_have and isinstance(layer, hook) else None

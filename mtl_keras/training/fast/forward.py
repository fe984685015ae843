"""A forward pass that runs like layers as one, and measures like tasks as one."""

from collections.abc import Mapping, Sequence

from mtl_keras.training.fast import dropout, layers, losses
from mtl_keras.training.fast.grouping import Grouping
from mtl_keras.training.fast.stacks import Stacks
from mtl_keras.training.graph.executor import Read, Values
from mtl_keras.training.graph.graph import Call
from mtl_keras.training.objective.measurements import Measurements
from mtl_keras.training.objective.measuring import Operands
from mtl_keras.training.objective.objective import Term
from mtl_keras.training.step.engine import Forward, Reshape
from mtl_keras.types import Tensor


class FusedForward(Forward):
    def __init__(self, grouping: Grouping, copies: Sequence[tuple[Tensor, Tensor]]) -> None:
        self._grouping, self._stacks = grouping, Stacks(copies)

    def run_calls(self, calls: Sequence[Call], values: Values, training: bool, read: Read) -> None:
        for group in self._grouping.groups(calls):
            if len(group) == 1:
                super().run_calls([dropout.substitute(group[0])], values, training, read)
            else:
                values.update(self._run_as_one(group, read, training))

    def measure(
        self, operands: Mapping[Term, Operands], reshape: Reshape | None
    ) -> tuple[Tensor, Measurements]:
        return losses.measure_alike(operands, reshape, self._stacks)

    def _run_as_one(self, calls: Sequence[Call], read: Read, training: bool) -> Values:
        training = training if calls[0].training is None else calls[0].training
        alike = [call.operation for call in calls]
        inputs = [read(call, call.inputs[0]) for call in calls]
        if layers.is_mixture(calls[0]):
            experts = [read(call, call.inputs[1]) for call in calls]
            outputs = logits = layers.mix_together(inputs, experts, self._stacks)
        else:
            outputs, logits = layers.run_together(alike, inputs, training, self._stacks)
        parts = zip(calls, self._stacks.split(outputs, len(calls)), strict=True)
        results = {call.outputs[0]: part for call, part in parts}
        if any(call.logits for call in calls):
            parts = zip(calls, self._stacks.split(logits, len(calls)), strict=True)
            results |= {call.logits[0]: part for call, part in parts if call.logits}
        return results

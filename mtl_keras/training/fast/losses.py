"""Measures like tasks as one, on tensors with a first axis of tasks."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

from keras import ops

from mtl_keras.saving import is_known
from mtl_keras.training.fast.stacks import Stacks, layout, task_key
from mtl_keras.training.objective.measurements import Measurements, in_order
from mtl_keras.training.objective.measuring import Measurement, Operands, measure
from mtl_keras.training.objective.objective import Term
from mtl_keras.training.step.engine import Reshape
from mtl_keras.types import Tensor


def measure_alike(
    operands: Mapping[Term, Operands], reshape: Reshape | None, stacks: Stacks
) -> tuple[Tensor, Measurements]:
    groups: dict[object, list[Term]] = defaultdict(list)
    for term, own in operands.items():
        groups[fusion_key(term, own) or term].append(term)
    found = [
        _measure_as_one({term: operands[term] for term in (first, *others)}, reshape, stacks)
        if others
        else measure(first, operands[first], reshape and partial(reshape, first.task))
        for first, *others in groups.values()
    ]
    totals, parts = zip(*found, strict=True)
    indices = [tuple(term.index for term in terms) for terms in groups.values()]
    return in_order(indices, totals), Measurements(indices, parts)


def fusion_key(term: Term, operands: Operands) -> object:
    """Equal for tasks that can be stacked; None for one that cannot."""
    if term.chain or not (term.has_kind and term.loss.is_known and is_known(term.task)):
        return None
    config = {} if term.loss.is_own else term.loss.source.get_config() | {"name": None}
    shapes = layout(operands)
    if shapes is None or config.get("axis", -1) != -1:
        return None
    return task_key(term.task), type(term.loss.source), repr(config), shapes


def _measure_as_one(
    operands: Mapping[Term, Operands], reshape: Reshape | None, stacks: Stacks
) -> tuple[Tensor, Measurement]:
    terms, count = list(operands), len(operands)

    def join(parts: Sequence[Tensor | None]) -> Tensor | None:
        return None if parts[0] is None else stacks.join(parts)

    def reshape_each(losses: Tensor) -> Tensor:
        assert reshape
        parts = zip(terms, stacks.split(losses, count), strict=True)
        return join([reshape(term.task, own) for term, own in parts])

    def total(values: Tensor) -> Tensor:
        return ops.sum(values, list(range(1, len(values.shape))))

    joined = Operands(*map(join, zip(*operands.values(), strict=True)))
    if terms[0].scale:
        shape = (count, *[1] * (len(joined.predictions.shape) - 2), -1)
        joined = joined._replace(
            mean=ops.reshape(joined.mean, shape), std=ops.reshape(joined.std, shape)
        )
    return measure(terms[0], joined, reshape and reshape_each, total)

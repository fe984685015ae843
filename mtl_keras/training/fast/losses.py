"""Measures like tasks as one, on tensors with a first axis of tasks."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

from keras import ops

from mtl_keras.training.fast.stacks import Stacks, layout
from mtl_keras.training.objective.measuring import Measurement, Operands, measure
from mtl_keras.training.objective.objective import Term
from mtl_keras.training.step.engine import Reshape
from mtl_keras.types import Tensor


def measure_alike(
    operands: Mapping[Term, Operands], reshape: Reshape | None, stacks: Stacks
) -> tuple[Tensor, list[Measurement]]:
    groups: dict[object, list[Term]] = defaultdict(list)
    for term, own in operands.items():
        groups[fusion_key(term, own) or term].append(term)
    found: dict[Term, tuple[Tensor, Measurement]] = {}
    for first, *others in groups.values():
        if others:
            found |= _measure_as_one({t: operands[t] for t in (first, *others)}, reshape, stacks)
        else:
            found[first] = measure(first, operands[first], reshape and partial(reshape, first.task))
    return stacks.join([found[term][0] for term in operands]), [found[t][1] for t in operands]


def fusion_key(term: Term, operands: Operands) -> object:
    """Equal for tasks that can be stacked; None for one that cannot."""
    if term.chain or term.task.kind == "custom" or not term.loss.is_known:
        return None
    config = term.loss.source.get_config() | {"name": None}
    shapes = layout(operands)
    if shapes is None or config.get("axis", -1) != -1:
        return None
    return term.task.kind, term.task.units, type(term.loss.source), repr(config), shapes


def _measure_as_one(
    operands: Mapping[Term, Operands], reshape: Reshape | None, stacks: Stacks
) -> dict[Term, tuple[Tensor, Measurement]]:
    terms, count = list(operands), len(operands)

    def join(parts: Sequence[Tensor | None]) -> Tensor | None:
        return None if parts[0] is None else stacks.join(parts)

    def split(stacked: Tensor | None) -> list[Tensor | None]:
        return [None] * count if stacked is None else stacks.split(stacked, count)

    def reshape_each(losses: Tensor) -> Tensor:
        assert reshape
        return join([reshape(t.task, own) for t, own in zip(terms, split(losses), strict=True)])

    def total(values: Tensor) -> Tensor:
        return ops.sum(values, list(range(1, len(values.shape))))

    joined = Operands(*map(join, zip(*operands.values(), strict=True)))
    if terms[0].scale:
        shape = (count, *[1] * (len(joined.predictions.shape) - 2), -1)
        joined = joined._replace(
            mean=ops.reshape(joined.mean, shape), std=ops.reshape(joined.std, shape)
        )
    totals, measured = measure(terms[0], joined, reshape and reshape_each, total)
    parts = zip(terms, split(totals), *map(split, measured), strict=True)
    return {term: (own, Measurement(*fields)) for term, own, *fields in parts}

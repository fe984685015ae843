"""Each task's loss over its labelled entries. Like tasks are stacked and measured as one."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from keras import ops

from mtl_keras import devices
from mtl_keras.tasks import Task
from mtl_keras.training.graph import Value
from mtl_keras.training.labels import Packed, labels_of, weights_of
from mtl_keras.training.masks import mask_of
from mtl_keras.training.objective import Measure, Objective, Term, align
from mtl_keras.training.stacks import Stacks, is_fixed
from mtl_keras.types import Tensor

Reshape = Callable[[Task, Tensor], Tensor] | None


@dataclasses.dataclass
class _Given:
    """The tensors that one task's loss is computed from, or those of like tasks, stacked."""

    predictions: Tensor
    raw: Tensor | None
    labels: Tensor
    weights: Tensor | None
    padding: Tensor | None


def measure(
    objective: Objective,
    read: Callable[[int, Value], Tensor],
    packed: Packed,
    reshape: Reshape,
    stacks: Stacks,
) -> tuple[Tensor, list[Measure]]:
    """Returns the sums to train on, which `reshape` may alter, and the plain measurements."""
    terms = objective.terms
    packed = _with_columns_apart(packed, len(terms), stacks)
    given = [_gather(t, partial(read, t.index), packed, objective.has_masks) for t in terms]
    groups: dict[object, list[Term]] = defaultdict(list)
    for term in terms:
        groups[_kinship(term, given[term.index]) or term.index].append(term)
    found: dict[int, tuple[Tensor, Measure]] = {}
    for group in groups.values():
        like = _Like(group, stacks)
        fields = zip(*(vars(given[term.index]).values() for term in group), strict=True)
        joined = _Given(*map(like.join, fields))
        total, measured = _measure(like, joined, partial(read, group[0].index), packed, reshape)
        parts = zip(group, like.split(total), *map(like.split, measured), strict=True)
        found |= {term.index: (own, Measure(*rest)) for term, own, *rest in parts}
    totals, measures = zip(*(found[term.index] for term in terms), strict=True)
    return stacks.join(totals), list(measures)


@dataclasses.dataclass
class _Like:
    """Tasks measured as one. A lone task's tensors get no first axis: its loss may be a user's."""

    terms: Sequence[Term]
    stacks: Stacks

    @property
    def is_lone(self) -> bool:
        return len(self.terms) == 1

    def join(self, parts: Sequence[Tensor | None]) -> Tensor | None:
        return parts[0] if self.is_lone or parts[0] is None else self.stacks.join(parts)

    def split(self, joined: Tensor | None) -> list[Tensor | None]:
        count = len(self.terms)
        return (
            [joined] * count if self.is_lone or joined is None else self.stacks.split(joined, count)
        )

    def sum(self, values: Tensor) -> Tensor:
        return ops.sum(values, None if self.is_lone else list(range(1, len(values.shape))))

    def scale(self, name: str, rank: int) -> Tensor:
        """The targets' "mean" or "std", shaped to broadcast against them."""
        joined = self.join([getattr(term.scale, name).value for term in self.terms])
        return (
            joined
            if self.is_lone
            else ops.reshape(joined, (len(self.terms), *[1] * (rank - 2), -1))
        )


def _with_columns_apart(packed: Packed, count: int, stacks: Stacks) -> Packed:
    """Splits all the tasks' columns at once, instead of slicing them one by one."""
    columns = {
        f"{prefix}{index}": column
        for key, prefix in (("labels", "y"), ("weights", "w"))
        if key in packed
        for index, column in enumerate(stacks.split(ops.transpose(packed[key]), count))
    }
    return columns | packed


def _gather(term: Term, read: Callable[[Value], Tensor], packed: Packed, has_masks: bool) -> _Given:
    padding = mask_of(read(term.output)) if has_masks else None
    if term.row_filter:
        own = term.row_filter.operation.own_rows(read(term.row_filter.inputs[1]))
        padding = own if padding is None else padding & align(own, padding, ops.all)
    raw = read(term.raw) if term.raw else None
    labels, weights = labels_of(packed, term.index), weights_of(packed, term.index)
    return _Given(read(term.output), raw, labels, weights, padding)


def _kinship(term: Term, given: _Given) -> object:
    """Equal for tasks that can be stacked; None for one that cannot."""
    tensors = vars(given).values()
    if term.chain or term.task.kind == "custom" or term.loss.settings is None:
        return None
    if not all(tensor is None or is_fixed(tensor.shape) for tensor in tensors):
        return None
    layout = tuple(None if t is None else (tuple(t.shape)[1:], str(t.dtype)) for t in tensors)
    return term.task.kind, term.task.units, term.loss.settings, term.scale is None, layout


def _measure(
    like: _Like, given: _Given, read: Callable[[Value], Tensor], packed: Packed, reshape: Reshape
) -> tuple[Tensor, Measure]:
    term = like.terms[0]
    task, predictions = term.task, ops.cast(given.predictions, "float32")
    labels, mask = _clean(task, given.labels, predictions, given.padding)
    outputs = ops.cast(given.raw, "float32") if term.raw else predictions
    targets, counted = labels, mask

    if term.scale:
        mean, std = (like.scale(name, len(labels.shape)) for name in ("mean", "std"))
        targets = (labels - mean) / std * mask
        outputs = outputs if term.raw else (outputs - mean) / std
    elif term.chain:
        targets, counted, outputs = _entire_space(term, outputs, read, packed, given.padding)
    elif task.kind == "multiclass" and len(labels.shape) == len(outputs.shape):
        labels = ops.cast(ops.argmax(labels, axis=-1), "int32")
    elif task.kind == "multiclass":
        labels = ops.cast(labels, "int32")
        targets = ops.one_hot(labels, task.units) if term.loss.wants_one_hot else labels

    losses = ops.cast(term.loss(targets, outputs), "float32")
    if len(losses.shape) == 0:
        raise ValueError(
            f"The loss of task {task.name!r} returns one number for the whole batch. Return "
            "one for each row (average over axis=-1 only), so that labels can be missing."
        )
    counted = align(counted, losses, ops.min)
    losses = ops.where(counted > 0, losses, 0.0)
    counted = ops.broadcast_to(counted, ops.shape(losses))
    weights = given.weights
    factors = counted if weights is None else counted * align(weights, losses, ops.mean)
    total, count = like.sum(losses * factors), like.sum(counted)
    divisor = count
    if term.loss.reduction == "mean_with_sample_weight":
        divisor = like.sum(factors)
    elif term.loss.reduction == "sum":
        divisor = ops.ones_like(count) / devices.replicas()
    weights = None if weights is None else align(weights, mask, ops.mean)
    measured = Measure(total, divisor, count, losses, labels, predictions, mask, weights)
    if reshape:
        pairs = zip(like.terms, like.split(losses), strict=True)
        total = like.sum(like.join([reshape(t.task, own) for t, own in pairs]) * factors)
    return total, measured


def _clean(
    task: Task, labels: Tensor, predictions: Tensor, padding: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Labels with 0 for the missing ones, since a NaN would poison the gradient, and a mask."""
    if task.kind not in ("multiclass", "custom"):
        labels = align(labels, predictions, ops.sum)
    present = ops.logical_not(ops.isnan(ops.cast(labels, "float32")))
    if padding is not None:
        present = ops.logical_and(present, align(padding, labels, ops.all))
    labels = ops.where(present, labels, ops.zeros_like(labels))
    if task.kind == "multiclass" and len(labels.shape) == len(predictions.shape):
        present = ops.all(present, axis=-1)
    return labels, ops.cast(present, "float32")


def _entire_space(
    term: Term,
    logits: Tensor,
    read: Callable[[Value], Tensor],
    packed: Packed,
    padding: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Labels, mask and logits of "this and all that it is given happened"."""
    labels = align(labels_of(packed, term.index), logits, ops.sum)
    for link in term.chain:
        assert link.raw
        earlier = align(labels_of(packed, link.index), logits, ops.sum)
        labels = ops.where(ops.equal(earlier, 0), 0.0, labels)
        other = ops.cast(read(link.raw), "float32")
        # The logit of sigmoid(a) sigmoid(b).
        logits = -ops.logsumexp(ops.stack([-logits, -other, -logits - other]), axis=0)
    return *_clean(term.task, labels, logits, padding), logits

"""One task's loss on a batch, over its labelled entries."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from keras import ops

from mtl_keras import devices
from mtl_keras.balancers.batch import Outcome
from mtl_keras.training.graph.graph import Value
from mtl_keras.training.objective.objective import Term
from mtl_keras.types import Shape, Tensor

TRIAL_ROWS = 23  # Unlikely to be the length of another axis too.


class Operands(NamedTuple):
    """The tensors that a task's loss is computed from.

    Attributes:
        raw: Where the graph has them: logits, a head's parameters, or standardised predictions.
        labels: With NaN for "no label".
        joint_labels: For an entire-space task, those of "this and all that it is given".
        counted: True for the rows or positions that are the task's own, and not padding.
        mean: With `std`, a standardised target's statistics.
    """

    predictions: Tensor
    raw: Tensor | None
    labels: Tensor
    joint_labels: Tensor | None
    weights: Tensor | None
    counted: Tensor | None
    mean: Tensor | None
    std: Tensor | None


class Measurement(NamedTuple):
    """What one task did on a batch. Only tensors, so that it can leave a differentiated function.

    Attributes:
        total: The weighted sum of the losses, which is divided by `divisor`.
        count: The number of labelled entries.
        losses: The unweighted loss of each entry, 0 where there is no label.
        labels: As given, with 0 for the missing ones.
        mask: 1.0 where there is a label. It has no axis of classes, or of a vector's parts.
    """

    total: Tensor
    divisor: Tensor
    count: Tensor
    losses: Tensor
    labels: Tensor
    predictions: Tensor
    mask: Tensor
    weights: Tensor | None

    @property
    def is_one_hot(self) -> bool:
        return len(self.labels.shape) > len(self.mask.shape)

    @property
    def class_ids(self) -> Tensor:
        return ops.cast(
            ops.argmax(self.labels, axis=-1) if self.is_one_hot else self.labels, "int32"
        )

    def counted(self, weighted: bool) -> Tensor:
        """What each label counts for: 0 if it is missing, else 1 or its weight."""
        return self.mask * self.weights if weighted and self.weights is not None else self.mask


def gather(
    term: Term,
    read: Callable[[Value], Tensor],
    labels: Mapping[str, Tensor],
    weights: Mapping[str, Tensor],
) -> Operands:
    name = term.task.name
    raw, joint_labels = read(term.raw) if term.raw else None, None
    if term.chain:
        raw, joint_labels = _entire_space(term, raw, read, labels)
    mean, std = (term.scale.mean.value, term.scale.std.value) if term.scale else (None, None)
    predictions, counted = term.output.predictions(read), term.output.counted(read)
    return Operands(
        predictions, raw, labels[name], joint_labels, weights.get(name), counted, mean, std
    )


def measure(
    term: Term,
    given: Operands,
    reshape: Callable[[Tensor], Tensor] | None = None,
    total: Callable[[Tensor], Tensor] = ops.sum,
) -> tuple[Tensor, Measurement]:
    """Returns the sum to train on, and the measurement.

    Args:
        reshape: A balancer's change to each entry's loss, which only the sum to train on gets.
        total: Adds up the entries.
    """
    predictions = ops.cast(given.predictions, "float32")
    labels, mask = _clean(term, given.labels, predictions, given.counted)
    outputs = predictions if given.raw is None else ops.cast(given.raw, "float32")
    targets, counted = labels, mask
    if term.scale:
        targets = (labels - given.mean) / given.std * align(mask, labels, ops.min)
        outputs = outputs if term.raw else (outputs - given.mean) / given.std
    elif term.chain:
        targets, counted = _clean(term, given.joint_labels, outputs, given.counted)
    if term.loss.is_own:
        # Whatever the loss makes of a label of 0, no NaN then reaches the gradient.
        is_labelled = mask if len(mask.shape) < len(outputs.shape) else ops.max(mask, axis=-1)
        outputs = ops.where(is_labelled[..., None] > 0, outputs, 0.0)
    losses = _entry_losses(term, targets, outputs)
    if term.task.label_units and len(losses.shape) > len(mask.shape):
        losses = ops.mean(losses, axis=-1)  # A vector is one label.

    is_for_whole_batch = not _has_rows(term, losses, targets, outputs)
    _check_can_leave_out(term, given.counted, 0 if is_for_whole_batch else len(losses.shape))
    if is_for_whole_batch:
        # As in Keras, every entry bears the batch's loss.
        is_summed = term.loss.reduction == "sum"
        losses = ops.ones_like(counted) * (ops.sum(losses) if is_summed else ops.mean(losses))
    counted = ops.broadcast_to(align(counted, losses, ops.min), ops.shape(losses))
    losses = ops.where(counted > 0, losses, 0.0)
    weights = given.weights
    factors = counted if weights is None else counted * align(weights, losses, ops.mean)

    count = divisor = total(counted)
    if term.loss.reduction == "mean_with_sample_weight":
        divisor = total(factors)
    elif term.loss.reduction in ("sum", "none", None) and not is_for_whole_batch:
        # Keras sums over the rows, but its elementwise losses average over the units.
        is_by_unit = term.loss.elementwise and not term.task.label_units
        units = ops.cast(ops.shape(losses)[-1], "float32") if is_by_unit else 1.0
        divisor = ops.ones_like(count) * units / devices.replicas()
    weights = None if weights is None else align(weights, mask, ops.mean)
    plain = total(losses * factors)
    measurement = Measurement(plain, divisor, count, losses, labels, predictions, mask, weights)
    return (total(reshape(losses) * factors) if reshape else plain), measurement


def _entry_losses(term: Term, targets: Tensor, outputs: Tensor) -> Tensor:
    if term.task.has_class_ids and len(targets.shape) < len(outputs.shape):
        targets = ops.cast(targets, "int32")
        targets = ops.one_hot(targets, term.task.units) if term.loss.wants_one_hot else targets
    losses = ops.cast(term.loss(targets, outputs), "float32")
    if term.loss.is_own and len(losses.shape) < len(outputs.shape) - 1:
        term.task.refuse(
            f"has a `loss` that returns the shape {tuple(losses.shape)}",
            "Return a value for each label, and reduce over the last axis only.",
        )
    return losses


def loss_rank(term: Term, labels: Shape) -> int:
    """Tries the loss on labels of this shape. Returns how many of their first axes it keeps."""
    rows = (TRIAL_ROWS, *(size or 3 for size in labels[1:]))
    sizes = [*rows, *[1] * len(term.shape)]
    outputs = (TRIAL_ROWS, *(size or sizes[axis] for axis, size in enumerate(term.shape) if axis))
    losses = _entry_losses(term, ops.zeros(rows, "float32"), ops.full(outputs, 0.5, "float32"))
    return len(losses.shape) if tuple(losses.shape)[:1] == (TRIAL_ROWS,) else 0


def _has_rows(term: Term, losses: Tensor, targets: Tensor, outputs: Tensor) -> bool:
    """Whether there are losses for each row, and not only for the batch as a whole."""
    if term.loss.is_known or len(losses.shape) == 0:
        return len(losses.shape) > 0
    if losses.shape[0] is None:
        return loss_rank(term, tuple(targets.shape)) > 0
    return losses.shape[0] in (targets.shape[0], outputs.shape[0])


def probabilities(term: Term, predictions: Tensor) -> Tensor:
    """The predictions, after the sigmoid or softmax that a model of logits leaves out."""
    activation = term.missing_activation
    return getattr(ops, activation)(predictions) if activation else predictions


def outcome(term: Term, measured: Measurement) -> Outcome:
    """The measurement as a balancer sees it."""
    labels = measured.class_ids if term.task.has_class_ids else measured.labels
    predictions = probabilities(term, measured.predictions)
    deviation = term.scale.std.value if term.scale else None
    mask, weights, losses = measured.mask, measured.weights, measured.losses
    return Outcome(term.task, labels, predictions, mask, weights, deviation, losses)


def align(values: Tensor, like: Tensor, reduce: Callable[..., Tensor]) -> Tensor:
    """Gives `values` the rank of `like`, by adding last axes or reducing them."""
    while len(values.shape) > len(like.shape):
        values = reduce(values, axis=-1)
    while len(values.shape) < len(like.shape):
        values = values[..., None]
    return values


def _clean(
    term: Term, labels: Tensor, predictions: Tensor, counted: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Labels with 0 for the missing ones, since a NaN would poison the gradient, and a mask."""
    if term.has_kind and not term.task.has_class_ids:
        labels = align(labels, predictions, ops.sum)
    present = ops.logical_not(ops.isnan(labels))
    given = present
    if counted is not None:
        present = ops.logical_and(present, align(counted, labels, ops.all))
    # As in Keras, the loss of an undeclared task sees the labels of the padding too.
    labels = ops.where(present if term.has_kind else given, labels, 0.0)
    if term.task.has_vectors(labels.shape, predictions.shape):
        present = ops.all(present, axis=-1)
    return labels, ops.cast(present, "float32")


def _check_can_leave_out(term: Term, counted: Tensor | None, rank: int) -> None:
    """Refuses a loss whose values, of this rank, each mix entries that count with others."""
    if counted is None or rank >= len(counted.shape):
        return
    if term.output.row_filter or rank > 0:
        unwanted = "other tasks' rows" if term.output.row_filter else "padding"
        raise ValueError(
            f"The loss of task {term.task.name!r} returns too few values to leave out {unwanted}. "
            "Return one for each label (average over axis=-1 only)."
        )


def _entire_space(
    term: Term, logits: Tensor, read: Callable[[Value], Tensor], labels: Mapping[str, Tensor]
) -> tuple[Tensor, Tensor]:
    """The logits and labels of "this and all that it is given happened"."""
    logits = ops.cast(logits, "float32")
    joint = align(labels[term.task.name], logits, ops.sum)
    for link in term.chain:
        assert link.raw
        earlier = align(labels[link.task.name], logits, ops.sum)
        joint = ops.where(ops.equal(earlier, 0), 0.0, joint)
        other = ops.cast(read(link.raw), "float32")
        # The logit of sigmoid(a) sigmoid(b).
        logits = -ops.logsumexp(ops.stack([-logits, -other, -logits - other]), axis=0)
    return logits, joint

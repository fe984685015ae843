"""Runs a graph's steps on tensors."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from keras import ops

from mtl_keras.training import bundles
from mtl_keras.training.graph import Step, Value
from mtl_keras.training.sharing import Sharing
from mtl_keras.training.stacks import Stacks
from mtl_keras.transaction import Transaction
from mtl_keras.types import Tensor


def run(
    steps: Sequence[Step],
    sharing: Sharing,
    values: dict[Value, Tensor],
    training: bool,
    stacks: Stacks,
    read: Callable[[Step, Value], Tensor] | None = None,
) -> list[Tensor]:
    """Runs `steps`, adding their results to `values`. Returns the penalties that layers added."""
    penalties = []
    with Transaction() as scope:
        for bundle in _bundled(steps, values):
            # In the tasks' order, a stack can go on to the losses as it is.
            bundle.sort(key=lambda step: sharing.head_owner(step) or 0)
            inputs = [[read(s, v) if read else values[v] for v in s.inputs] for s in bundle]
            if len(bundle) > 1:
                values.update(_run_bundle(bundle, inputs, training, stacks))
                continue
            (step,) = bundle
            values.update(step.run(inputs[0], training))
            if step.notes:
                values[step.notes] = scope.notes.pop()
            # A layer that is called again drops its earlier penalties from the scope.
            penalties += [ops.sum(ops.cast(p, "float32")) for p in scope.losses]
            scope.losses.clear()
    scope.commit()
    return penalties


def _bundled(steps: Sequence[Step], values: Mapping[Value, Tensor]) -> Iterator[list[Step]]:
    """The steps in order, each with those later ones of its kin whose inputs are there by then."""
    # A layer with state that is called twice must see its calls in order.
    calls = Counter(id(w) for step in steps for w in step.weights if not w.trainable)
    waiting: dict[object, list[Step]] = defaultdict(list)
    keys: dict[Step, object] = {}
    for step in steps:
        is_free = step.is_plain_call and all(calls[id(w)] < 2 for w in step.weights)
        kinship = is_free and bundles.kinship(step.operation, step.inputs[0].symbol)
        keys[step] = (kinship, step.training, step.inputs[0].row_makers) if kinship else step
        waiting[keys[step]].append(step)
    for step in steps:
        kin = waiting[keys[step]]
        if step in kin:
            ready = dict.fromkeys(s for s in kin if all(value in values for value in s.inputs))
            kin[:] = [s for s in kin if s not in ready]
            yield list(ready)


def _run_bundle(
    steps: Sequence[Step], inputs: Sequence[Sequence[Tensor]], training: bool, stacks: Stacks
) -> dict[Value, Tensor]:
    training = training if steps[0].training is None else steps[0].training
    layers = [step.operation for step in steps]
    outputs, logits = bundles.run_together(layers, [x for (x,) in inputs], training, stacks)
    results = dict(
        zip((s.outputs[0] for s in steps), stacks.split(outputs, len(steps)), strict=True)
    )
    if any(step.logits for step in steps):
        pairs = zip(steps, stacks.split(logits, len(steps)), strict=True)
        results |= {step.logits: part for step, part in pairs if step.logits}
    return results

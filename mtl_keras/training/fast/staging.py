"""Cuts the trunk into stages, so that a balancer never holds every task's whole gradient."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

import keras

from mtl_keras import devices, keras_internals
from mtl_keras.balancers.jacobian import EXACT_COLUMNS
from mtl_keras.saving import is_known
from mtl_keras.training.fast import dense
from mtl_keras.training.fast.embeddings import SparseStage, large_tables
from mtl_keras.training.fast.rows import entries
from mtl_keras.training.graph.executor import Values
from mtl_keras.training.graph.graph import Call
from mtl_keras.training.graph.sharing import Sharing, trainable
from mtl_keras.training.step.engine import Wanted
from mtl_keras.training.step.stage import Stage

_MOST_ENTRIES_HELD = 2**24
# Costs are counted in multiplications a step. These were chosen by timing on a CPU.
_LEAST_SAVING = 2e7
_COST_OF_AN_ENTRY = 40  # To write it, and to read it again.
_COST_IN_ONE_PRODUCT = 0.7  # Against that in a product for each task.

Plan = list[tuple[type[Stage], list[Call]]]


class Staging:
    """Chooses by shape, for each layer, how the tasks' gradients of `wanted` are found."""

    def __init__(self, sharing: Sharing, wanted: Wanted) -> None:
        self._sharing, self._tasks = sharing, sharing.num_tasks
        self._wanted, self._uses = set(map(id, wanted.weights)), sharing.graph.weight_uses()
        self._only_products = wanted.only_products
        self._calls_of: dict[keras.Layer, list[Call]] = defaultdict(list)
        for call in sharing.trunk:
            self._calls_of[call.operation].append(call)
        self._measured = [c for c in sharing.trunk if any(id(w) in self._wanted for w in c.weights)]
        self._plans: dict[object, Plan] = {}

    def stages(self, values: Values) -> list[Stage]:
        # Each device has other rows of a table, and all devices must follow one plan.
        is_alone = devices.replicas() == 1
        tables = large_tables(self._sharing, self._measured, values) if is_alone else []
        lookups = [call for calls in tables for call in calls]
        given = (values[value] for value in self._sharing.graph.inputs if is_alone)
        rows = next((x.shape[0] for x in given if x is not None and len(x.shape)), None)
        if (key := (rows, *lookups)) not in self._plans:
            self._plans[key] = self._plan(lookups, rows)
        return [
            SparseStage(calls, tables, values) if lookups and index == 0 else kind(calls)
            for index, (kind, calls) in enumerate(self._plans[key])
        ]

    def _plan(self, lookups: list[Call], rows: int | None) -> Plan:
        calls = lookups + [call for call in self._sharing.trunk if call not in lookups]
        if not all(map(self._admits_cuts, calls)):
            return [(Stage, calls)]
        layers = [layer for layer, own in self._calls_of.items() if self._suits(own, rows)]
        if self._only_products:
            pays = sum(self._saving(layer, rows) for layer in layers) > _LEAST_SAVING
        else:  # The blocks are formed anyway, and only memory is saved.
            pays = self._tasks * sum(entries(x.kernel, rows) for x in layers) > _MOST_ENTRIES_HELD
        layers = layers if pays else []
        split = {
            c: dense.split_off_activation(c) for layer in layers for c in self._calls_of[layer]
        }
        linear = {parts[0] for parts in split.values()}
        calls = [part for call in calls for part in split.get(call, [call])]
        plan: Plan = []
        for is_linear, group in groupby(calls, linear.__contains__):
            run = list(group)
            if is_linear:
                plan += [(dense.LinearStage, [call]) for call in run]
            elif all(map(dense.is_elementwise, run)):
                plan += [(dense.ElementwiseStage, [call]) for call in run]
            else:
                plan += [(Stage, part) for part in self._within_memory(run, lookups, rows)]
        return plan

    def _admits_cuts(self, call: Call) -> bool:
        """Not if it might read or change another stage's weight, unseen by the graph."""
        parts = keras_internals.parts(call.operation)
        is_reused = any(self._uses[id(weight)] > 1 for weight in call.weights)
        may_assign = any(not is_known(p) or isinstance(p, keras.layers.Wrapper) for p in parts)
        may_borrow = any(isinstance(part, keras.layers.Lambda) for part in parts)
        symbols = (value.symbol for value in (*call.inputs, *call.outputs))
        is_irregular = any(symbol.sparse or symbol.ragged for symbol in symbols)
        return not ((is_reused and may_assign) or may_borrow or is_irregular)

    def _suits(self, calls: Sequence[Call], rows: int | None) -> bool:
        """Whether one layer's calls can be `LinearStage`s, in no more memory than its block."""
        layer = calls[0].operation
        if not all(map(dense.is_plain_dense, calls)) or id(layer.kernel) not in self._wanted:
            return False
        (width, units), count = layer.kernel.shape, self._rows_of(layer, rows)
        goes_on = any(call.inputs[0].call in self._sharing.trunk for call in calls)
        held = self._tasks * count * (units + width if goes_on else units)
        return (
            all(self._uses[id(weight)] == len(calls) for weight in layer.weights)
            and count <= width
            and self._tasks <= units
            and width * units > EXACT_COLUMNS
            and held <= max(_MOST_ENTRIES_HELD, self._tasks * width * units)
        )

    def _saving(self, layer: keras.layers.Dense, rows: int | None) -> float:
        (width, units), count = layer.kernel.shape, self._rows_of(layer, rows)
        by_block = self._tasks * width * units * (count + _COST_OF_AN_ENTRY)
        by_rows = self._tasks * count * units * (_COST_IN_ONE_PRODUCT * count + _COST_OF_AN_ENTRY)
        last_pass = 2 * count * width * units
        return by_block - (count * count * width + by_rows + last_pass)

    def _rows_of(self, layer: keras.layers.Dense, rows: int | None) -> int:
        return sum(entries(c.outputs[0].symbol, rows) for c in self._calls_of[layer]) // layer.units

    def _within_memory(
        self, calls: list[Call], lookups: list[Call], rows: int | None
    ) -> list[list[Call]]:
        """Cuts where the blocks have grown large, if the cotangents that cross are smaller."""
        last_read = {value: index for index, call in enumerate(calls) for value in call.inputs}
        parts: list[list[Call]] = [[]]
        held = 0
        for index, call in enumerate(calls):
            weights = [] if call in lookups else trainable([call])
            size = sum(math.prod(w.shape) for w in weights if id(w) in self._wanted)
            if size and self._tasks * (held + size) > _MOST_ENTRIES_HELD:
                made = (value for earlier in calls[:index] for value in earlier.outputs)
                crossing = (value for value in made if last_read.get(value, -1) >= index)
                if sum(entries(value.symbol, rows) for value in crossing) < held:
                    parts.append([])
                    held = 0
            parts[-1].append(call)
            held += size
        return parts

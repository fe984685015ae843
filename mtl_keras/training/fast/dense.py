"""Every task's gradient of a `Dense` layer from its inputs and cotangents, with no copy of it.

With inputs X shaped (rows, in) and a task's cotangents D shaped (rows, out), the kernel's gradient
is X'D. So two tasks' gradients have the dot product <D_s, X X' D_t>, which takes less work and
memory than the gradients themselves if there are fewer rows than inputs.
"""

import dataclasses
from collections.abc import Mapping

import keras
from keras import ops

from mtl_keras import devices, keras_internals
from mtl_keras.balancers import float64
from mtl_keras.balancers.jacobian import SINGLE_EPSILON, Block, Products
from mtl_keras.keras_internals import Node
from mtl_keras.training.backend.base import ByTask, stack_cotangents
from mtl_keras.training.graph.executor import Values
from mtl_keras.training.graph.graph import Call, Value
from mtl_keras.training.step.stage import Blocks, Stage
from mtl_keras.types import Tensor

_ELEMENTWISE_ACTIVATIONS = [
    getattr(keras.activations, name)
    for name in (
        *("celu", "elu", "exponential", "gelu", "hard_sigmoid", "hard_silu", "leaky_relu"),
        *("linear", "mish", "relu", "relu6", "selu", "sigmoid", "silu", "softplus", "softsign"),
        "tanh",
    )
]
_ELEMENTWISE_LAYERS = (
    *(keras.layers.Dropout, keras.layers.GaussianDropout, keras.layers.GaussianNoise),
    *(keras.layers.ELU, keras.layers.LeakyReLU, keras.layers.ReLU),
)


def is_plain_dense(call: Call) -> bool:
    layer = call.operation
    has_side_values = call.results != call.outputs
    if type(layer) is not keras.layers.Dense or layer.activity_regularizer or has_side_values:
        return False
    is_whole = len(layer.weights) == 1 + layer.use_bias and layer.kernel is layer.weights[0]
    takes_floats = len(call.inputs) == 1 and call.inputs[0].is_float
    return is_whole and takes_floats and layer.variable_dtype == "float32"


def is_elementwise(call: Call) -> bool:
    layer = call.operation
    if len(call.inputs) != 1 or call.logits:
        return False
    if type(layer) is keras.layers.Activation:
        return layer.activation in _ELEMENTWISE_ACTIVATIONS
    return type(layer) in _ELEMENTWISE_LAYERS


def split_off_activation(call: Call) -> list[Call]:
    """The call of a `Dense` layer as its product and bias, and then any activation."""
    layer, (output,) = call.operation, call.outputs
    if layer.activation is keras.activations.linear:
        return [call]
    node = dataclasses.replace(call.node, operation=keras_internals.alias(layer, activation=None))
    linear = Call(node, call.inputs, call.training)
    linear.outputs = [Value(output.symbol, linear)]
    activation = keras.layers.Activation(
        layer.activation, dtype=layer.dtype_policy, name=layer.name
    )
    node = Node(activation, [output.symbol], {}, [output.symbol], [output.symbol])
    return [linear, Call(node, linear.outputs, call.training, call.outputs)]


class LinearStage(Stage):
    """One call of a `Dense` layer without an activation. All tasks go back in one product."""

    def backward_each(
        self, cotangents: Mapping[Value, ByTask], tasks: int, wanted: set[int], goes_on: bool
    ) -> tuple[Blocks, Values]:
        (call,) = self.calls
        layer, (source,) = call.operation, call.inputs
        stack = stack_cotangents(cotangents.get(call.outputs[0]))
        if stack is None:
            return super().backward_each(cotangents, tasks, wanted, goes_on)
        x, width = self.read(source), layer.kernel.shape[0]
        # With rows first, each product below reads its factors as they lie in memory.
        by_row = ops.transpose(ops.reshape(stack, (tasks, -1, layer.units)), (1, 0, 2))
        rows = ops.cast(ops.reshape(x, (-1, width)), layer.compute_dtype)
        rows, precise = (devices.all_concatenate(ops.cast(t, "float32"), 0) for t in (rows, by_row))
        blocks: Blocks = {id(layer.kernel): KernelBlock(rows, precise)}
        if layer.use_bias and id(layer.bias) in wanted:
            blocks[id(layer.bias)] = Block(ops.sum(precise, axis=0))
        if not (goes_on and self.inputs):
            return blocks, {}
        kernel = ops.transpose(ops.cast(layer.kernel, layer.compute_dtype))
        back = ops.matmul(ops.reshape(by_row, (-1, layer.units)), kernel)
        back = ops.transpose(ops.reshape(back, (-1, tasks, width)), (1, 0, 2))
        return blocks, {source: ops.cast(ops.reshape(back, (tasks, *ops.shape(x))), x.dtype)}


class ElementwiseStage(Stage):
    """One call whose derivative is a factor for each entry, which one backward pass finds."""

    def backward_each(
        self, cotangents: Mapping[Value, ByTask], tasks: int, wanted: set[int], goes_on: bool
    ) -> tuple[Blocks, Values]:
        (output,) = self.calls[0].outputs
        stack = stack_cotangents(cotangents.get(output))
        if stack is None:
            return {}, {}
        slopes = self.backward({output: ops.ones_like(self.read(output))}, None, wanted, goes_on)[1]
        return {}, {v: ops.cast(stack, slope.dtype) * slope for v, slope in slopes.items()}


class KernelBlock(Block):
    """A kernel's block, held as its two factors.

    Args:
        inputs: Shaped (rows, in).
        cotangents: Shaped (rows, tasks, out).
    """

    def __init__(self, inputs: Tensor, cotangents: Tensor) -> None:
        self.inputs, self.cotangents = inputs, cotangents
        _, self._tasks, self._units = cotangents.shape
        self.width = inputs.shape[1] * self._units

    def __add__(self, other: Block) -> Block:
        """For a layer that is called twice."""
        if not isinstance(other, KernelBlock):
            return super().__add__(other)
        return KernelBlock(
            ops.concatenate([self.inputs, other.inputs]),
            ops.concatenate([self.cotangents, other.cotangents]),
        )

    def columns(self, factors: Tensor = None, start: int = 0, stop: int | None = None) -> Tensor:
        """`start` and `stop` must be at the ends of the kernel's rows."""
        inputs = self.inputs[:, start // self._units : stop and stop // self._units]
        cotangents = self.cotangents if factors is None else self.cotangents * factors[:, None]
        with float64.exact_products():
            gradients = ops.einsum("ri,rto->tio", inputs, cotangents)
        return ops.reshape(gradients, (self._tasks, inputs.shape[1] * self._units))

    def weighted_sum(self, weights: Tensor) -> Tensor:
        with float64.exact_products():
            summed = ops.einsum("t,rto->ro", weights, self.cotangents)
            return ops.matmul(ops.transpose(self.inputs), summed)

    def products(self) -> Products:
        has_few_rows = ops.shape(self.inputs)[0] <= self.inputs.shape[1]
        choices = self._products_by_rows, lambda: Block(self.columns()).products().matrix
        if isinstance(has_few_rows, bool):
            return Products(choices[not has_few_rows](), SINGLE_EPSILON)
        return Products(ops.cond(has_few_rows, *choices), SINGLE_EPSILON)

    def _products_by_rows(self) -> Tensor:
        x, tasks, units = self.inputs, self._tasks, self._units
        flat = ops.reshape(self.cotangents, (-1, tasks * units))
        with float64.exact_products():
            # In X X', a large mean would drown the rest, so X's part along it is taken directly.
            mean = ops.sum(x, axis=0, keepdims=True)
            direction = ops.divide_no_nan(mean, ops.sqrt(ops.sum(ops.square(mean))))
            along = ops.matmul(x, ops.transpose(direction))
            rest = x - along * direction
            between = ops.matmul(rest, ops.transpose(rest))
            # Rounding must not make a squared norm negative where the rows' gradients cancel.
            between += ops.diag(ops.diagonal(between)) * (4 * SINGLE_EPSILON)
            mixed = ops.reshape(ops.matmul(between, flat), (-1, tasks, units))
            by_row = ops.einsum("rso,rto->rst", self.cotangents, mixed)
            direct = ops.reshape(ops.matmul(ops.transpose(along), flat), (tasks, units))
        with float64.enabled():
            total = float64.xp.sum(float64.cast(by_row), axis=0)
            return (total + float64.xp.transpose(total)) / 2 + Block(direct).products().matrix

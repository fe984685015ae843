"""Float64 arithmetic for the small tasks-by-tasks problems, inside the compiled step.

`keras.ops` rounds to float32 on some backends, so Gram-matrix methods use `xp`: NumPy's function
names, in the precision of their arguments. It holds within `with enabled():`.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import keras
from keras import ops

from mtl_keras import keras_internals
from mtl_keras.types import Tensor

_MOST_ENTRIES_A_SWEEP = 20_000

# PyTorch's device for Apple's GPUs.
_DEVICES_WITHOUT_FLOAT64 = ("mps",)

enabled: Callable[[], AbstractContextManager[Any]]
"""A context in which float64 exists."""
exact_products: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext
"""A context in which a GPU does not round the factors of a float32 product to 10 bits."""
compiled: Callable[[Any], Any]
xp: Any

if keras.backend.backend() == "jax":
    import jax

    xp, compiled = jax.numpy, jax.jit
    exact_products = functools.partial(jax.default_matmul_precision, "highest")

    @contextlib.contextmanager
    def _with_x64() -> Iterator[None]:
        with jax.enable_x64(True), exact_products():
            yield

    enabled = _with_x64

    def cast(values: Any, dtype: str = "float64") -> Tensor:
        return xp.asarray(values).astype(dtype)

    def solve(matrix: Tensor, vector: Tensor) -> Tensor:
        # On a GPU, each turn of a loop costs more than its arithmetic.
        unroll = jax.default_backend() != "cpu" and matrix.shape[-1] <= 64
        loop = functools.partial(jax.lax.fori_loop, unroll=unroll)
        return _gauss_jordan(matrix, vector, xp.take, loop)

elif keras.backend.backend() == "torch":
    import torch

    class _TorchAsNumPy:
        max, min, transpose = map(staticmethod, (torch.amax, torch.amin, torch.t))
        maximum, minimum = map(staticmethod, (torch.clamp_min, torch.clamp_max))

        def __getattr__(self, name: str) -> Any:
            return getattr(torch, name)

    def _on_a_device_with_float64() -> AbstractContextManager[Any]:
        lacks_float64 = ops.zeros(()).device.type in _DEVICES_WITHOUT_FLOAT64
        return keras.device("cpu") if lacks_float64 else contextlib.nullcontext()

    xp, compiled, enabled = _TorchAsNumPy(), torch.no_grad(), _on_a_device_with_float64

    def cast(values: Any, dtype: str = "float64") -> Tensor:
        # Moved first, since the device that it comes from may lack the new dtype.
        device = ops.zeros(()).device
        moved = values.to(device) if torch.is_tensor(values) else values
        return torch.as_tensor(moved, dtype=getattr(torch, dtype), device=device)

    def solve(matrix: Tensor, vector: Tensor) -> Tensor:
        return torch.linalg.solve_ex(matrix, vector[..., None])[0][..., 0]

else:
    import tensorflow as tf

    def _with_xla_if_admitted(function: Callable[..., Any]) -> Callable[..., Any]:
        """A solver is thousands of tiny operations, so it gets XLA even when the model does not."""
        with_xla = tf.function(function, jit_compile=True, autograph=False)
        return lambda *args: (with_xla if keras_internals.admits_xla() else function)(*args)

    xp, compiled, enabled = ops, _with_xla_if_admitted, contextlib.nullcontext

    def cast(values: Any, dtype: str = "float64") -> Tensor:
        return ops.convert_to_tensor(values, dtype)

    def solve(matrix: Tensor, vector: Tensor) -> Tensor:
        return _gauss_jordan(matrix, vector, tf.gather, ops.fori_loop)


def _gauss_jordan(
    matrix: Tensor, vector: Tensor, take: Callable[..., Tensor], loop: Callable[..., Tensor]
) -> Tensor:
    """For positive definite matrices. At these sizes it is several times as fast as XLA's own."""

    def eliminate(k: Tensor, table: Tensor) -> Tensor:
        row = take(table, k, axis=-2)[..., None, :]
        row = row / take(row, k, axis=-1)[..., None]
        is_pivot = xp.equal(xp.arange(table.shape[-2], dtype="int32"), k)[:, None]
        return xp.where(is_pivot, row, table - take(table, k, axis=-1)[..., None] * row)

    def solved(table: Tensor) -> Tensor:
        """X in AX = B, from the table [A B]."""
        size = table.shape[-2]
        if size < 8 or math.prod(table.shape) <= _MOST_ENTRIES_A_SWEEP:
            return loop(0, size, eliminate, table)[..., size:]
        # By halves, matrix products do most of the work.
        half, rest = size // 2, size - size // 2
        top = solved(table[..., :half, :])
        bottom = solved(table[..., half:, half:] - xp.matmul(table[..., half:, :half], top))
        return xp.concatenate([top[..., rest:] - xp.matmul(top[..., :rest], bottom), bottom], -2)

    return solved(xp.concatenate([matrix, vector[..., None]], -1))[..., 0]


def identity(size: int) -> Tensor:
    return cast(ops.eye(size))


def ratio(numerator: Any, denominator: Tensor) -> Tensor:
    """The quotient, or 0 where the denominator is not above 0."""
    positive = denominator > 0
    return xp.where(positive, numerator / xp.where(positive, denominator, 1.0), 0.0)

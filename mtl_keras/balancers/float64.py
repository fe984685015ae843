"""Float64 arithmetic for the small tasks-by-tasks problems, inside the compiled step.

`keras.ops` rounds to float32 on some backends, so Gram-matrix methods use `xp`: NumPy's function
names, in the precision of their arguments. It holds within `with enabled():`.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import ops

from mtl_keras.types import Tensor

_MOST_ENTRIES_A_SWEEP = 20_000

if keras.backend.backend() == "jax":
    import jax

    xp: Any = jax.numpy
    compiled: Callable[[Any], Any] = jax.jit

    @contextlib.contextmanager
    def _precisely() -> Iterator[None]:
        # A GPU would otherwise round the factors of a float32 product to 10 bits.
        with jax.enable_x64(True), jax.default_matmul_precision("highest"):
            yield

    enabled: Callable[[], Any] = _precisely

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

    xp = _TorchAsNumPy()
    enabled = contextlib.nullcontext
    compiled = torch.no_grad()

    def cast(values: Any, dtype: str = "float64") -> Tensor:
        return torch.as_tensor(values, dtype=getattr(torch, dtype), device=ops.zeros(()).device)

    def solve(matrix: Tensor, vector: Tensor) -> Tensor:
        return torch.linalg.solve_ex(matrix, vector[..., None])[0][..., 0]

else:
    import tensorflow as tf

    xp = ops
    enabled = contextlib.nullcontext
    # A solver is thousands of tiny operations, so it gets XLA even when the model does not.
    compiled = functools.partial(tf.function, jit_compile=True, autograph=False)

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

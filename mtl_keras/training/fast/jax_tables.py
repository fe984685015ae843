"""`LazyAdam` on JAX, at the cost of the rows in use. JAX's own gradient of a table is dense."""

from collections.abc import Sequence

import jax.numpy as jnp
import keras

from mtl_keras.optimizers import LazyAdam
from mtl_keras.sparse import Rows, is_sparse
from mtl_keras.training.backend import backend
from mtl_keras.training.fast.embeddings import SparseStage
from mtl_keras.types import Tensor

# Each of these reads or writes the whole table.
_DENSE_OPTIONS = (
    *("weight_decay", "clipnorm", "clipvalue", "global_clipnorm", "use_ema"),
    *("gradient_accumulation_steps", "loss_scale_factor"),
)


def suits(optimizer: keras.Optimizer) -> bool:
    return type(optimizer) is LazyAdam and not any(getattr(optimizer, n) for n in _DENSE_OPTIONS)


class RowStage(SparseStage):
    def gradient(self, weight: keras.Variable, by_source: Tensor) -> Tensor:
        lookup = self.lookups.get(id(weight))
        return Rows(by_source, lookup.ids, weight.shape) if lookup else by_source


def apply(
    optimizer: LazyAdam,
    gradients: Sequence[Tensor | None],
    weights: Sequence[keras.Variable],
    when: Tensor,
) -> None:
    by_rows: list[tuple[Tensor, keras.Variable]] = []
    whole: list[tuple[Tensor, keras.Variable]] = []
    for gradient, weight in zip(gradients, weights, strict=True):
        is_table = is_sparse(gradient) and not weight.constraint
        (by_rows if is_table else whole).append((gradient, weight))
    if not whole:  # Keras counts a step only if it is left a weight to move.
        by_rows, whole = [], by_rows
    for gradient, weight in by_rows:
        # Rows without a gradient stand still, so a skipped step needs no copy of the table.
        rows = gradient._replace(values=jnp.where(when, gradient.values, 0))
        optimizer.update_step(rows, weight, optimizer.learning_rate)
    backend.apply(optimizer, [g for g, _ in whole], [w for _, w in whole], when)

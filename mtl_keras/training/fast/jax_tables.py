"""`LazyAdam` on JAX, at the cost of the rows in use. JAX's own gradient of a table is dense."""

from collections.abc import Sequence

import jax.numpy as jnp
import keras

from mtl_keras.optimizers import LazyAdam
from mtl_keras.training.backend import backend
from mtl_keras.training.backend.jax import Rows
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
    """Keras counts a step only if it is left a weight to move."""
    pairs = list(zip(gradients, weights, strict=True))
    dense = [(g, w) for g, w in pairs if not isinstance(g, Rows) or w.constraint] or pairs
    for gradient, weight in pairs:
        if isinstance(gradient, Rows) and not any(weight is other for _, other in dense):
            # Rows without a gradient stand still, so a skipped step needs no copy of the table.
            rows = gradient._replace(values=jnp.where(when, gradient.values, 0))
            optimizer.update_step(rows, weight, optimizer.learning_rate)
    backend.apply(optimizer, [g for g, _ in dense], [w for _, w in dense], when)

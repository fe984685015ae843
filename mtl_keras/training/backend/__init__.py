"""What differs between backends: differentiating, and carrying state.

Each file provides:

- `differentiate(function, sources)`. Runs `function(sources)` once; it returns a list of outputs
  and a structure of extras. Sources are variables or tensors. Returns outputs, extras, and a
  pullback that can be used many times (see `Pullback`).
- `apply(optimizer, gradients, variables, when)`: a conditional optimizer step.
- `repeatable(seed, step)`: a context in which draws outside Keras's seeds depend on these only.
- `read_only(function, variables)`: compiles a function that only reads these variables.
- `dense(gradient)` and `stored_values(gradient)`, for sparse gradients.
- `Trainer`: a `keras.Model` whose `fit` runs `_train_on` and whose `evaluate` runs `_test_on`.
  `_takes_runs` says whether it accepts `Runs`, and `_loops_well` whether many steps a call pay.
"""

import importlib
from collections.abc import Sequence
from typing import Any, Protocol

import keras

from mtl_keras.types import Tensor

Cotangents = Sequence[Tensor | None]


class Pullback(Protocol):
    def __call__(self, cotangents: Cotangents, wanted: Sequence[int]) -> list[Tensor | None]:
        """The gradients of the sources numbered in `wanted`. None stands for zeros."""

    def each(self, cotangents: Sequence[Cotangents], wanted: Sequence[int]) -> list[Tensor]:
        """The same for several tasks: for each wanted source, a (tasks, size) matrix."""


backend: Any = importlib.import_module(f"{__name__}.{keras.backend.backend()}")

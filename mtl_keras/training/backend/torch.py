"""The PyTorch backend. The step runs eagerly, on one device."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import torch

from mtl_keras.transaction import Transaction
from mtl_keras.types import Tensor


class _Pullback:
    def __init__(self, outputs: Sequence[Tensor], leaves: Sequence[Tensor]) -> None:
        self._outputs, self._leaves = outputs, leaves

    def __call__(self, cotangents: Sequence[Any], wanted: Sequence[int]) -> list[Tensor | None]:
        pairs = zip(self._outputs, cotangents, strict=True)
        used = [
            (output, seed) for output, seed in pairs if seed is not None and output.requires_grad
        ]
        if not used or not wanted:
            return [None] * len(wanted)
        outputs, seeds = zip(*used, strict=True)
        leaves = [self._leaves[i] for i in wanted]
        return list(
            torch.autograd.grad(outputs, leaves, seeds, retain_graph=True, allow_unused=True)
        )

    def each(self, cotangents: Sequence[Sequence[Any]], wanted: Sequence[int]) -> list[Tensor]:
        columns = zip(*(self(seeds, wanted) for seeds in cotangents), strict=True)
        return [
            torch.stack(
                [(torch.zeros_like(self._leaves[i]) if g is None else g).ravel() for g in column]
            )
            for i, column in zip(wanted, columns, strict=True)
        ]


def differentiate(function: Callable[..., Any], sources: Sequence[Any]) -> tuple[Any, Any, Any]:
    values = (s.value if isinstance(s, keras.Variable) else s for s in sources)
    leaves = [value.detach().requires_grad_() for value in values]
    pairs = [
        (s, leaf) for s, leaf in zip(sources, leaves, strict=True) if isinstance(s, keras.Variable)
    ]
    with torch.enable_grad(), Transaction(pairs) as scope:
        outputs, extras = function(leaves)
    scope.commit()
    return outputs, extras, _Pullback(outputs, leaves)


def apply(
    optimizer: keras.Optimizer, gradients: list[Tensor], variables: list[Any], when: Tensor
) -> None:
    if when:
        optimizer.apply(gradients, variables)


@contextlib.contextmanager
def repeatable(seed: keras.Variable, step: keras.Variable) -> Iterator[None]:
    """On PyTorch, a Dropout without a seed draws from the global generator, which is not saved."""
    with torch.random.fork_rng():
        torch.manual_seed(int(seed.value) + int(step.value))
        yield


def read_only(function: Callable[..., Any], variables: Sequence[Any]) -> Callable[..., Any]:
    return torch.no_grad()(function)


def dense(gradient: Tensor) -> Tensor:
    return gradient


stored_values = dense


class Trainer(keras.Model):
    _takes_runs = False

    def _loops_well(self, has_streams: bool) -> bool:
        return False

    def _variable_scope(self) -> Any:
        if torch.distributed.is_initialized():
            raise NotImplementedError(
                "MultiTaskModel does not sum gradients across torch.distributed processes. For "
                "several devices, use the JAX or TensorFlow backend."
            )
        return contextlib.nullcontext()

    def _sync(self) -> None:
        """Variables are always up to date."""

    @torch.no_grad()
    def train_step(self, data: Any) -> dict[str, Tensor]:
        self._train_on(*data[:2])
        return self._logs(training=True)

    def test_step(self, data: Any) -> dict[str, Tensor]:
        self._test_on(*data[:2])
        return self._logs(training=False)

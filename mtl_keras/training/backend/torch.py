"""The PyTorch backend. The step runs eagerly, on one device."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import torch

from mtl_keras.training.backend.base import Backend, ByTask, Cotangents, State, of_task
from mtl_keras.transaction import Transaction
from mtl_keras.types import Logs, Tensor


class _Pullback:
    def __init__(self, outputs: Sequence[Tensor], leaves: Sequence[Tensor]) -> None:
        self._outputs, self._leaves = outputs, leaves

    def __call__(self, cotangents: Cotangents, wanted: Sequence[int]) -> list[Tensor | None]:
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

    def each(self, cotangents: Sequence[ByTask], tasks: int, wanted: Sequence[int]) -> list[Tensor]:
        """Each task writes its row in place; stacking rows would hold each twice."""
        blocks = [self._leaves[i].new_empty((tasks, self._leaves[i].numel())) for i in wanted]
        for task in range(tasks):
            for block, row in zip(blocks, self(of_task(cotangents, task), wanted), strict=True):
                block[task] = 0 if row is None else row.ravel()
        return blocks


class Torch(Backend):
    def differentiate[Extras](
        self,
        function: Callable[[list[Tensor]], tuple[list[Tensor], Extras]],
        sources: Sequence[keras.Variable | Tensor],
    ) -> tuple[list[Tensor], Extras, _Pullback]:
        leaves = list(map(_leaf, sources))
        pairs = zip(sources, leaves, strict=True)
        as_leaves = Transaction((s, leaf) for s, leaf in pairs if isinstance(s, keras.Variable))
        with torch.enable_grad(), as_leaves:
            outputs, extras = function(leaves)
        as_leaves.commit()
        return outputs, extras, _Pullback(outputs, leaves)

    def sums(self, gradients: Sequence[Tensor]) -> Tensor:
        return torch.stack([gradient.sum().float() for gradient in gradients])

    def apply(
        self,
        optimizer: keras.Optimizer,
        gradients: Sequence[Tensor | None],
        weights: Sequence[keras.Variable],
        when: Tensor,
    ) -> None:
        if when:
            optimizer.apply(gradients, weights)

    def read_only(
        self, function: Callable[..., Any], variables: Sequence[keras.Variable]
    ) -> Callable[..., Any]:
        return torch.no_grad()(function)

    def run_step(self, step: Callable[[Any], Logs], state: State, *args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            return step(*args, **kwargs)

    def variable_scope(self, model: keras.Model) -> contextlib.AbstractContextManager[Any]:
        if torch.distributed.is_initialized():
            raise NotImplementedError(
                "MultiTaskModel does not sum gradients across torch.distributed processes. For "
                "several devices, use the JAX or TensorFlow backend."
            )
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def repeatable(self, seed: keras.Variable, step: keras.Variable) -> Iterator[None]:
        """A Dropout without a seed draws from PyTorch's global generator, which is not saved."""
        with torch.random.fork_rng():
            # For each kind of device that is absent, `torch.manual_seed` records a stack trace.
            on_cpu = seed.value.device.type == "cpu"
            reseed = torch.default_generator.manual_seed if on_cpu else torch.manual_seed
            reseed(int(seed.value) + int(step.value))
            yield


def _leaf(source: keras.Variable | Tensor) -> Tensor:
    value = source.value if isinstance(source, keras.Variable) else source
    # A `torch.nn.Module` inside a layer reads its own parameters, so a copy would get no gradient.
    if isinstance(value, torch.nn.Parameter) and value.requires_grad:
        return value
    return value.detach().requires_grad_()


backend = Torch()

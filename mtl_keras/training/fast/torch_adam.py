"""Keras's Adam step on PyTorch, in one pass over memory."""

import math
from collections.abc import Sequence

import keras
import torch
from torch.optim.adam import adam

from mtl_keras import keras_internals
from mtl_keras.training.backend import backend
from mtl_keras.types import Tensor


def apply(
    optimizer: keras.Optimizer,
    gradients: Sequence[Tensor | None],
    weights: Sequence[keras.Variable],
    when: Tensor,
) -> None:
    backend.apply(keras_internals.alias(optimizer, _FusedAdam), gradients, weights, when)


class _FusedAdam(keras_internals.Adam):
    def update_all(
        self, gradients: Sequence[Tensor], weights: Sequence[keras.Variable], learning_rate: Tensor
    ) -> None:
        values = [weight.value for weight in weights]
        step = int(keras.ops.convert_to_tensor(self.iterations))
        # The kernel reads memory in order, whatever the strides.
        if not all(value.is_contiguous() for value in values):
            for gradient, weight in zip(gradients, weights, strict=True):
                self.update_step(gradient, weight, learning_rate)
            return
        moments = zip(*(keras_internals.adam_moments(self, w) for w in weights), strict=True)
        adam(
            values,
            [g.to(value.dtype).contiguous() for g, value in zip(gradients, values, strict=True)],
            *([moment.value for moment in own] for own in moments),
            [],
            list(torch.full((len(values),), step, dtype=torch.float32, device=values[0].device)),
            fused=True,
            amsgrad=False,
            beta1=self.beta_1,
            beta2=self.beta_2,
            lr=float(learning_rate),
            weight_decay=0.0,
            # Keras adds it before the bias correction, and PyTorch after.
            eps=self.epsilon / math.sqrt(1 - self.beta_2 ** (step + 1)),
            maximize=False,
        )

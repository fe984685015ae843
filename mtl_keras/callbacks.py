"""Callbacks that switch a balancer on from `fit`, for programs that are written that way."""

from typing import Any

import keras

from mtl_keras import balancers
from mtl_keras.training.model import MultiTaskModel


class _Balancing(keras.callbacks.Callback):
    """Gives the model this balancer until the next `compile`. Arguments are the balancer's."""

    method: type[balancers.LossBalancer]

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.balancer = self.method(**options)

    def set_model(self, model: keras.Model) -> None:
        name = self.method.__name__
        if not isinstance(model, MultiTaskModel):
            raise TypeError(
                f"The {name} callback works inside the training step, which a "
                f"{type(model).__name__} keeps closed. Replace keras.Model(inputs, outputs) with "
                "mtl.MultiTaskModel(inputs, outputs)."
            )
        if model.balancer is None:
            model.use_balancer(self.balancer)
        elif repr(model.balancer) != repr(self.balancer):
            raise ValueError(
                f"The {name} callback asks for {self.balancer!r}, but the model already uses "
                f"{model.balancer!r}. Drop the callback, or compile again without a balancer. To "
                "use two, pass a pair to `compile(balancer=...)`."
            )
        self.balancer = model.balancer
        super().set_model(model)


class GradNorm(_Balancing):
    """Switches on `mtl.balancers.GradNorm`, with its arguments, until the next `compile`."""

    method = balancers.GradNorm


class DWA(_Balancing):
    """Switches on `mtl.balancers.DWA`, with its arguments, until the next `compile`."""

    method = balancers.DWA


class Uncertainty(_Balancing):
    """Switches on `mtl.balancers.Uncertainty`, with its arguments, until the next `compile`."""

    method = balancers.Uncertainty

"""Keras's Adam step, with the same mathematics in fewer operations and passes over memory."""

import contextlib
import functools
from collections.abc import Iterator

import keras
import tensorflow as tf

from mtl_keras.types import Tensor


@contextlib.contextmanager
def in_place(optimizer: keras.Optimizer) -> Iterator[None]:
    """Within this, a stock Adam or AdamW takes the steps below. Other optimizers are left alone."""
    if type(optimizer) not in (keras.optimizers.Adam, keras.optimizers.AdamW) or optimizer.amsgrad:
        yield
        return
    vars(optimizer)["update_step"] = functools.partial(_update_step, optimizer, {})
    try:
        yield
    finally:
        del vars(optimizer)["update_step"]


def _update_step(
    adam: keras.Optimizer,
    scalars: dict[tf.DType, dict[str, Tensor]],
    gradient: Tensor,
    variable: tf.Variable,
    rate: Tensor,
) -> None:
    index = adam._get_variable_index(variable)
    mean, square = adam._momentums[index].value, adam._velocities[index].value
    if variable.dtype not in scalars:  # They are the same for every weight of the step.
        scalars[variable.dtype] = _scalars(adam, rate, variable.dtype)
    known = scalars[variable.dtype]
    gradient = tf.cast(gradient, variable.dtype)
    if not isinstance(gradient, tf.IndexedSlices):
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle, m=mean.handle, v=square.handle, grad=gradient, **known
        )
        return
    # A table's gradient is never made dense: decay every row, then add to those in use.
    for moment, beta, values in (
        (mean, adam.beta_1, gradient.values),
        (square, adam.beta_2, tf.square(gradient.values)),
    ):
        moment.assign(moment * beta)
        moment.scatter_add(tf.IndexedSlices(values * (1 - beta), gradient.indices))
    rate = known["lr"] * tf.sqrt(1 - known["beta2_power"]) / (1 - known["beta1_power"])
    variable.assign_sub(mean * rate / (tf.sqrt(square) + known["epsilon"]))


def _scalars(adam: keras.Optimizer, rate: Tensor, dtype: tf.DType) -> dict[str, Tensor]:
    given = {"lr": rate, "beta1": adam.beta_1, "beta2": adam.beta_2, "epsilon": adam.epsilon}
    cast = {name: tf.cast(value, dtype) for name, value in given.items()}
    step = tf.cast(adam.iterations + 1, dtype)
    return cast | {f"{beta}_power": cast[beta] ** step for beta in ("beta1", "beta2")}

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
    vars(optimizer)["update_step"] = functools.partial(_update_step, optimizer)
    try:
        yield
    finally:
        del vars(optimizer)["update_step"]


def _update_step(
    adam: keras.Optimizer, gradient: Tensor, variable: tf.Variable, rate: Tensor
) -> None:
    index = adam._get_variable_index(variable)
    mean, square = adam._momentums[index].value, adam._velocities[index].value
    rate, step, beta_1, beta_2, epsilon = (
        tf.cast(value, variable.dtype)
        for value in (rate, adam.iterations + 1, adam.beta_1, adam.beta_2, adam.epsilon)
    )
    gradient = tf.cast(gradient, variable.dtype)
    if not isinstance(gradient, tf.IndexedSlices):
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=mean.handle,
            v=square.handle,
            beta1_power=beta_1**step,
            beta2_power=beta_2**step,
            lr=rate,
            beta1=beta_1,
            beta2=beta_2,
            epsilon=epsilon,
            grad=gradient,
        )
        return
    # A table's gradient is never made dense: decay every row, then add to those in use.
    for moment, beta, values in (
        (mean, adam.beta_1, gradient.values),
        (square, adam.beta_2, tf.square(gradient.values)),
    ):
        moment.assign(moment * beta)
        moment.scatter_add(tf.IndexedSlices(values * (1 - beta), gradient.indices))
    rate *= tf.sqrt(1 - beta_2**step) / (1 - beta_1**step)
    variable.assign_sub(mean * rate / (tf.sqrt(square) + epsilon))

"""`ops.stack` and `ops.unstack` on the first axis, in a form that is safe from Grappler.

Outside XLA, TensorFlow's graph optimizer rewrites a stack of one repeated tensor, and forgets which
output of its operation that tensor was: in a `tf.function`, `tf.stack([tf.unstack(x)[1]] * 2)`
repeats `x[0]`. The gradient of an unstack is such a stack wherever its parts are added up. These
functions use no stack in either direction, and hand on only the first outputs of operations.
"""

from collections.abc import Sequence

import keras
from keras import ops

from mtl_keras import keras_internals
from mtl_keras.types import Tensor


def stack(parts: Sequence[Tensor]) -> Tensor:
    if not _is_rewritten():
        return ops.stack(list(parts))
    import tensorflow as tf

    axis = tf.constant(0)  # One node for all the parts.
    return tf.concat([tf.expand_dims(part, axis) for part in parts], axis)


def unstack(stacked: Tensor, count: int) -> list[Tensor]:
    if not _is_rewritten():
        return list(ops.unstack(stacked, count))
    import tensorflow as tf

    return [tf.squeeze(part, 0) for part in tf.split(stacked, count)]


def _is_rewritten() -> bool:
    if keras.backend.backend() != "tensorflow":
        return False
    import tensorflow as tf

    return not (tf.executing_eagerly() or keras_internals.is_inside_xla())

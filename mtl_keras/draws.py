"""Random numbers that are the same with XLA and without it.

On TensorFlow, `keras.random` draws other numbers inside XLA. These are the ones it draws outside.
"""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from mtl_keras.types import Tensor

_PHILOX = 1
_SCRAMBLING_KEY = 0x02461E293EC8F720


class Reserved(keras.random.SeedGenerator):
    """A generator's next seed, taken now for one draw that is made later."""

    def __init__(self, generator: keras.random.SeedGenerator) -> None:
        self._seed = generator.next()

    def next(self, ordered: bool = True) -> Tensor:
        return self._seed


def uniform(shape: Sequence[Any], seed: keras.random.SeedGenerator) -> Tensor:
    """Float32, from 0 to 1."""
    if keras.backend.backend() != "tensorflow":
        return keras.random.uniform(shape, dtype="float32", seed=seed)
    import tensorflow as tf

    def bits(shape: Sequence[Any], key: Tensor, counter: Tensor) -> Tensor:
        options = {"key": key, "counter": counter, "alg": _PHILOX, "dtype": tf.uint32}
        return tf.raw_ops.StatelessRandomUniformFullIntV2(shape=shape, **options)

    # TensorFlow's own kernels scramble the seed, and make a float of the lowest 23 bits.
    start = tf.cast(seed.next() % (tf.int32.max - 1), tf.uint64)
    words = bits([2, 2], tf.constant([_SCRAMBLING_KEY], tf.uint64), start)
    low, high = tf.unstack(tf.cast(words, tf.uint64), axis=1)
    key, counter = tf.split(low | tf.bitwise.left_shift(high, 32), 2)
    drawn = bits(shape, key, tf.concat([tf.zeros_like(counter), counter], axis=0))
    return tf.cast(drawn & (2**23 - 1), "float32") / 2**23


def normal(size: int, seed: keras.random.SeedGenerator) -> Tensor:
    """A vector of standard normal numbers, by the Box-Muller transform."""
    first, second = ops.unstack(uniform((math.ceil(size / 2), 2), seed), 2, axis=1)
    radius, angle = ops.sqrt(-2 * ops.log(ops.maximum(first, 1e-7))), 2 * math.pi * second
    return ops.ravel(ops.stack([radius * ops.sin(angle), radius * ops.cos(angle)], axis=1))[:size]

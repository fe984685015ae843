"""The base of this package's layers."""

from typing import Any, Self

import keras

from mtl_keras.saving import constructor_arguments


class Layer(keras.layers.Layer):
    """A layer whose config is its constructor's arguments."""

    def get_config(self) -> dict[str, Any]:
        own = constructor_arguments(self, base=keras.layers.Layer)
        # Not `super().get_config()`: Keras would add the arguments as passed, unserialised.
        return {
            "name": self.name,
            "trainable": self.trainable,
            "dtype": keras.dtype_policies.serialize(self.dtype_policy),
            **{name: keras.saving.serialize_keras_object(value) for name, value in own.items()},
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**{k: keras.saving.deserialize_keras_object(v) for k, v in config.items()})

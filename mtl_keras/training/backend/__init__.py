"""What differs between Keras's backends: differentiating, and carrying state."""

import importlib

import keras

from mtl_keras.training.backend.base import Backend

backend: Backend = importlib.import_module(f"{__name__}.{keras.backend.backend()}").backend

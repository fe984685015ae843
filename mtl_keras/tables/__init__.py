"""From a table to a model's input."""

from mtl_keras.tables.inputs import table_input

__all__ = ["table_input"]

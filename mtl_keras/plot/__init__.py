"""Pictures. Each function takes an optional `path` to write, and shows itself in a notebook."""

from mtl_keras.plot.curves import history
from mtl_keras.plot.diagram import architecture
from mtl_keras.plot.gradients import conflicts
from mtl_keras.plot.insides import gates, representation
from mtl_keras.plot.routing import routes

__all__ = ["architecture", "conflicts", "gates", "history", "representation", "routes"]

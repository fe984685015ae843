"""Scores a model, explains its gradients, and asks whether sharing helps."""

from mtl_keras.analysis.comparing import compare
from mtl_keras.analysis.diagnosis import diagnose
from mtl_keras.analysis.scores import report

__all__ = ["compare", "diagnose", "report"]

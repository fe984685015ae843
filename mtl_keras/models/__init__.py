"""Builders: `builder(x, tasks, **options)` returns a `MultiTaskModel`."""

from mtl_keras.models.cascade import cascade
from mtl_keras.models.cross_stitch import cross_stitch
from mtl_keras.models.funnels import aitm, esmm
from mtl_keras.models.linear import linear
from mtl_keras.models.main_auxiliary import main_auxiliary
from mtl_keras.models.mixture_of_experts import mmoe, moe
from mtl_keras.models.mtan import mtan
from mtl_keras.models.ple import ple
from mtl_keras.models.routing import routing
from mtl_keras.models.shared_bottom import shared_bottom
from mtl_keras.models.siamese import siamese
from mtl_keras.models.single_task import single_task
from mtl_keras.models.snr import snr
from mtl_keras.models.soft_sharing import soft_sharing

__all__ = [
    "aitm",
    "cascade",
    "cross_stitch",
    "esmm",
    "linear",
    "main_auxiliary",
    "mmoe",
    "moe",
    "mtan",
    "ple",
    "routing",
    "shared_bottom",
    "siamese",
    "single_task",
    "snr",
    "soft_sharing",
]

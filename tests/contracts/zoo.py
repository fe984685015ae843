"""Every builder and variant at a small size, with data that it accepts."""

import keras
import numpy as np

import mtl_keras as mtl
from tests.helpers import data_for, mixed_tasks

_BOTTOM = {"bottom_units": 12, "tower_units": 8}
_EXPERTS = {"num_experts": 3, "expert_units": 8, "tower_units": 8}
_SUBNETWORKS = {"num_subnetworks": 2, "subnetwork_units": (8, 8), "tower_units": 8}
OPTIONS = {
    "aitm": _BOTTOM,
    "cascade": _BOTTOM,
    "cascade:stop": {**_BOTTOM, "stop_gradient": True},
    "cross_stitch": {"block_units": (8, 8), "tower_units": 8},
    "esmm": _BOTTOM,
    "linear": {},
    "linear:l21": {"penalty": "l21"},
    "main_auxiliary": {"encoder_units": 12, "tower_units": 8},
    "mmoe": _EXPERTS,
    "mmoe:dselect_k": {**_EXPERTS, "gate": "dselect_k"},
    "moe": _EXPERTS,
    "mtan": {"block_units": (12, 12), "tower_units": 8},
    "ple": {"num_shared_experts": 1, "expert_units": 8, "tower_units": 8},
    "ple:cgc": {"num_levels": 1, "expert_units": 8, "tower_units": 8},
    "routing": {"block_units": (12, 12)},
    "shared_bottom": _BOTTOM,
    "siamese": {"encoder": 12, "tower_units": 8},
    "single_task": _BOTTOM,
    "snr": _SUBNETWORKS,
    "snr:aver": {**_SUBNETWORKS, "variant": "aver"},
    "soft_sharing": {"column_units": 12, "tower_units": 8},
    "soft_sharing:trace_norm": {"column_units": 12, "tower_units": 8, "penalty": "trace_norm"},
}
FUNNELS = ("aitm", "esmm")


def tasks_for(variant, count):
    if variant in FUNNELS or variant == "linear":
        return [mtl.Task.binary(name) for name in ("zeta", "alpha", "mu", "tags", "beta")[:count]]
    return [*mixed_tasks(), mtl.Task.multilabel("tags", 2), mtl.Task.regression("beta", 2)][:count]


def build(variant, count=2, rows=128, **options):
    """Returns the model, its inputs and its labels."""
    tasks = tasks_for(variant, count)
    x, y = data_for(tasks, rows)
    inputs = keras.Input((6,), name="features")
    if variant in FUNNELS:
        y = dict(zip(y, np.cumprod(list(y.values()), axis=0), strict=True))
    if variant == "siamese":
        inputs, x = [inputs, keras.Input((6,), name="other")], [x, -x]
    builder = getattr(mtl.models, variant.split(":")[0])
    return builder(inputs, tasks, **OPTIONS[variant] | options), x, y

"""Writes the models that guard the promise that saved models keep opening.

    python -m tests.saved.make

Run it for a new format version that changes a builder's layers. Never rewrite an older folder.
"""

import json
from pathlib import Path

import keras

import mtl_keras as mtl
from mtl_keras.training.saving import FORMAT_VERSION
from tests.contracts.zoo import OPTIONS, build
from tests.helpers import array
from tests.tables.frames import make_frame, table_model


def inputs_for(name):
    return make_frame(4, seed=9) if name == "table" else build(name.replace("-", ":"), rows=4)[1]


def write(folder, trained):
    """Saves every builder and a table model. Returns their predictions and balancers' state."""
    expected = {}
    for variant in [*OPTIONS, "table"]:
        keras.utils.set_random_seed(0)
        model, *data = (
            (table_model(make_frame()), make_frame()) if variant == "table" else build(variant)
        )
        if variant in trained:
            model.compile(
                mtl.optimizers.LazyAdam(), balancer=("grad_norm", "gradvac"), jit_compile=False
            )
            model.fit(*data, verbose=0)
        name = variant.replace(":", "-")
        model.save(folder / f"{name}.keras")
        expected[name] = describe(model, inputs_for(name))
    return expected


def describe(model, x):
    outputs = model(model.encode(x) if hasattr(x, "columns") else x)
    state = [variable for balancer in model.balancer or () for variable in balancer.variables]
    state += model.optimizer.variables[:3] if model.compiled else []
    values = [outputs[name] for name in sorted(outputs)] + state
    return [number for value in values for number in array(value).ravel().tolist()]


if __name__ == "__main__":
    folder = Path(__file__).with_name(f"format_{FORMAT_VERSION}")
    folder.mkdir(exist_ok=True)
    assert not (folder / "expected.json").exists()
    expected = write(folder, trained=["mmoe", "routing", "table"])
    (folder / "expected.json").write_text(json.dumps(expected))

"""Saved models open in a new process, on every backend, for good."""

import json
from pathlib import Path

import keras
import pytest
from keras import layers

import mtl_keras as mtl
from tests.helpers import BACKEND, close, in_new_process
from tests.saved import trained
from tests.saved.make import describe, inputs_for, write

FILES = sorted(Path(__file__).parent.glob("format_*/*.keras"))
TRAINED = sorted(Path(__file__).parent.glob("format_*/trained/*.keras"))
OPEN_ALL = """
import json, pathlib, sys
import keras, mtl_keras
files = pathlib.Path(sys.argv[1]).glob("*.keras")
models = {file.stem: keras.saving.load_model(file) for file in files}
from tests.saved.make import describe, inputs_for
print(json.dumps({name: describe(model, inputs_for(name)) for name, model in models.items()}))
"""


@pytest.mark.parametrize("file", FILES, ids=lambda file: f"{file.parent.name}/{file.stem}")
def test_committed_models_open_whole(file):
    expected = json.loads(file.with_name("expected.json").read_text())[file.stem]
    close(describe(mtl.load_model(file), inputs_for(file.stem)), expected)


@pytest.mark.parametrize("file", TRAINED, ids=lambda file: f"{file.parts[-3]}/{file.stem}")
@pytest.mark.slow
def test_committed_models_train_on_as_they_would_have(file):
    expected = json.loads(file.with_suffix(".json").read_text())
    found = trained.describe(mtl.load_model(file), file.stem)
    if BACKEND != "tensorflow" and file.stem.startswith(trained.BY_BACKEND):
        del expected["resumed"]
    for part, values in expected.items():
        close(found[part], values, 1e-4 if part == "resumed" else 1e-5)


@pytest.mark.slow
def test_every_builder_reloads_in_a_new_process_on_another_backend(tmp_path):
    expected = write(tmp_path, trained=["shared_bottom"])
    found = in_new_process(
        OPEN_ALL, tmp_path, backend="jax" if BACKEND == "tensorflow" else "tensorflow"
    )
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        close(found[name], values)


def test_a_damaged_or_foreign_file_gets_a_clear_error(tmp_path):
    whole, path = FILES[0].read_bytes(), tmp_path / "model.keras"
    middle = len(whole) // 2
    for content in (
        whole[:middle],
        b"a,b\n1,2\n",
        whole[:middle] + b"damage" + whole[middle + 6 :],
    ):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"cut short, damaged or not a \.keras file"):
            mtl.load_model(path)
    keras.Sequential([keras.Input((1,)), layers.Dense(1)]).save(path)
    with pytest.raises(ValueError, match="holds a Sequential"):
        mtl.load_model(path)

"""Opens a saved model, and says what is wrong with a file that is not one."""

import json
import os
import zipfile
from typing import Any

import keras

from mtl_keras.training.model import MultiTaskModel


def load_model(path: str | os.PathLike[str], **options: Any) -> MultiTaskModel:
    """`keras.saving.load_model`, which also works, but calls a damaged file "not found"."""
    if "://" not in os.fspath(path) and not os.path.isdir(path):
        _check_archive(path)
    model = keras.saving.load_model(path, **options)
    if not isinstance(model, MultiTaskModel):
        raise ValueError(
            f"{os.fspath(path)!r} holds a {type(model).__name__}, not a MultiTaskModel. Open it "
            "with keras.saving.load_model."
        )
    return model


def _check_archive(path: str | os.PathLike[str]) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            json.loads(archive.read("config.json"))
            archive.getinfo("model.weights.h5")
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(f"{damaged} fails its checksum")
    except (zipfile.BadZipFile, KeyError, json.JSONDecodeError) as error:
        raise ValueError(
            f"{os.fspath(path)!r} is cut short, damaged or not a .keras file ({error}). Copy it "
            "again, or use an earlier checkpoint."
        ) from error

"""Keeps weights with the table encoding that they were trained under."""

import json
import zipfile
from collections.abc import Sequence
from typing import Any

import keras

from mtl_keras.training.hooks import ReadsTables

Fingerprints = list[dict[str, str]]
"""For each table of a model, a digest for each column."""


class Weights(list):
    """What `get_weights` returns for a table model, so that `set_weights` can check it."""

    fingerprints: Fingerprints


def fingerprints_of(readers: Sequence[ReadsTables]) -> Fingerprints:
    return [reader.fingerprints() for reader in readers]


def fingerprints_in_config(path: Any, readers: Sequence[ReadsTables]) -> Fingerprints:
    """Formats 1 and 2 have the encoding only in a `.keras` file's config."""
    classes = {keras.saving.get_registered_name(type(reader)) for reader in readers}
    found = {}

    def collect(entry: dict[str, Any]) -> dict[str, Any]:
        if entry.get("registered_name") in classes:
            found[entry["config"]["name"]] = keras.saving.deserialize_keras_object(entry)
        return entry

    with zipfile.ZipFile(path) as archive:
        json.loads(archive.read("config.json"), object_hook=collect)
    return fingerprints_of(list(found.values()))


def require_same(readers: Sequence[ReadsTables], saved: Fingerprints, source: str) -> None:
    own = fingerprints_of(readers)
    if own == saved:
        return
    tables = zip(own, saved, strict=False)
    changed = sorted({name for ours, theirs in tables for name, _ in ours.items() ^ theirs.items()})
    raise ValueError(
        f"{source} were trained under another encoding of the columns {changed[:10]}, so here they "
        "would stand for other values. Save the whole model and open it with `mtl.load_model`, or "
        "give `table_input` the same rows and options as before."
    )

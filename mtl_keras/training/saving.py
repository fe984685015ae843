"""Saving and loading: the state that Keras does not know of, and the compile settings."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from mtl_keras import checks, keras_internals
from mtl_keras.layers.head import Head
from mtl_keras.training import encodings
from mtl_keras.training.backend import backend
from mtl_keras.training.trainer import Trainer

FORMAT_VERSION = 4


class Saving(Trainer):
    """The part of `MultiTaskModel` that saves and restores training."""

    @property
    def variables(self) -> list[keras.Variable]:
        """Includes the training state, so that JAX carries it through the step."""
        state = [variable for group in self._state().values() for variable in group]
        state += [self.compilation.faults.counts] if self.compilation else []
        return super().variables + state

    def save_own_variables(self, store: Any) -> None:
        for group, variables in self._saved_groups().items():
            for index, variable in enumerate(variables):
                store[f"{group}.{index}"] = variable
        notes = {
            "encodings": encodings.fingerprints_of(self.structure.table_readers),
            "labels": self.structure.seen_labels.get_state(),
        }
        store["notes"] = np.frombuffer(json.dumps(notes).encode(), "uint8")

    def load_own_variables(self, store: Any) -> None:
        """A group that the file lacks, such as another balancer's state, keeps its values."""
        keys = set(store.keys())
        self.structure.seen_labels.set_state(_notes(store).get("labels", {}))
        for group, variables in self._saved_groups().items():
            names = [f"{group}.{index}" for index in range(len(variables))]
            values = [np.asarray(store[name]) for name in names if name in keys]
            if [value.shape for value in values] == [tuple(v.shape) for v in variables]:
                for variable, value in zip(variables, values, strict=True):
                    variable.assign(value)

    def get_compile_config(self) -> dict[str, Any]:
        if self.compilation is None:
            return {}
        own = {"optimizer": self.optimizer, "run_eagerly": self.run_eagerly}
        return keras.saving.serialize_keras_object({**own, **vars(self.compilation.arguments)})

    def compile_from_config(self, config: Mapping[str, Any]) -> None:
        self._is_loading = True
        try:
            self.compile(**keras.saving.deserialize_keras_object(config))
        finally:
            self._is_loading = False
        with backend.variable_scope(self):
            self.optimizer.build(self.trainable_variables)

    def save(self, filepath: Any, overwrite: bool = True, **kwargs: Any) -> None:
        """As `keras.Model.save`, but a failed save leaves the earlier file whole."""
        backend.sync(self)
        _write_whole(super().save, filepath, ".keras", overwrite, kwargs)

    def save_weights(self, filepath: Any, overwrite: bool = True, **kwargs: Any) -> None:
        backend.sync(self)
        if _is_local(filepath):  # As Keras does, for weights only.
            Path(filepath).parent.mkdir(parents=True, exist_ok=True)
        _write_whole(super().save_weights, filepath, ".weights.h5", overwrite, kwargs)

    def load_weights(self, filepath: Any, skip_mismatch: bool = False, **kwargs: Any) -> None:
        """As `keras.Model.load_weights`, but refuses weights from another encoding of a table."""
        if readers := self.structure.table_readers:
            source = f"The weights in {str(filepath)!r}"
            saved = _Notes.of(filepath).get("encodings")
            if saved is None and str(filepath).endswith(".keras") and _is_local(filepath):
                saved = encodings.fingerprints_in_config(filepath, readers)
            if saved is None:
                checks.warn(
                    f"{source} do not say how their table was encoded. They are right only if "
                    "`table_input` saw the same rows. Save them again to record that."
                )
            else:
                encodings.require_same(readers, saved, source)
        super().load_weights(filepath, skip_mismatch, **kwargs)

    def get_weights(self) -> list[np.ndarray]:
        if not self.structure.table_readers:
            return super().get_weights()
        weights = encodings.Weights(super().get_weights())
        weights.fingerprints = encodings.fingerprints_of(self.structure.table_readers)
        return weights

    def set_weights(self, weights: Any) -> None:
        if isinstance(weights, encodings.Weights):
            encodings.require_same(self.structure.table_readers, weights.fingerprints, "`weights`")
        super().set_weights(weights)
        for head in (part for part in keras_internals.parts(self) if isinstance(part, Head)):
            head.keep_biases()

    def _state(self) -> dict[str, Sequence[keras.Variable]]:
        structure = getattr(self, "structure", None)
        if structure is None:  # Keras looks at the variables while the model is being made.
            return {}
        return {
            "scales": [v for scale in structure.scales.values() for v in scale.variables],
            "ties": [v for group in structure.tied for v in group.variables],
            **(self.compilation.saved_state(self.optimizer) if self.compilation else {}),
        }

    def _saved_groups(self) -> dict[str, Sequence[keras.Variable]]:
        weights = set(map(id, self.weights))
        seeds = [variable for variable in super().variables if id(variable) not in weights]
        of_layers = {id(weight) for layer in self.layers for weight in layer.weights}
        of_subclass = [weight for weight in self.weights if id(weight) not in of_layers]
        return {"seeds": seeds, "own": of_subclass, **self._state()}


class _Notes(keras.Model):
    """A model without layers, through which Keras reads a file's notes and changes nothing."""

    found: str

    @classmethod
    def of(cls, filepath: Any) -> dict[str, Any]:
        if not str(filepath).endswith((".keras", ".weights.h5", ".weights.json")):
            return {}
        reader = cls()
        reader.built = True
        reader.load_weights(filepath)
        return json.loads(reader.found)

    def load_own_variables(self, store: Any) -> None:
        self.found = json.dumps(_notes(store))


def _notes(store: Any) -> dict[str, Any]:
    """What is saved with the weights and is not a variable. Formats 1 and 2 have none."""
    return json.loads(np.asarray(store["notes"]).tobytes()) if "notes" in store else {}


def _write_whole(
    write: Callable[..., None], filepath: Any, suffix: str, overwrite: bool, options: dict[str, Any]
) -> None:
    """Writes beside the target, then renames. Remote, unzipped and sharded saves go to Keras."""
    path = Path(filepath).resolve()
    is_one_file = str(filepath).endswith(suffix) and _is_local(filepath)
    if (
        not (is_one_file and overwrite)
        or options.get("zipped") is False
        or options.get("max_shard_size")
    ):
        write(filepath, overwrite=overwrite, **options)
        return
    if not path.parent.is_dir():
        raise FileNotFoundError(
            f"Cannot save to {str(filepath)!r}: make the folder {path.parent} first."
        )
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=path.parent) as folder:
        draft = Path(folder, f"draft{suffix}")
        write(str(draft), **options)
        if path.exists():
            shutil.copymode(path, draft)
        os.replace(draft, path)


def _is_local(filepath: Any) -> bool:
    return "://" not in str(filepath)

"""A value means the same to a model whatever its spelling, and whichever weights it loads."""

import warnings
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest

import mtl_keras as mtl
from tests.helpers import same_weights
from tests.tables.frames import TASKS, bare_model, make_frame, same_arrays

FORMAT_1 = Path(__file__).parents[1] / "saved/format_1/table.keras"


def ids_of(known, values, **options):
    """Each value's place in `known`, or -1 for unknown."""
    model = bare_model(pd.DataFrame({"it": known}), **options)
    ours, theirs = (model.encode({"it": own})["table_categories"][:, 0] for own in (known, values))
    return [ours.tolist().index(own) if own in ours else -1 for own in theirs]


def test_another_spelling_is_matched_where_that_is_unambiguous():
    known = ["New York", "Zürich", "Straße", "us", "US"]
    values = ["NEW YORK", "new\xa0 york", "ZU\u0308RICH", "STRASSE", "US", "us", "Us", "Zurich"]
    assert ids_of(known, values) == [0, 0, 1, 2, 4, 3, -1, -1]
    assert ids_of([True, False], [0, 1.0, "TRUE", 2], categorical="it") == [1, 0, 0, -1]
    assert ids_of([1, 0], [False, True], categorical="it") == [1, 0]


def test_a_column_that_is_almost_wholly_unknown_warns_unless_that_is_usual():
    frame = make_frame(300).assign(shop=["big"] * 90 + [f"s{i}" for i in range(210)])
    model = bare_model(frame)
    for name, value in (("城市", "other"), ("history", [[77]] * 300)):
        with pytest.warns(UserWarning, match=f"'{name}' is almost wholly unknown"):
            model.encode(frame.assign(**{name: value}))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.encode(frame.assign(shop="new"))
        model.encode(frame[:3].assign(城市="other"))


def test_null_and_blank_items_take_no_place_in_a_list():
    model = bare_model(pd.DataFrame({"it": [["a", "b"], ["c"]]}))
    messy = [["a", "b", None, ""], [" ", "c"], [np.nan]]
    same_arrays(model.encode({"it": messy}), model.encode({"it": [["a", "b"], ["c"], []]}))


def test_a_model_of_format_1_encodes_as_it_did():
    """The ids are those that version 0.1.0 gives."""
    model = mtl.load_model(FORMAT_1)
    frame = make_frame(4, seed=9).assign(
        城市=["A", "a\xa0", " a ", None],
        user_id=["01003", 1004.0, True, None],
        history=[[1, None, 2], ["", 3], [0, 1, 2, None, 4], None],
    )
    found = model.encode(frame)
    assert found["table_categories"].tolist() == [
        [3, 11, 19],
        [4, 11, 16],
        [0, 14, 20],
        [0, 12, 17],
    ]
    assert found["table_lists"][:, 0].tolist() == [[6, 0, 4], [1, 3, 0], [4, 0, 5], [0, 0, 0]]
    assert model.columns.loc[["code", "seen"], "kind"].tolist() == ["number", "datetime"]


def sample(*cities):
    return pd.DataFrame({"city": cities, "size": np.arange(len(cities)) % 2})


@pytest.mark.parametrize("name", ["a.weights.h5", "a.keras", "a.weights.json"])
def test_weights_load_only_under_their_own_encoding(name, tmp_path):
    model, twin, other = (bare_model(sample(*own)) for own in ("aabc", "aabc", "abcc"))
    if name.endswith(".keras"):
        model.save(tmp_path / name)
    else:
        model.save_weights(tmp_path / name, max_shard_size=1 if "json" in name else None)
    twin.load_weights(tmp_path / name)
    same_weights(twin.weights, model.weights, 0)
    before = other.get_weights()
    for options in ({}, {"skip_mismatch": True}):
        with pytest.raises(ValueError, match=r"another encoding of the columns \['city'\]"):
            other.load_weights(tmp_path / name, **options)
    with pytest.raises(ValueError, match=r"another encoding of the columns \['city'\]"):
        other.set_weights(model.get_weights())
    same_weights(other.weights, before, 0)


def test_weights_of_format_1_are_checked_as_far_as_they_can_be(tmp_path):
    def model_of(frame):
        return mtl.models.shared_bottom(mtl.table_input(frame, TASKS), TASKS, bottom_units=32)

    model, saved = model_of(make_frame()), mtl.load_model(FORMAT_1)
    model.load_weights(FORMAT_1)
    same_weights(model.weights, saved.weights, 0)
    with pytest.raises(ValueError, match="another encoding"):
        model_of(make_frame(seed=1)).load_weights(FORMAT_1)
    with zipfile.ZipFile(FORMAT_1) as archive:
        alone = archive.extract("model.weights.h5", tmp_path)
    with h5py.File(alone) as file:
        assert "notes" not in file["vars"]
    with pytest.warns(UserWarning, match="do not say how their table was encoded"):
        model.load_weights(alone)

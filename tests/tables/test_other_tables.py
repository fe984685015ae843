"""Polars and Arrow, odd column names, and columns that are weights or inputs of their own."""

import keras
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from keras import layers

import mtl_keras as mtl
from mtl_keras.analysis.splitting import make_splits
from tests.helpers import QUICK, close, only_tensorflow, same_weights, score
from tests.tables.frames import TASKS, bare_model, make_frame, same_arrays, with_text_and_vectors

FRAME = with_text_and_vectors(make_frame(64)).assign(
    item_id=pd.array([2**60 + 1, 2**60 + 2, None, 5] * 16, "Int64"),
    tags=[["a", None], [], None, ["b", "a"]] * 16,
)
ARROW = pa.Table.from_pandas(FRAME).replace_schema_metadata()
TABLES = {"polars": pl.from_arrow(ARROW), "arrow": ARROW, "batch": ARROW.to_batches()[0]}


@pytest.mark.parametrize("library", TABLES)
def test_polars_and_arrow_are_read_as_pandas_is(library):
    table, reference = TABLES[library], bare_model(FRAME)
    model = bare_model(table)
    assert model.get_layer("table").description == reference.get_layer("table").description
    same_arrays(model.encode(table), reference.encode(FRAME))
    for given in ((table,), (FRAME, table), (FRAME, {t.name: table[t.name] for t in TASKS})):
        same_arrays(model.read_labels(*given), reference.read_labels(FRAME))
    splits = make_splits([task.name for task in TASKS], table, None, "user_id", None, None, 0.4)
    assert sum(len(part.x) for part in (splits.train, splits.validation, splits.test)) == 64
    merged = mtl.datasets.merge({"clicked": (table, table["clicked"])}, seed=None)
    same_arrays(model.encode(merged.x), reference.encode(FRAME))


def test_a_lazy_table_is_refused():
    with pytest.raises(ValueError, match=r"LazyFrame.*collect"):
        bare_model(TABLES["polars"].lazy())


def test_a_column_of_weights_trains_as_an_array_does_from_any_table():
    frame = FRAME[["age", "member", "clicked", "watch time"]].assign(w=np.arange(64) % 3)
    polars, model = pl.from_pandas(frame), bare_model(frame, exclude="w")
    model.compile("sgd", **QUICK)
    start, found = model.get_weights(), []
    for x, weights in (
        (frame, frame["w"].to_numpy()),
        (polars, "w"),
        (lambda: pa.table(polars).to_batches(32), {"clicked": "w", "watch time": "w"}),
    ):
        model.set_weights(start)
        model.fit(x, sample_weight=weights, batch_size=32, shuffle=False, verbose=0)
        found.append(model.get_weights())
        same_weights(found[-1], found[0])
    assert score(model, polars, None, sample_weight="w") != score(model, polars, None)
    with pytest.raises(ValueError, match=r"`sample_weight` names the column 'W'.*'w'"):
        model.evaluate(frame, sample_weight="W")


def test_columns_may_have_any_name(tmp_path):
    frame = FRAME[["age", "user_id", "城市", "clicked"]]
    names = [("a", "mean"), ("b", "user_id"), ("c", 1), ("clicked", "")]
    for columns in (
        pd.MultiIndex.from_tuples(names),
        pd.Index([*names[:3], "clicked"], tupleize_cols=False),
        [pd.Timestamp("2024"), "a_id", np.str_("b"), "clicked"],
    ):
        renamed = frame.set_axis(columns, axis=1)
        bare_model(renamed).save(tmp_path / "model.keras")
        model = mtl.load_model(tmp_path / "model.keras")
        assert model.columns["kind"].tolist() == ["number", "category", "category", "label"]
        same_arrays(model.encode(renamed), bare_model(frame).encode(frame))


def with_inputs(frame, *branches, exclude=()):
    features = mtl.table_input(frame, TASKS, exclude=exclude)
    joined = layers.Concatenate()([features, *branches])
    return mtl.models.shared_bottom(joined, TASKS, bottom_units=(), tower_units=())


def history_branch(length=None, mask_zero=True):
    ids = keras.Input((length,), dtype="int32", name="seen items")
    return layers.GlobalAveragePooling1D()(layers.Embedding(9, 2, mask_zero=mask_zero)(ids))


LISTS = pd.DataFrame({"age": [1, 2, 3], "seen items": [[4], [5, 6], np.array([1, 2, 3])]}).assign(
    clicked=["yes", "no", "no"], **{"watch time": [1.0, 2.0, 4.0]}
)


def test_a_further_input_of_ragged_lists_is_padded_also_in_chunks():
    model = with_inputs(LISTS, history_branch(), exclude="seen items")
    assert model.encode(LISTS)["seen items"].tolist() == [[4, 0, 0], [5, 6, 0], [1, 2, 3]]
    model.compile("sgd", **QUICK)
    history = model.fit(lambda: [LISTS[:2], LISTS[2:]], verbose=0).history
    assert np.isfinite(history["loss"]).all()
    with pytest.warns(UserWarning, match="'seen items' are padded.*mask_zero=True"):
        with_inputs(LISTS, history_branch(mask_zero=False), exclude="seen items").encode(LISTS)
    fixed = with_inputs(LISTS, history_branch(2), exclude="seen items")
    for lists, message in (([[1], [], [1, 2, 3]], r"shaped \(2,\)"), ([[1.5]] * 3, "has 1.5")):
        with pytest.raises(ValueError, match=f"The input 'seen items' takes .*{message}"):
            fixed.encode(LISTS.assign(**{"seen items": lists}))


@only_tensorflow
def test_further_inputs_of_strings_and_of_ragged_tensors():
    import tensorflow as tf

    class Sum(keras.Layer):
        def call(self, x):
            return tf.cast(tf.reduce_sum(x, axis=1), "float32")[:, None]

        def compute_output_spec(self, x):
            return keras.KerasTensor((None, 1))

    frame = LISTS.assign(query=["b", None, "a"])
    text = keras.Input((1,), dtype="string", name="query")
    ids = keras.Input((None,), dtype="int32", name="seen items", ragged=True)
    branches = Sum()(layers.StringLookup(vocabulary=["a", "b"])(text)), Sum()(ids)
    model = with_inputs(frame, *branches, exclude=["query", "seen items"])
    close(model.representation(frame)[:, -2:], [[2, 4], [0, 11], [1, 6]])
    model.compile("sgd")
    for x in (frame, lambda: [frame]):
        assert np.isfinite(model.fit(x, verbose=0).history["loss"]).all()

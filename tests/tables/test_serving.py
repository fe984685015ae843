"""A SavedModel encodes raw columns as `predict` does."""

import json
import warnings

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import layers

import mtl_keras as mtl
from mtl_keras.tables.layer import TableEncoding
from tests.helpers import BACKEND, close
from tests.tables.frames import TASKS, bare_model, same_arrays

pytestmark = pytest.mark.skipif(BACKEND == "torch", reason="Keras exports from TensorFlow and JAX")
PIECES = [
    *"aAbB07.-,' \t\n\v\xa0\u200b\u3000",
    *[
        "True",
        "false",
        "é",
        "e\u0301",
        "É",
        "ß",
        "SS",
        "İ",
        "\u0131",
        "Σ",
        "ς",
        "ﬁ",
        "한",
        "\u1112\u1161",
    ],
    *[
        "中",
        "が",
        "か\u3099",
        "。",
        "😀",
        "ก",
        "\u0651",
        "\u064e",
        "\u0301",
        "\u0323",
        "٣",
        "long" * 9,
    ],
]
NULLS = {"int64": -(2**63), "uint64": 2**64 - 1, "string": ""}


def draw_table(rng, rows):
    """Values from small pools, so that two tables have some in common. One in ten is null."""

    def pick(pool):
        return [None if rng.random() < 0.1 else pool[rng.integers(len(pool))] for _ in range(rows)]

    def lists(pool):
        return [
            [pick(pool)[0] for _ in range(n)] if n < 6 else None for n in rng.integers(7, size=rows)
        ]

    words = ["".join(rng.choice(PIECES, rng.integers(3))) for _ in range(rows)]
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(-30000, 999, rows), "D")
    columns = {
        "number": pick([*rng.normal(size=9), np.inf, 1e39]),
        "whole": pick([-0.0, 0.0, 1, 2, 30] + [1.0000001, 7, 2.0**25] * (rows < 200)),
        "day": pick(days),
        "time": pick(days + pd.to_timedelta(rng.integers(10**8, size=rows), "ms")),
        "vector": pick([*rng.normal(size=(9, 3)), [1.5, np.nan, 2]]),
        "word": pick(words),
        "flag": pick([True, False]),
        "share": pick([0.5, 1.0, 1e-7]),
        "small_id": pick(rng.integers(-9, 9, 9).tolist()),
        "hashed_id": pick([2**63, 2**64 - 2, *rng.integers(5, size=3).tolist()]),
        "widest_id": pick([2**64 - 1, -1, 2**70]),
        "words": lists(words),
        "item_ids": lists([0, 1, 2, int(rng.integers(9))]),
        "hashed_ids": lists([2**63, 2**63 + int(rng.integers(9))]),
        "title": pick(["".join(rng.choice(PIECES, rng.integers(12))) for _ in range(rows)]),
    }
    return pd.DataFrame({name: pd.Series(values, dtype=object) for name, values in columns.items()})


def as_tensor(column, spec):
    """As the manual says that each kind of column is passed."""
    dtype = spec.dtype.name

    def cell(value):
        if value is None:
            return NULLS.get(dtype, np.nan)
        if isinstance(value, pd.Timestamp):
            return value.timestamp()
        return str(value) if dtype == "string" else value

    if spec.shape.rank == 1:
        return tf.constant(
            np.array(list(map(cell, column)), object if dtype == "string" else dtype)
        )
    rows = [[] if row is None else list(row) for row in column]
    width = spec.shape[1] or max(map(len, rows))
    cells = [list(map(cell, row + [None] * (width - len(row)))) for row in rows]
    return tf.constant(np.array(cells, object if dtype == "string" else dtype))


def raw_columns(frame, signature):
    with np.errstate(over="ignore"):
        return {name: as_tensor(frame[name], spec) for name, spec in signature.items()}


def encoding_of(frame):
    chosen = {"categorical": ["word", "flag", "share"], "text": "title", "max_length": 4}
    return bare_model(frame, **chosen).get_layer("table")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(3))
def test_both_encode_drawn_tables_alike(seed):
    rng = np.random.default_rng(seed)
    train, frame = draw_table(rng, 300), draw_table(rng, 150)
    layer = encoding_of(train)
    if seed == 0:  # As format 1 has it, without the lists, whose null items it cannot be sent.
        columns = [c for c in json.loads(layer.description) if c["kind"] != "list"]
        strict = [{k: v for k, v in c.items() if k != "is_lenient"} for c in columns]
        layer = TableEncoding(json.dumps(strict))
    frame = pd.concat([train, frame], ignore_index=True)
    served = layer.raw_columns()
    found = {k: v.numpy() for k, v in served(raw_columns(frame, served.signature)).items()}
    numbers = layer.input_name("numbers")  # `predict` clips what float32 cannot hold.
    found[numbers] = np.clip(found[numbers], np.finfo("float32").min, np.finfo("float32").max)
    same_arrays(found, layer.read_table(frame))
    assert [
        served.signature[f"{name}_id"].dtype.name for name in ("small", "hashed", "widest")
    ] == [
        "int64",
        "uint64",
        "string",
    ]


@pytest.mark.slow
def test_an_exported_model_predicts_alike_whatever_its_columns_are_named(tmp_path):
    rng = np.random.default_rng(3)
    names = {"word": "class", "whole": "self", "number": "Age", "day": "age"}
    frame = draw_table(rng, 300).rename(columns=names)
    frame["own"] = rng.integers(3, size=300)
    with warnings.catch_warnings(action="ignore"):
        chosen = {"categorical": ["class", "flag", "share"], "text": "title"}
        features = mtl.table_input(frame, TASKS, **chosen)
    own = layers.Embedding(3, 2)(keras.Input((), dtype="int32", name="own"))
    model = mtl.models.shared_bottom(layers.Concatenate()([features, own]), TASKS)
    model.export(tmp_path, verbose=False)
    loaded = tf.saved_model.load(str(tmp_path))
    specs = loaded.serve.input_signature[0]
    for rows in (frame, frame[:1]):
        raw = raw_columns(rows, specs)
        by_signature = loaded.signatures["serving_default"](**{specs[k].name: raw[k] for k in raw})
        for name, values in model.predict_on_batch(rows).items():
            close(loaded.serve(raw)[name].numpy(), values)
            close(by_signature[name].numpy(), values)
    assert specs["title"].name == "title"


@pytest.mark.skipif(BACKEND != "jax", reason="JAX writes a program for each kind of device")
def test_a_model_exported_for_a_gpu_also_serves_on_a_cpu(tmp_path):
    model, x = mtl.models.linear(keras.Input((2,)), TASKS[:1]), np.ones((1, 2), "float32")
    options = {"native_serialization_platforms": ("cuda",)}
    model.export(tmp_path, verbose=False, jax2tf_kwargs=options)
    with tf.device("CPU"):
        loaded = tf.saved_model.load(str(tmp_path))
        found = loaded.serve(x)["clicked"].numpy()
    close(found, model.predict_on_batch(x)["clicked"])

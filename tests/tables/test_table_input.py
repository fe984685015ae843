"""DataFrames as users really have them."""

import keras
import numpy as np
import pandas as pd
import pytest

import mtl_keras as mtl
from tests.helpers import QUICK, close, same_weights
from tests.tables.frames import TASKS, make_frame, table_model


@pytest.fixture(scope="module")
def trained():
    keras.utils.set_random_seed(0)
    model = table_model(make_frame())
    model.compile(keras.optimizers.Adam(0.01), **QUICK)
    model.fit(make_frame(), epochs=6, batch_size=64, validation_split=0.1, verbose=0)
    return model


def predict(model, frame):
    return np.hstack(list(model.predict_on_batch(frame).values()))


def test_every_kind_of_column_is_learned_from(trained):
    frame = make_frame(seed=1)
    scores = mtl.report(trained, frame)
    assert scores.loc["clicked", "auc"] > 0.95
    assert scores.loc["watch time", "r2"] > 0.85
    close(
        trained.evaluate(frame, verbose=0, return_dict=True)["watch time_rmse"],
        scores.loc["watch time", "rmse"],
    )
    kinds = {c["name"]: c["kind"] for c in trained.get_layer("table").encoder.columns}
    assert kinds == {
        "age": "number",
        "code": "category",
        "member": "number",
        "城市": "category",
        "user_id": "category",
        "seen": "datetime",
        "history": "list",
    }


CHANGES = {
    "columns reordered": lambda f: f[f.columns[::-1]],
    "extra columns, no labels": lambda f: f.drop(columns="clicked").assign(note="x"),
    "shuffled index": lambda f: f.set_axis(np.random.default_rng(0).permutation(len(f)) // 2),
    "nullable": lambda f: f.convert_dtypes(),
    "arrow": lambda f: f.convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda f: f.astype(object),
    "categoricals": lambda f: f.astype({"城市": "category", "user_id": "category"}),
    "accents decomposed": lambda f: f.assign(城市=f["城市"].str.normalize("NFD")),
    "ids as floats": lambda f: f.astype({"user_id": float}),
    "ids as padded text": lambda f: f.assign(user_id=f["user_id"].map(" {:05d}".format)),
    "times as text": lambda f: f.astype({"seen": str}),
    "times in another zone": lambda f: f.assign(
        seen=f["seen"].dt.tz_localize("UTC").dt.tz_convert("+09:00")
    ),
    "booleans as integers": lambda f: f.astype({"member": int}),
    "lists as arrays": lambda f: f.assign(history=f["history"].map(np.array)),
    "a dict of columns": lambda f: {name: f[name].tolist() for name in f},
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_same_table_gives_the_same_predictions(trained, change):
    frame = make_frame(50, seed=2)
    close(predict(trained, CHANGES[change](frame)), predict(trained, frame), 1e-6)


@pytest.mark.parametrize(
    "change", ["columns reordered", "nullable", "arrow", "objects", "ids as floats"]
)
def test_the_same_table_gives_the_same_encoding(change):
    descriptions = (
        table_model(f).get_layer("table").description
        for f in (make_frame(), CHANGES[change](make_frame()))
    )
    assert next(descriptions) == next(descriptions)


def test_unseen_and_missing_values(trained, tmp_path):
    frame = (
        make_frame(3)
        .iloc[[0, 0, 0]]
        .assign(城市=["z", "y", "a"], age=None, user_id=None, seen=pd.NaT)
    )
    frame["history"] = [[], None, []]
    found = predict(trained, frame)
    assert np.isfinite(found).all()
    close(found[0], found[1], 0)
    assert not np.allclose(found[0], found[2])
    trained.save(tmp_path / "model.keras")
    close(predict(keras.saving.load_model(tmp_path / "model.keras"), frame), found, 0)


def test_labels_are_never_features():
    frame = make_frame()
    model = table_model(frame)
    flipped = frame.assign(clicked="no", **{"watch time": 0})
    close(predict(model, flipped), predict(model, frame), 0)
    with pytest.raises(ValueError, match=r"`categorical` names 'clicked', which is a task's label"):
        mtl.table_input(frame, TASKS, categorical=["clicked"])


def test_tasks_may_have_the_names_of_the_tables_layers(tmp_path):
    tasks = [mtl.Task.regression(name) for name in ("table", "table_numbers", "bottom", "mean")]
    frame = pd.DataFrame({"a": [1.0, 2.0], **{task.name: [3.0, 5.0] for task in tasks}})
    model = mtl.models.shared_bottom(mtl.table_input(frame, tasks), tasks, bottom_units=2)
    model.compile(**QUICK)
    assert "table_rmse" in model.fit(frame, verbose=0).history
    model.save(tmp_path / "model.keras")
    loaded = mtl.load_model(tmp_path / "model.keras")
    close(predict(loaded, frame), predict(model, frame), 0)
    assert loaded.get_layer("table").description == model.get_layer("table").description


def test_large_vocabularies_are_capped_and_skewed_numbers_stay_bounded():
    frame = pd.DataFrame(
        {
            "item": np.r_[np.arange(300), [7] * 9, [8] * 6, [9] * 5],
            "views": np.r_[np.zeros(300), 10.0 ** np.arange(20)],
        }
    )
    features = mtl.table_input(frame, TASKS, categorical="item", max_tokens=2)
    model = mtl.models.shared_bottom(features, TASKS, bottom_units=())
    assert model.get_layer("table").encoder.categories[0]["tokens"] == ["7", "8"]
    assert np.abs(model.representation(frame.assign(views=frame["views"] * np.inf))).max() <= 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: f.drop(columns="age"), r"lacks the columns \['age'\]"),
        (lambda f: f.assign(age=["3", "old", None]), r"'age' must hold numbers, but has 'old'"),
        (
            lambda f: f.assign(seen="01/02/03"),
            r"'seen' must hold dates or times, but has '01/02/03'",
        ),
        (lambda f: f.assign(history="[1, 2]"), r"'history' must hold lists, but has '\[1, 2\]'"),
        (lambda f: f.assign(user_id=2.0**60), r"'user_id' must hold exact ids"),
        (lambda f: f.iloc[:0], r"table is empty"),
        (lambda f: pd.concat([f, f[["age"]]], axis=1), r"\['age'\] more than once"),
        (lambda f: f.to_numpy(), r"must be a pandas DataFrame"),
    ],
)
def test_a_bad_table_names_the_column_and_the_value(trained, change, message):
    with pytest.raises(ValueError, match=message):
        trained.predict(change(make_frame(3)))


def test_chunks_train_as_the_whole_table_does():
    frame = make_frame(192)

    def chunks():
        return (frame.iloc[start : start + 64] for start in range(0, 256, 64))

    models = []
    for data, epochs in ((frame, [2]), (chunks, [2]), (None, [1, 1])):
        keras.utils.set_random_seed(0)
        models.append(model := table_model(frame))
        model.compile("sgd", **QUICK)
        for count in epochs:
            model.fit(
                chunks() if data is None else data,
                batch_size=32,
                epochs=count,
                shuffle=False,
                verbose=0,
            )
        same_weights(model.weights, models[0].weights)
    close(model.predict(chunks, verbose=0)["clicked"], model.predict(frame, verbose=0)["clicked"])
    assert model.evaluate(chunks, verbose=0) == pytest.approx(model.evaluate(frame, verbose=0))
    with pytest.raises(ValueError, match="used up after one epoch"):
        model.fit(chunks(), epochs=2)
    with pytest.raises(ValueError, match="'age' must hold numbers"):
        model.fit(lambda: [frame] * 30 + [frame.assign(age="old")], verbose=0)

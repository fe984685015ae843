"""One rule matches labels from every source, and a misspelling is never a "no"."""

import functools

import keras
import numpy as np
import pandas as pd
import pytest

import mtl_keras as mtl
from mtl_keras import Task
from tests.helpers import QUICK, echo_model, score, tf_dataset

NAN = np.nan
YES, CASES = Task.binary("t", positive="yes"), Task.multiclass("t", ["a", "A", "New York"])


@pytest.mark.parametrize(
    ("task", "labels", "expected"),
    [
        (YES, ["yes", "no", "Yes", " yes", ""], [1, 0, 1, 1, NAN]),
        (YES, np.array([b"YES", b"no", b" "]), [1, 0, NAN]),
        (Task.binary("t", positive=1), [1, "1", 1.0, " 1.0", True, "2"], [1, 1, 1, 1, 1, 0]),
        (Task.binary("t", positive="1"), np.array([1, 2]), [1, 0]),
        (Task.binary("t", positive=0.1), np.float32([0.1, 0.2]), [1, 0]),
        (Task.binary("t", positive="é"), ["e\u0301", "e"], [1, 0]),
        (Task.binary("t"), ["TRUE", " false", "1", "0.5", ""], [1, 0, 1, 0.5, NAN]),
        (CASES, ["A", "a", " A", "new\xa0york", ""], [1, 0, 1, 2, NAN]),
        (Task.multiclass("t", ["007", "7"]), ["7", "007"], [1, 0]),
        (Task.multiclass("t", [10, 20], ignore_label=-1), ["20", "10.0", "-1"], [1, 0, NAN]),
        (Task.regression("t", ignore_label=-999), ["1.5", "-999", " -999.0"], [1.5, NAN, NAN]),
        (Task.regression("t", ignore_label="-999"), [1.5, -999], [1.5, NAN]),
        (Task.regression("t", ignore_label="n/a"), ["1.5", "N/A", " "], [1.5, NAN, NAN]),
        (Task.binary("t", positive="y", ignore_label=-999), ["y", "-999", "n"], [1, NAN, 0]),
        (Task.multilabel("t", 2), [[1, 0], None, [None, 1]], [[1, 0], [NAN, NAN], [NAN, 1]]),
        (Task.regression("t", 2), pd.Series([None, np.array([1, 2])]), [[NAN, NAN], [1, 2]]),
    ],
)
def test_labels_are_matched_whatever_their_spelling(task, labels, expected):
    x = np.zeros((len(expected), task.units))
    np.testing.assert_array_equal(echo_model([task]).read_labels(x, {"t": labels})[task], expected)


def test_lists_of_unlike_length_and_an_ambiguous_class_are_refused():
    with pytest.raises(ValueError, match=r"Task 't' has \[1\] in row 1.*\(2,\)"):
        echo_model([Task.multilabel("t", 2)]).read_labels(np.zeros((2, 2)), {"t": [[1, 0], [1]]})
    with pytest.raises(ValueError, match=r"'t' has the label 'Us'.*\['us', 'US'\]"):
        echo_model([Task.multiclass("t", ["us", "US"])]).read_labels(
            np.zeros((1, 2)), {"t": ["Us"]}
        )


def rows(labels):
    return np.ones((len(labels), 1), "float32"), {"t": np.array(labels)}


def batches(labels):
    return [rows(labels[start : start + 2]) for start in range(0, len(labels), 2)]


class Batches(keras.utils.PyDataset):
    def __init__(self, labels, **options):
        super().__init__(**options)
        self.batches = batches(labels)

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


def frame_of(labels):
    return pd.DataFrame({"a": np.arange(len(labels)), "t": labels})


SOURCES = {
    "arrays": rows,
    "table": lambda labels: (frame_of(labels),),
    "chunks": lambda labels: (lambda: [frame_of(labels[:2]), frame_of(labels[2:])],),
    "generator": lambda labels: (iter(batches(labels)),),
    "tf.data": lambda labels: (tf_dataset(rows(labels), 2),),
    "threads": lambda labels: (Batches(labels, workers=2),),
}


def model_for(source="arrays", positive=">50K"):
    tasks = [Task.binary("t", positive=positive)]
    if source in ("table", "chunks"):
        model = mtl.models.linear(mtl.table_input(frame_of("ab"), tasks), tasks)
    else:
        model = echo_model(tasks)
    model.compile("sgd", **QUICK)
    return model


TWO = ["<=50K", "<=50k", ">50K", "<=50K"]
DOTTED = [f"{label}." for label in TWO]
THIRD = r"'t' has the label '<=50K\.', but was trained on '>50K' and '<=50[Kk]' only"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("source", SOURCES)
def test_a_misspelt_positive_and_a_third_value_are_refused_from_every_source(source):
    data, model = SOURCES[source], model_for(source)
    with pytest.raises(ValueError, match=r"positive='>50K', which is not among.*'<=50K\.'"):
        model.fit(*data(DOTTED), verbose=0)
    with pytest.raises(ValueError, match=THIRD):
        model.fit(*data(TWO), validation_data=data(DOTTED), verbose=0)
    model.fit(*data(TWO), verbose=0)
    for method in (model.evaluate, functools.partial(model.fit, shuffle=False)):
        with pytest.raises(ValueError, match=THIRD):
            method(*data(DOTTED), verbose=0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_what_other_processes_load_is_seen_and_checked():
    model, options = model_for(), {"workers": 1, "use_multiprocessing": True}
    model.fit(Batches(TWO, **options), verbose=0)
    with pytest.raises(ValueError, match=THIRD):
        model.evaluate(Batches(TWO + DOTTED, **options), verbose=0)


def test_what_training_saw_is_saved_and_selected(tmp_path):
    model = model_for()
    with pytest.raises(ValueError, match=THIRD):
        model.fit(*rows(TWO + DOTTED), validation_split=0.5)
    with pytest.raises(ValueError, match="has the label '>5OK'"):
        model.fit(*rows(TWO), class_weight={">5OK": 3})
    model.fit(*rows(TWO), verbose=0)
    model.save(tmp_path / "model.keras")
    for other in (mtl.load_model(tmp_path / "model.keras"), model.select("t")):
        assert mtl.report(other, *rows(TWO)).loc["t", "labels"] == 4
        with pytest.raises(ValueError, match=THIRD):
            mtl.report(other, *rows(DOTTED))


def test_one_against_the_rest_takes_any_value_even_if_they_come_in_order():
    labels = ["cat", "dog", "cat", "dog", "eel", "fox"]
    streamed, stepped = model_for(positive="cat"), model_for(positive="cat")
    streamed.fit(iter(batches(labels)), steps_per_epoch=1, epochs=3, verbose=0)
    for batch in batches(labels):
        stepped.train_on_batch(*batch)
    for model in (streamed, stepped):
        assert score(model, *rows(["gnu", "cat"])) == score(model, *rows(["dog", "cat"]))


def test_labels_that_differ_from_the_positive_only_in_case_are_not_all_yes():
    with pytest.raises(ValueError, match=r"only the labels \['M', 'm'\].*0 and 1"):
        model_for(positive="M").fit(*rows(["M", "m"]))


def test_rows_that_do_not_count_may_hold_anything():
    tasks = [Task.binary("click"), Task.binary("t", positive="yes", given="click")]
    model, x = echo_model(tasks), np.ones((3, 1))
    model.compile("sgd", **QUICK)
    model.fit(x, {"click": [1, 1, 0], "t": ["yes", "no", "-"]}, verbose=0)
    model.read_labels(x, {"click": [1, 1, 0], "t": ["yes", "no", "?"]})
    with pytest.raises(ValueError, match="has the label '-'"):
        model.read_labels(x, {"click": [1, 1, 1], "t": ["yes", "no", "-"]})


def test_class_weights_are_matched_as_labels_are():
    model = model_for(positive="yes")
    model.compile(keras.optimizers.SGD(0.0), **QUICK)
    x, y = rows(["yes", "no"])
    found = model.train_on_batch(x, y, class_weight={"YES": 3})[0]
    assert found == pytest.approx((3 * np.log1p(np.e**-1) + np.log1p(np.e)) / 2)

"""Labels as users really have them, and labels that are wrong."""

import keras
import numpy as np
import pandas as pd
import pytest
from keras import ops

import mtl_keras as mtl
from mtl_keras import Task
from tests.helpers import QUICK, close, echo_model, raw, same_weights, score

X = np.float32([[1, 0, 0], [0, 2, 0], [0, 0, 3], [1, 1, 0]])
CLEAN = {"click": [1, 0, np.nan, 1], "pet": [2, np.nan, 0, 1], "price": [1.0, 2.0, np.nan, 4.0]}


def model_of(click=None, pet=None, price=None):
    tasks = [
        click or Task.binary("click"),
        pet or Task.multiclass("pet", 3),
        price or Task.regression("price"),
    ]
    model = echo_model(tasks)
    model.compile(**QUICK)
    return model


@pytest.mark.parametrize(
    ("task", "labels"),
    [
        (Task.binary("click"), [True, False, None, True]),
        (Task.binary("click"), pd.Series([True, False, pd.NA, True], [9, 3, 1, 0], "boolean")),
        (Task.binary("click", ignore_label=-1), np.int8([[1], [0], [-1], [1]])),
        (Task.binary("click", positive="是"), ["是", "no", np.nan, "是"]),
        (Task.binary("click", positive=2), pd.array([2, 1, None, 2], "Int64")),
        (
            Task.multiclass("pet", ["dog", "cat", "eel"]),
            pd.Categorical(["eel", None, "dog", "cat"]),
        ),
        (
            Task.multiclass("pet", ["dog", "cat", "eel"], ignore_label="?"),
            np.array([b"eel", b"?", b"dog", b"cat"]),
        ),
        (Task.multiclass("pet", np.array([10, 20, 5])), [5.0, np.nan, 10.0, 20.0]),
        (Task.multiclass("pet", 3), [[0, 0, 1], [0, 0, 0], [1, 0, 0], [0, 1, 0]]),
        (Task.regression("price"), pd.array([1, 2, None, 4], "Float64")),
        (Task.regression("price", ignore_label=-999), ops.convert_to_tensor([1, 2, -999, 4])),
    ],
)
def test_other_spellings_give_the_same_scores(task, labels):
    expected = model_of().test_on_batch(X, CLEAN)
    close(model_of(**{task.name: task}).test_on_batch(X, {**CLEAN, task.name: labels}), expected)


def test_a_table_of_labels_may_hold_other_columns():
    frame = pd.DataFrame({"note": list("abcd"), **dict(reversed(CLEAN.items()))})
    model = model_of()
    assert score(model, X, frame) == score(model, X, CLEAN)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"click": [1, 0, 2, 1]}, r"'click' has the label 2.*positive="),
        ({"click": ["y", "n", "y", "y"]}, r"'click' has the label 'y'.*positive="),
        ({"pet": [0, 1, 3, 1]}, r"'pet' has the label 3.*0 to 2"),
        ({"pet": [0, -1, 2, 1]}, r"'pet' has the label -1.*ignore_label"),
        ({"pet": [0, 0.5, 2, 1]}, r"'pet' has the label 0.5"),
        ({"price": [1, np.inf, 2, 1]}, r"'price' has the label inf.*finite"),
        ({"price": np.ones((4, 2))}, r"'price' has labels shaped \(4, 2\).*\(rows, 1\)"),
        ({"price": [1, 2, 3]}, r"'price' has 3 labels for 4 rows"),
        ({"click": [np.nan] * 4}, r"'click' has no label in any training row.*loss weight of 0"),
        ({"click": None}, r"no labels for \['click'\]"),
        ({"clik": [1, 0, 1, 1]}, r"\['clik'\].*\['click', 'pet', 'price'\]"),
    ],
)
def test_bad_labels_are_refused_with_the_model_unchanged(change, message):
    model = model_of()
    before = model.get_weights()
    y = {name: labels for name, labels in {**CLEAN, **change}.items() if labels is not None}
    with pytest.raises(ValueError, match=message):
        model.fit(X, y, verbose=0)
    same_weights(model.weights, before, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_weight": {"pet": [1, -1, 1, 1]}}, r"'pet' has the `sample_weight` -1.*0 or more"),
        ({"sample_weight": [1, 1, 1]}, r"'click' has a `sample_weight` shaped \(3,\)"),
        ({"class_weight": {"click": {1: -2}}}, r"class_weight\['click'\]\[1\].*-2"),
        ({"class_weight": {"pet": {7: 2}}}, r"'pet' has a `class_weight` for 7.*\[0, 1, 2\]"),
        ({"class_weight": {"price": {1: 2}}}, r"'price' has no classes"),
        ({"class_weight": {0: 1, 1: 2}}, r"dict by task"),
        ({"validation_data": (X, {**CLEAN, "pet": [9] * 4})}, r"'pet' has the label 9"),
        ({"validation_split": 0.9}, r"`validation_split`=0.9"),
        ({"x": X[:, :2]}, r"shape"),
    ],
)
def test_bad_fit_arguments_are_refused_with_the_model_unchanged(options, message):
    model = model_of()
    before = model.get_weights()
    with pytest.raises(ValueError, match=message):
        model.fit(**{"x": X, "y": CLEAN, "verbose": 0, **options})
    same_weights(model.weights, before, 0)


def test_a_positive_label_that_never_occurs_is_refused():
    with pytest.raises(ValueError, match="positive='yse'"):
        model_of(click=Task.binary("click", positive="yse")).fit(
            X, {**CLEAN, "click": ["yes", "no"] * 2}
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_weights": {"pet": -1}}, r"loss_weights\['pet'\].*0 or more.*-1"),
        ({"loss_weights": {"pets": 1}}, r"\['pets'\].*\['click', 'pet', 'price'\]"),
        ({"loss_weights": [0, 0, 0]}, r"no task above 0"),
        ({"loss": ["mse"]}, r"`loss` is a list of 1"),
        ({"loss": {"price": "poisson"}}, r"raw targets.*standardize=False"),
        ({"loss": {"price": "binary_crossentropy"}}, r"does not suit the regression task 'price'"),
        ({"loss": {"price": "msee"}}, r"'price'.*'msee'"),
        ({"metrics": {"price": "auc"}}, r"'price'.*'auc'"),
        ({"balancer": "gradnrom"}, r"gradnorm.*'gradnrom'"),
        ({"balancer": ("mgda", "dwa")}, r"a loss balancer, then a gradient"),
        ({"balancer": "pcgrad"}, r"PCGrad.*share none"),
        ({"balancer": "dwa", "schedule": mtl.schedules.Alternating()}, r"one or the other"),
        ({"task_optimizers": {"pets": "sgd"}}, r"task_optimizers.*\['pets'\]"),
    ],
)
def test_a_bad_compile_leaves_the_earlier_one_in_place(options, message):
    model = model_of()
    optimizer = model.optimizer
    with pytest.raises(ValueError, match=message):
        model.compile(**options)
    assert model.optimizer is optimizer


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Task.binary(""), "non-empty string"),
        (lambda: Task.multiclass("pet", 1), "`classes`.*2 or more"),
        (lambda: Task.multiclass("pet", ["a", "a"]), "each once"),
        (lambda: Task.regression("price", mean=1), "both `mean` and `std`"),
        (lambda: Task.regression("price", mean=1, std=0), "`std` must be above 0"),
        (lambda: mtl.models.mmoe(keras.Input((2,)), [Task.binary("a")] * 2), "two tasks named 'a'"),
        (lambda: echo_model([Task.binary("a"), raw("b", given="c")]), r"given='c'.*\['a'\]"),
        (
            lambda: echo_model([Task.binary("a", given="b"), Task.binary("b", given="a")]),
            "back to itself",
        ),
        (
            lambda: mtl.MultiTaskModel(x := keras.Input((1,)), {"a": x * 2}, [Task.binary("a")]),
            "task.head",
        ),
        (
            lambda: mtl.MultiTaskModel(x := keras.Input((1,)), {"b": x * 2}, [raw("a")]),
            r"\['a'\] have no output",
        ),
    ],
)
def test_bad_tasks_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()

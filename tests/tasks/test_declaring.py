"""What is particular to one kind of task: its arguments, its values and its refusals."""

import dataclasses

import keras
import numpy as np
import pytest
from keras import ops
from scipy import special, stats

import mtl_keras as mtl
from mtl_keras import Task
from tests.helpers import QUICK, array, close, raw, score

X = np.random.default_rng(0).normal(size=(8, 2)).astype("float32")


def linear(task, **options):
    model = mtl.models.linear(keras.Input((2,)), [task], strength=0)
    model.compile("sgd", **options, **QUICK)
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Task.quantile("wait", [0.5, 1]), r"`quantiles`.*below 1.*\[0.5, 1\]"),
        (lambda: Task.quantile("wait", 0), r"`quantiles`.*above 0.*\[0\]"),
        (lambda: Task.quantile("wait", [0.9, 0.1]), "`quantiles` must be rising"),
        (lambda: Task.quantile("wait", []), "`quantiles`"),
        (lambda: Task.quantile("wait", ["median"]), "`quantiles`"),
        (lambda: Task.ordinal("wait", ["A"]), "`classes` must list two or more"),
        (lambda: Task.direction("wait", 1), "`units`"),
        (lambda: Task.count("wait", 0), "`units`"),
        (lambda: Task.count("wait", main_metric="auc"), "`main_metric`.*'deviance'"),
        (lambda: Task.count("wait", main_metric="calibration"), "`main_metric`"),
    ],
)
def test_a_bad_argument_names_the_task(make, message):
    with pytest.raises(ValueError, match=f"Task 'wait': {message}"):
        make()


def test_a_grade_outside_the_list_names_the_task_and_the_grades():
    model = linear(Task.ordinal("grade", ["C", "B", "A"]))
    with pytest.raises(ValueError, match=r"Task 'grade' has the label 'F'.*\['C', 'B', 'A'\]"):
        model.fit(X[:3], ["A", "F", "C"], verbose=0)


def test_grades_keep_the_order_of_their_list_and_their_shares_at_the_start():
    model = linear(Task.ordinal("grade", ["C", "B", "A"]))
    model.optimizer.learning_rate = 0
    model.fit(X * 0, ["A", "C", "C", " c", "B", "B", "C", "C"], verbose=0)
    close(model.predict_on_batch(X[:1] * 0)["grade"], [[5 / 8, 2 / 8, 1 / 8]])


def test_quantiles_never_cross_even_far_from_the_data():
    model = linear(Task.quantile("wait", [0.1, 0.5, 0.9]))
    model.fit(X, X[:, 0] ** 2, verbose=0)
    assert (np.diff(model.predict_on_batch(X * 1000)["wait"]) >= 0).all()


def test_an_amount_has_the_likelihood_of_a_hurdle_and_a_gamma_distribution():
    task, amounts = Task.zero_inflated("spend"), np.float32([[0], [0.2], [3], [900]] * 2)
    chance, mean = special.expit(X[:, :1]), np.exp(X[:, 1:])
    with np.errstate(all="ignore"):
        above = stats.expon.logpdf(amounts, scale=mean) - stats.expon.logpdf(amounts, scale=amounts)
    expected = -np.where(amounts > 0, np.log(chance) + above, np.log(1 - chance))
    close(task.loss(*map(ops.convert_to_tensor, (amounts, X))), expected, 1e-4)
    close(task.link(ops.convert_to_tensor(X)), chance * mean)


@pytest.mark.parametrize("loss", ["poisson", "msle", keras.losses.Poisson()])
@pytest.mark.parametrize("task", [Task.regression("visits"), raw("visits")], ids=repr)
def test_a_loss_that_needs_positive_predictions_points_to_counts(task, loss):
    with pytest.raises(ValueError, match=r"'visits'.*Use Task.count"):
        linear(task, loss=loss)


def test_such_a_loss_trains_a_count_or_a_positive_output():
    counts = np.arange(8.0)[:, None]
    x = keras.Input((2,))
    own = mtl.MultiTaskModel(x, {"visits": keras.layers.Dense(1, "softplus")(x)}, [raw("visits")])
    own.compile(loss="poisson", **QUICK)
    for model in (own, linear(Task.count("visits"), loss="poisson")):
        means = model.predict_on_batch(X)["visits"]
        close(score(model, X, counts)["loss"], np.mean(means - counts * np.log(means)), 1e-4)


@keras.saving.register_keras_serializable("tests")
@dataclasses.dataclass(frozen=True)
class Expectile(Task):
    level: float = 0.5

    def loss(self, labels, parameters):
        errors = labels - parameters
        return ops.where(errors > 0, self.level, 1 - self.level) * ops.square(errors)


def test_the_settings_of_a_users_kind_are_saved(tmp_path):
    model = linear(Expectile("high", 0.9))
    model.fit(X, X[:, 0], verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = mtl.load_model(tmp_path / "model.keras")
    errors = X[:, :1] - array(model(X)["high"])
    close(score(loaded, X, X[:, 0])["loss"], np.mean(np.abs(0.9 - (errors < 0)) * errors**2))


def test_a_users_kind_that_would_go_wrong_is_refused():
    class Pooled(Task):
        def loss(self, labels, parameters):
            return ops.mean(ops.square(labels - parameters))

    class Unstartable(Expectile):
        def starting_bias(self, labels, weights):
            return np.nan

    with pytest.raises(ValueError, match="Task 'own' has a `loss` that returns the shape"):
        linear(Pooled("own")).fit(X, X[:, 0], verbose=0)
    with pytest.raises(ValueError, match="Task 'own' has the `starting_bias` nan"):
        linear(Unstartable("own")).fit(X, X[:, 0], verbose=0)
    with pytest.raises(TypeError, match="would not be saved"):
        type("WithArguments", (Task,), {"__init__": lambda self, level: None})

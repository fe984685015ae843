"""Every kind of task, with labels from a planted model, and independent references."""

import dataclasses
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import special, stats
from sklearn import metrics

from mtl_keras import Task
from tests.helpers import ROOT, examples

# The manual's own kind, without the lines that try it out.
_manual = {"__name__": "manual"}
exec(examples(ROOT / "docs/extending.md")[0].split("\nx = ")[0], _manual)
TimeToEvent = _manual["TimeToEvent"]
LEVELS = np.array([0.1, 0.5, 0.9])


@dataclasses.dataclass
class Case:
    """`plant(x, rng)` gives labels, and the predictions of the model that drew them.

    `scores` and `loss` take labels and predictions. The loss may need more than those.
    """

    make: Callable
    plant: Callable
    scores: dict
    bad_label: object
    loss: Callable | None = None


def chances(x, rng, units):
    truth = special.expit(x[:, :units] - 1)
    return rng.random(truth.shape) < truth, truth


def draw_class(truth, rng):
    return (rng.random((len(truth), 1)) > truth.cumsum(axis=1)[:, :-1]).sum(axis=1), truth


def grades(x, rng):
    below = special.expit(np.array([-1.5, 0.0, 2.5]) - 2 * x[:, :1])
    return draw_class(np.diff(below, prepend=0, append=1), rng)


def waits(x, rng):
    """Skewed noise, whose size depends on a feature."""
    centre, size = 100 + 20 * x[:, :1], 10 + 4 * x[:, 1:2]
    return centre + size * rng.exponential(size=size.shape), centre - size * np.log(1 - LEVELS)


def spend(x, rng):
    """Its tail is not log-normal, so a log-normal fit would miss its mean."""
    chance, mean = special.expit(x[:, :1] - 0.5), 50 * np.exp(0.7 * x[:, 1:2])
    return (rng.random(mean.shape) < chance) * rng.exponential(mean), chance * mean


def normals(x, rng):
    vectors = np.column_stack([x[:, 0], -x[:, 1], np.full(len(x), 1.5)])
    truth = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    return 7 * (truth + rng.normal(0, 0.2, truth.shape)), truth


def lifetimes(x, rng):
    mean = 30 * np.exp(x[:, :1])
    times, ends = rng.exponential(mean), rng.uniform(5, 80, mean.shape)
    return np.hstack([np.minimum(times, ends), times < ends]), mean


def degrees(y, p):
    cosines = (y * p).sum(axis=1) / np.linalg.norm(y, axis=1) / np.linalg.norm(p, axis=1)
    return np.degrees(np.arccos(cosines))


def harrell(y, p):
    comparable = (y[:, None, 0] < y[:, 0]) & (y[:, 1:] == 1)
    return (p < p.T)[comparable].mean()


def median(p):
    return (p.cumsum(axis=1) >= 0.5).argmax(axis=1)


def by_unit(score, **options):
    return lambda y, p: np.mean([score(*pair, **options) for pair in zip(y.T, p.T, strict=True)])


def by_class(score):
    return lambda y, p: by_unit(score)(np.eye(p.shape[1])[y.astype(int)], p)


def iou(y, guesses):
    table = metrics.confusion_matrix(y, guesses)
    return np.mean(table.diagonal() / (table.sum(axis=0) + table.sum(axis=1) - table.diagonal()))


GUESSES = {
    "accuracy": metrics.accuracy_score,
    "balanced_accuracy": metrics.balanced_accuracy_score,
    "mean_iou": iou,
}
CORRELATIONS = {
    "pearson": by_unit(lambda y, p: stats.pearsonr(y, p).statistic),
    "spearman": by_unit(lambda y, p: stats.spearmanr(y, p).statistic),
}
CALIBRATION = {"calibration": lambda y, p: p.mean() / y.mean()}
NUMBERS = {
    "rmse": lambda y, p: np.sqrt(np.mean((y - p) ** 2)),
    "mae": lambda y, p: np.abs(y - p).mean(),
    "r2": lambda y, p: np.mean(1 - ((y - p) ** 2).mean(axis=0) / y.var(axis=0)),
    **CORRELATIONS,
    **CALIBRATION,
}
YES_OR_NO = {
    "auc": by_unit(metrics.roc_auc_score),
    "average_precision": by_unit(metrics.average_precision_score),
    "log_loss": lambda y, p: -stats.bernoulli.logpmf(y, p).mean(),
    "f1": lambda y, p: by_unit(metrics.f1_score)(y, p > 0.5),
    **{name: lambda y, p, f=f: by_unit(f)(y, p > 0.5) for name, f in GUESSES.items()},
    **CORRELATIONS,
    **CALIBRATION,
}
CLASSES = {
    "auc": by_class(metrics.roc_auc_score),
    "average_precision": by_class(metrics.average_precision_score),
    "log_loss": lambda y, p: -np.log(p[np.arange(len(y)), y.astype(int)]).mean(),
    "f1": lambda y, p: metrics.f1_score(y, p.argmax(axis=1), average="macro"),
    **{name: lambda y, p, f=f: f(y, p.argmax(axis=1)) for name, f in GUESSES.items()},
}
CASES = {
    "binary": Case(Task.binary, partial(chances, units=1), YES_OR_NO, 2, YES_OR_NO["log_loss"]),
    "multilabel": Case(
        partial(Task.multilabel, num_labels=2),
        partial(chances, units=2),
        YES_OR_NO,
        -1,
        YES_OR_NO["log_loss"],
    ),
    "multiclass": Case(
        partial(Task.multiclass, classes=3),
        lambda x, rng: draw_class(special.softmax(x @ [[2, 0, -1], [0, 1, 0]] + [0, 1, 0], 1), rng),
        CLASSES,
        3,
        CLASSES["log_loss"],
    ),
    "ordinal": Case(
        partial(Task.ordinal, classes=[0, 1, 2, 3]),
        grades,
        {
            **CLASSES,
            "mae": lambda y, p: np.abs(y - median(p)).mean(),
            "kappa": lambda y, p: (
                1 - np.mean((y - median(p)) ** 2) / np.mean((y[:, None] - median(p)) ** 2)
            ),
            **{
                name: lambda y, p, f=f: f(y[:, None], p @ np.arange(4)[:, None])
                for name, f in CORRELATIONS.items()
            },
        },
        4,
        CLASSES["log_loss"],
    ),
    "regression": Case(
        partial(Task.regression, units=2),
        lambda x, rng: (rng.normal(50 + 10 * x, 3), 50 + 10 * x),
        {**NUMBERS, "angular_error": lambda y, p: degrees(y, p).mean()},
        np.inf,
    ),
    "count": Case(
        partial(Task.count, units=2),
        lambda x, rng: (rng.poisson(mean := np.exp(x * [1, -0.5] + [0, 3])), mean),
        {**NUMBERS, "deviance": by_unit(metrics.mean_poisson_deviance)},
        -1,
        lambda y, p: np.mean(stats.poisson.logpmf(y, y) - stats.poisson.logpmf(y, p)),
    ),
    "quantile": Case(
        partial(Task.quantile, quantiles=LEVELS),
        waits,
        {
            "pinball": lambda y, p: np.mean(
                [metrics.mean_pinball_loss(y, p[:, i], alpha=a) for i, a in enumerate(LEVELS)]
            ),
            **{
                f"coverage_{level}": lambda y, p, i=i: np.mean(y[:, 0] <= p[:, i])
                for i, level in enumerate(LEVELS)
            },
        },
        np.inf,
    ),
    "zero_inflated": Case(Task.zero_inflated, spend, NUMBERS, -0.5),
    "direction": Case(
        Task.direction,
        normals,
        {
            "angular_error": lambda y, p: degrees(y, p).mean(),
            "median_angular_error": lambda y, p: np.median(degrees(y, p)),
            **{
                f"within_{limit}": lambda y, p, limit=limit: np.mean(degrees(y, p) < limit)
                for limit in (11.25, 22.5, 30)
            },
        },
        0,
        lambda y, p: 1 - np.cos(np.radians(degrees(y, p))).mean(),
    ),
    "TimeToEvent": Case(
        TimeToEvent,
        lifetimes,
        {"concordance": harrell},
        -3,
        # The negative log likelihood, less that of the best mean for each row.
        lambda y, p: (
            -np.where(
                y[:, 1],
                stats.expon.logpdf(y[:, 0], scale=p[:, 0])
                - stats.expon.logpdf(y[:, 0], scale=y[:, 0]),
                stats.expon.logsf(y[:, 0], scale=p[:, 0]),
            ).mean()
        ),
    ),
}


def planted(kind, rows=96, seed=0):
    """Two features, labels as floats, and the true predictions."""
    x = np.random.default_rng(0).uniform(-1.5, 1.5, (rows, 2)).astype("float32")
    labels, truth = CASES[kind].plant(x, np.random.default_rng(seed + 1))
    return x, labels.astype(float), truth

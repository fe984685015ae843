"""Gains over the single-task baseline, and whether they stand clear of the noise."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from scipy import stats

from mtl_keras.analysis.runs import Run
from mtl_keras.tasks import Task


@dataclasses.dataclass(frozen=True)
class Gain:
    """A gain in percent, positive when better, with the half-width of its 95% interval.

    The margin is NaN where it cannot be known, as with one seed.
    """

    value: float
    margin: float

    @property
    def is_clear(self) -> bool:
        return bool(abs(self.value) > self.margin)

    def __str__(self) -> str:
        margin = "" if np.isnan(self.margin) else f" ± {self.margin:.2f}"
        return f"{self.value:+.2f}%{margin}"

    @property
    def verdict(self) -> str:
        if np.isnan(self.margin):
            return "no verdict"
        if not self.is_clear:
            return "no clear difference"
        return "better" if self.value > 0 else "worse"


def gain(
    tasks: Sequence[Task], runs: Sequence[Run], rivals: Sequence[Run], baseline: Sequence[Run]
) -> Gain:
    """How much better `runs` test than `rivals`, relative to `baseline` and averaged over `tasks`.

    Against the baseline itself this is minus Delta-m (Maninis et al. 2019). The interval adds two
    noises: that between seeds, and that of the test rows, from a jackknife over folds.
    """
    factors = _factors(tasks, scores(tasks, baseline, "test"))
    counted = np.isfinite(factors)
    if not counted.any():
        return Gain(np.nan, np.nan)

    def level(some: Sequence[Run], field: str) -> np.ndarray:
        return (np.moveaxis(scores(tasks, some, field), 1, -1) * factors)[..., counted].mean(
            axis=-1
        )

    ours, theirs = level(runs, "test"), level(rivals, "test")
    if min(len(ours), len(theirs)) < 2:  # The noise between seeds is unknown.
        return Gain(ours.mean() - theirs.mean(), np.nan)
    folds = level(runs, "without_fold").mean(axis=0) - level(rivals, "without_fold").mean(axis=0)
    parts = [(v.var(ddof=1) / len(v), len(v) - 1) for v in (ours, theirs)]
    parts.append(((len(folds) - 1) * folds.var(), max(len(folds) - 1, 1)))
    variance = sum(part for part, _ in parts)
    # Welch and Satterthwaite's degrees of freedom.
    freedom = variance**2 / sum(part**2 / n for part, n in parts) if variance > 1e-30 else 1
    return Gain(ours.mean() - theirs.mean(), stats.t.ppf(0.975, freedom) * np.sqrt(variance))


def validation_gains(
    tasks: Sequence[Task], runs: Sequence[Run], baseline: Sequence[Run]
) -> np.ndarray:
    """Each run's mean gain on the validation rows."""
    reference = scores(tasks, baseline, "validation")
    gains = (scores(tasks, runs, "validation") - reference.mean(axis=0)) * _factors(
        tasks, reference
    )
    return np.ma.filled(np.ma.masked_invalid(gains).mean(axis=1), 0.0)


def scores(tasks: Sequence[Task], runs: Sequence[Run], field: str) -> np.ndarray:
    """Shaped (runs, tasks, ...)."""
    return np.array([[getattr(run, field)[task.name] for task in tasks] for run in runs])


def _factors(tasks: Sequence[Task], baseline: np.ndarray) -> np.ndarray:
    """Turn scores into signed percentages of the baseline's; NaN where that is 0 or undefined."""
    means = baseline.mean(axis=0)
    signs = np.array([1 if t.all_scores[t.main_metric].direction == "max" else -1 for t in tasks])
    return 100 * signs / np.where(means == 0, np.nan, np.abs(means))

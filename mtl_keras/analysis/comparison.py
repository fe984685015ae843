"""The result of `compare`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from mtl_keras.analysis.gains import Gain, gain, scores, validation_gains
from mtl_keras.analysis.runs import Run
from mtl_keras.analysis.splitting import Splits
from mtl_keras.tasks import Task
from mtl_keras.training.model import MultiTaskModel

BASELINE = "single task"


def require_distinct_columns(tasks: Sequence[Task]) -> None:
    if clashing := [task.name for task in tasks if task.name in ("mean", "validation")]:
        raise ValueError(
            f"The gain of task {clashing[0]!r} would be overwritten by the comparison's own column "
            f"'{clashing[0]}_gain'. Rename the task."
        )


class Comparison:
    """Candidates beside single-task baselines. Printing it gives the table and the summary.

    Attributes:
        table: A row for the baseline and for each candidate, with test figures. Gains are in
            percent and positive when better.
        best: The trained model of the candidate that won on validation, at its best seed.
        best_name: That candidate's name.
        summary: The findings, in sentences.
        failures: Why each candidate that failed did so.
        splits: The `train`, `validation` and `test` rows, each an (x, y) pair.
    """

    best: MultiTaskModel

    def __init__(
        self,
        tasks: Sequence[Task],
        runs: Mapping[str, Sequence[Run]],
        failures: Mapping[str, str],
        splits: Splits,
    ) -> None:
        self.tasks, self.runs, self.failures, self.splits = tasks, runs, dict(failures), splits
        candidates = [name for name in runs if name != BASELINE]
        self.best_name = max(candidates, key=lambda name: self._validation(name).mean())
        self.best_history = runs[self.best_name][self._validation(self.best_name).argmax()].history
        rows = {name: self._row(name) for name in runs}
        rows |= {name: {"verdict": f"failed: {reason}"} for name, reason in failures.items()}
        self.table = pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="model"))
        self.summary = self._summarise(candidates)

    def gain(self, name: str, task: Task | None = None, over: str = BASELINE) -> Gain:
        """A candidate's gain on one task, or its mean gain, with a 95% margin."""
        return gain(
            [task] if task else self.tasks, self.runs[name], self.runs[over], self.runs[BASELINE]
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one HTML file that holds the table, the summary and the pictures."""
        from mtl_keras.analysis.page import render  # Loads the plotting libraries.

        Path(path).write_text(render(self), encoding="utf-8")

    def __repr__(self) -> str:
        return "\n".join([self.table.round(4).T.to_string(), "", *self.summary])

    def _validation(self, name: str) -> Any:
        return validation_gains(self.tasks, self.runs[name], self.runs[BASELINE])

    def _row(self, name: str) -> dict[str, Any]:
        runs, row = self.runs[name], {}
        for task, values in zip(self.tasks, scores(self.tasks, runs, "test").T, strict=True):
            row[f"{task.name}_{task.main_metric}"] = values.mean()
            row[f"{task.name}_std"] = pd.Series(values).std()
            row[f"{task.name}_gain"] = self.gain(name, task).value
        mean = self.gain(name)
        is_baseline = name == BASELINE
        return row | {
            "mean_gain": mean.value,
            "mean_gain_margin": 0.0 if is_baseline else mean.margin,
            "verdict": "baseline" if is_baseline else mean.verdict,
            "negative_transfer": ", ".join(self._harmed(name)),
            "validation_gain": self._validation(name).mean(),
            "parameters": runs[0].parameters,
            "seconds": sum(run.seconds for run in runs) / len(runs),
        }

    def _harmed(self, name: str) -> list[str]:
        return [task.name for task in self.tasks if self.gain(name, task).verdict == "worse"]

    def _summarise(self, candidates: Sequence[str]) -> list[str]:
        best, overall = self.best_name, self.gain(self.best_name)
        meaning = {"better": "sharing helps", "worse": "separate models are better"}
        lines = [
            f"{best!r} was the best candidate on validation. On test its mean gain over "
            f"single-task models is {overall}: "
            f"{meaning.get(overall.verdict, overall.verdict)}."
        ]
        if tied := [n for n in candidates if n != best and not self.gain(n, over=best).is_clear]:
            lines.append(f"There is no clear difference between {best!r} and {tied}.")
        lines += [
            f"Negative transfer: {n!r} is worse than single-task on {harmed}."
            for n in candidates
            if (harmed := self._harmed(n))
        ]
        if undefined := [t.name for t in self.tasks if pd.isna(self.gain(best, t).value)]:
            lines.append(
                f"The gain is undefined on {undefined} (one class, no labels or a score of 0), "
                "so the mean omits them."
            )
        if len(self.runs[best]) == 1:
            lines.append(
                "With one seed, the noise of training is unknown. For a verdict, use 3 or more."
            )
        return lines + [f"{name!r} failed: {reason}" for name, reason in self.failures.items()]

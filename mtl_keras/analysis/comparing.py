"""`compare`: does sharing help, and which way of sharing?"""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mtl_keras import checks
from mtl_keras.analysis.comparison import BASELINE, Comparison, require_distinct_columns
from mtl_keras.analysis.gains import validation_gains
from mtl_keras.analysis.runs import Make, Run, Runner
from mtl_keras.analysis.splitting import make_splits
from mtl_keras.tasks import Task, check_tasks


def compare(
    candidates: Mapping[str, Make],
    tasks: Sequence[Task],
    x: Any,
    y: Any = None,
    seeds: int | Sequence[int] = 3,
    epochs: int = 30,
    *,
    batch_size: int = 256,
    patience: int = 3,
    groups: Any = None,
    held_out: float = 0.3,
    validation_data: Any = None,
    test_data: Any = None,
    table_options: Mapping[str, Any] | None = None,
    folder: str | os.PathLike[str] | None = None,
    verbose: bool = True,
) -> Comparison:
    """Trains single-task baselines and every candidate on the same splits and seeds.

    It chooses on validation and reports on test. A baseline is the first candidate that works, cut
    down to one task, without its balancer. Each run calls `keras.utils.set_random_seed`.

    Args:
        candidates: By name, a function `make(x, tasks)` that returns a compiled model. Its `x` is
            symbolic: `keras.Input`s for arrays, or `table_input` of the training rows.
        x: Arrays or a table, which may hold the labels.
        seeds: How many, or which. One seed gives scores, but no verdict.
        epochs: The most for one run. It stops once `val_loss` has not fallen for `patience`
            epochs, and goes back to its best.
        groups: A column's name or an array. Rows of one group, such as a user, stay in one split.
        held_out: The share of rows or groups that is halved into validation and test.
        validation_data: With `test_data`, ready-made splits; `x` is then all for training.
        table_options: Arguments for `mtl.table_input`, such as `exclude`.
        folder: Keeps finished runs, so that the same call resumes. A changed candidate, setting or
            data set is trained again, and so is a model with a loss or layer of your own.
    """
    is_valid = (
        isinstance(candidates, Mapping) and candidates and all(map(callable, candidates.values()))
    )
    if not is_valid or BASELINE in candidates:
        raise ValueError(
            f"`candidates` must map names other than {BASELINE!r} to functions make(x, tasks). "
            f"Received: {candidates!r}."
        )
    tasks = check_tasks(tasks)
    require_distinct_columns(tasks)
    seeds = (
        list(seeds)
        if isinstance(seeds, Sequence)
        else list(range(checks.whole_number("seeds", seeds, maximum=checks.MOST_COPIES)))
    )
    if not seeds or len({checks.whole_number("seeds", seed, 0) for seed in seeds}) < len(seeds):
        raise ValueError(
            f"`seeds` must be a count, or a list of different seeds. Received: {seeds}."
        )
    options = {"epochs": epochs, "batch_size": batch_size, "patience": patience}
    options = {name: checks.whole_number(name, value) for name, value in options.items()}
    splits = make_splits(
        [task.name for task in tasks], x, y, groups, validation_data, test_data, held_out
    )
    runner = Runner(
        tasks, splits, options, table_options or {}, None if folder is None else Path(folder)
    )
    runner.inputs()  # A bad table is nobody's failure in particular, so it should raise here.
    progress = _Progress(len(seeds) * (len(candidates) + len(tasks)), verbose)

    runs: dict[str, list[Run]] = {}
    failures: dict[str, Exception] = {}
    best_model, best_gain = None, float("-inf")
    for name, make in candidates.items():
        try:
            done = [progress.show(name, seed, runner.run(make, seed)) for seed in seeds]
            if BASELINE not in runs:
                runs[BASELINE] = [_baseline(runner, make, seed, progress) for seed in seeds]
        except Exception as error:
            failures[name] = error
            warnings.warn(f"Candidate {name!r} failed: {error}", RuntimeWarning, stacklevel=2)
            continue
        runs[name] = [run for run, _ in done]
        gains = validation_gains(tasks, runs[name], runs[BASELINE])
        if gains.mean() > best_gain:
            best_model, best_gain = done[gains.argmax()][1], gains.mean()
    if best_model is None:
        raise next(iter(failures.values()))
    reasons = {name: f"{type(error).__name__}: {error}" for name, error in failures.items()}
    comparison = Comparison(tasks, runs, reasons, splits)
    comparison.best = best_model()
    return comparison


class _Progress:
    def __init__(self, total: int, verbose: bool) -> None:
        self._total, self._verbose, self._done = total, verbose, 0

    def show(self, name: str, seed: int, result: tuple[Run, Callable[[], Any]]) -> tuple[Run, Any]:
        self._done += 1
        run = result[0]
        if self._verbose:
            scores = ", ".join(f"{task} {score:.4g}" for task, score in run.validation.items())
            print(
                f"[{self._done}/{self._total}] {name}, seed {seed}: {len(run.history['loss'])} "
                f"epochs in {run.seconds:.0f} s; validation {scores}",
                flush=True,
            )
        return result


def _baseline(runner: Runner, make: Make, seed: int, progress: _Progress) -> Run:
    return Run.together(
        [progress.show(BASELINE, seed, runner.run(make, seed, task))[0] for task in runner.tasks]
    )

"""Trains and scores one model of a comparison, or finds that it has been done already."""

import dataclasses
import json
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd

from mtl_keras import checks
from mtl_keras.analysis.identity import blueprint, run_key
from mtl_keras.analysis.reuse import StandIns
from mtl_keras.analysis.scores import score_tasks
from mtl_keras.analysis.splitting import Splits
from mtl_keras.datasets.splits import Split
from mtl_keras.tables import table_input
from mtl_keras.tasks import Task
from mtl_keras.training.model import MultiTaskModel

Make = Callable[[Any, list[Task]], MultiTaskModel]


@dataclasses.dataclass
class Run:
    """Each task's main metric. `without_fold` has the test score with each fold left out."""

    validation: dict[str, float]
    test: dict[str, float]
    without_fold: dict[str, list[float]]
    parameters: int
    seconds: float
    history: dict[str, list[float]]

    @classmethod
    def together(cls, runs: Sequence[Run]) -> Run:
        """Separate models' runs, as if they were one model's."""
        scores = (
            {task: score for run in runs for task, score in getattr(run, field).items()}
            for field in ("validation", "test", "without_fold")
        )
        return cls(*scores, sum(r.parameters for r in runs), sum(r.seconds for r in runs), {})  # type: ignore[call-arg, arg-type]


class Runner:
    """Holds what all runs have in common.

    Args:
        folder: Where finished runs are kept, each named by everything that its result depends on.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        splits: Splits,
        fit_options: Mapping[str, int],
        table_options: Mapping[str, Any],
        folder: Path | None,
    ) -> None:
        self.tasks, self.splits, self._options = list(tasks), splits, fit_options
        self._table_options, self._folder = table_options, folder
        self._steps_taken: set[str] = set()
        self._candidate: Make | None = None
        self._stand_ins = StandIns()
        if folder:
            folder.mkdir(parents=True, exist_ok=True)

    def inputs(self) -> Any:
        x = self.splits.train.x
        if isinstance(x, pd.DataFrame):
            with self._warning_once("inputs"):
                return table_input(x, self.tasks, **self._table_options)

        def input_for(name: str, array: np.ndarray) -> Any:
            dtype = "int32" if np.asarray(array[:1]).dtype.kind in "iu" else "float32"
            return keras.Input(array.shape[1:], dtype=dtype, name=name)

        return keras.tree.pack_sequence_as(x, [input_for(*leaf) for leaf in _by_name(x).items()])

    def run(
        self, make: Make, seed: int, only: Task | None = None
    ) -> tuple[Run, Callable[[], MultiTaskModel]]:
        """Returns the scores, and a function that gives the trained model."""
        keras.utils.set_random_seed(seed)
        model = make(self.inputs(), list(self.tasks))
        names = [task.name for task in self.tasks]
        if not (
            isinstance(model, MultiTaskModel)
            and model.compiled
            and {t.name for t in model.tasks} == set(names)
        ):
            raise ValueError(
                f"A candidate must return a compiled MultiTaskModel of the tasks {names}. "
                f"Received: {model!r}. Call `model.compile(...)` before returning it."
            )
        model = _alone(model, only) if only else model
        if make is not self._candidate:  # An earlier candidate's models are let go.
            self._candidate, self._stand_ins = make, StandIns()
        design = blueprint(model)
        if self._folder is None or design is None:
            return self._train_like_others(model, design), lambda: model
        key = self._key(model, design, seed)
        record, saved = self._folder / f"{key}.json", self._folder / f"{key}.keras"
        if record.exists() and (only or saved.exists()):
            return Run(**json.loads(record.read_text())), lambda: keras.saving.load_model(saved)
        run = self._train_like_others(model, design)
        if not only:
            model.save(saved)
        # The record appears last and whole, so an interrupted run is simply done again.
        draft = record.with_suffix(".draft")
        draft.write_text(json.dumps(dataclasses.asdict(run)))
        draft.replace(record)
        return run, lambda: model

    def _key(self, model: MultiTaskModel, design: str, seed: int) -> str:
        data = [list(split) for split in self._splits_for(model)]
        return run_key(model, design, [data, self.splits.test_folds], [self._options, int(seed)])

    def _splits_for(self, model: MultiTaskModel) -> list[Split]:
        splits = self.splits
        with self._warning_once("splits"):
            return [_fed(model, split) for split in (splits.train, splits.validation, splits.test)]

    def _warning_once(self, step: str) -> warnings.catch_warnings:
        """Every run reads the same table, and would repeat what is wrong with it."""
        is_repeat = step in self._steps_taken
        self._steps_taken.add(step)
        return warnings.catch_warnings(action="ignore" if is_repeat else None, category=UserWarning)

    def _train_like_others(self, model: MultiTaskModel, design: str | None) -> Run:
        with self._stand_ins.training(model, design) as trainee:
            return self._train(trainee)

    def _train(self, model: MultiTaskModel) -> Run:
        options, start = self._options, time.perf_counter()
        train, *held_out = self._splits_for(model)
        stop = keras.callbacks.EarlyStopping(
            patience=options["patience"], restore_best_weights=True
        )
        history = model.fit(
            *train,
            options["batch_size"],
            options["epochs"],
            verbose=0,
            callbacks=[stop],
            validation_data=tuple(held_out[0]),
        )
        seconds = time.perf_counter() - start
        validation, test = (score_tasks(model, *rows, options["batch_size"]) for rows in held_out)
        folds = self.splits.test_folds
        return Run(
            {s.task.name: s.score(s.task.main_metric) for s in validation},
            {s.task.name: s.score(s.task.main_metric) for s in test},
            {
                s.task.name: [
                    s.where(folds != k).score(s.task.main_metric) for k in np.unique(folds)
                ]
                for s in test
            },
            sum(int(np.prod(weight.shape)) for weight in model.trainable_weights),
            seconds,
            {key: values for key, values in history.history.items() if np.ndim(values) == 1},
        )


def _alone(model: MultiTaskModel, task: Task) -> MultiTaskModel:
    """The part of an untrained model that serves one task, with its loss and optimizer."""
    assert model.compilation
    arguments = model.compilation.arguments
    losses = checks.by_task("loss", arguments.loss, [t.name for t in model.tasks])
    alone = model.select([task.name])
    alone.compile(
        model.optimizer,
        loss=losses.get(task.name),
        run_eagerly=model.run_eagerly,
        jit_compile=arguments.jit_compile,
        optimize=arguments.optimize,
        task_optimizers={
            k: v for k, v in (arguments.task_optimizers or {}).items() if k == task.name
        },
    )
    return alone


def _by_name(x: Any) -> dict[str, Any]:
    """Each array under the name of the input that is made for it."""
    return {"_".join(map(str, path)) or "x": a for path, a in keras.tree.flatten_with_path(x)}


def _fed(model: MultiTaskModel, split: Split) -> Split:
    """The rows as this model takes them. It may use only some inputs, and in any order."""
    if isinstance(split.x, pd.DataFrame):
        return Split(model.structure.read_inputs(split.x)[0], split.y)
    arrays = _by_name(split.x)
    if not all(symbol.name in arrays for symbol in model.inputs):
        return split
    return Split(keras.tree.map_structure(lambda s: arrays[s.name], model.input), split.y)

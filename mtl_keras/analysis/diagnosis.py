"""Why a joint model trains as it does: who dominates, who conflicts, and who helps."""

import dataclasses
import itertools
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from mtl_keras import checks
from mtl_keras.tasks import Task
from mtl_keras.training.conflicts import ConflictMeter, Conflicts, mean_over_batches
from mtl_keras.training.model import MultiTaskModel

_DOMINANCE, _NOTABLE_COSINE, _LOW_ENTROPY = 5.0, 0.05, 0.15


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis:
    """What `diagnose` found. Printing it gives the table and the advice.

    Attributes:
        table: For each task: its labels; their entropy, from 0 for constant to 1 for uniform; its
            unweighted gradient norm; its share of the norms after `loss_weights`; its cosine with
            the main task; and whether it looks "helpful", "harmful" or "unclear" to that task.
        cosines: The mean cosine of each pair of tasks' gradients.
        dominant: The task whose weighted gradient is 5 times the median of the others', if any.
    """

    table: pd.DataFrame
    cosines: pd.DataFrame
    dominant: str | None
    advice: list[str]

    @property
    def norms(self) -> pd.Series:
        return self.table["gradient_norm"]

    def __repr__(self) -> str:
        return "\n".join(
            [self.table.round(3).to_string(), "", *(f"- {line}" for line in self.advice)]
        )


def diagnose(
    model: MultiTaskModel,
    x: Any,
    y: Any = None,
    *,
    main: str | None = None,
    batch_size: int = 256,
    batches: int = 16,
) -> Diagnosis:
    """Measures each task's gradient on the shared weights, and says what to try. Changes nothing.

    Gradients describe the model where it stands now. They are hints; `mtl.compare` is the test.

    Args:
        main: The task that the others should help; the first by default.
    """
    if not isinstance(model, MultiTaskModel):
        raise ValueError(
            f"`model` must be an mtl.MultiTaskModel. Received: {type(model).__name__}."
        )
    if not model.compiled:
        model = model.select([task.name for task in model.tasks])
        model.compile()
    found = ConflictMeter(model, x, y, batch_size, batches)()
    names, labels = found.names, model.read_labels(x, y)
    main = checks.one_of("main", names[0] if main is None else main, names)
    norms = pd.Series(mean_over_batches(found.norms), names)
    weighted = norms * pd.Series(model.get_loss_weights())
    cosines = pd.DataFrame(mean_over_batches(found.cosines), names, names)
    signs = pd.DataFrame(_clear_signs(found), names, names)
    table = pd.DataFrame(
        {
            "labels": {
                t.name: int(np.isfinite(v).sum()) // (t.label_units or 1) for t, v in labels.items()
            },
            "label_entropy": {t.name: _entropy(t, v) for t, v in labels.items()},
            "gradient_norm": norms,
            "gradient_share": weighted / weighted.sum(),
            "cosine_with_main": cosines[main],
            "for_main": signs[main].map({1: "helpful", 0: "unclear", -1: "harmful"}),
        },
        pd.Index(names, name="task"),
    )
    table.loc[main, "for_main"] = "main"
    largest = weighted.fillna(0).idxmax()
    ratio = weighted[largest] / max(weighted.drop(largest).median(), 1e-30)
    dominant = largest if ratio >= _DOMINANCE else None
    return Diagnosis(
        table, cosines, dominant, _advise(table, cosines, signs, main, dominant, ratio)
    )


def _clear_signs(found: Conflicts) -> np.ndarray:
    """+1 or -1 where a mean cosine is notable and its 95% interval excludes 0; otherwise 0."""
    cosines = np.ma.masked_invalid(found.cosines)
    count, mean = cosines.count(axis=0), cosines.mean(axis=0).filled(0)
    spread = np.sqrt(cosines.var(axis=0).filled(0) / np.maximum(count - 1, 1))
    margin = stats.t.ppf(0.975, np.maximum(count - 1, 1)) * spread
    return np.sign(mean).astype(int) * (
        (count > 1) & (np.abs(mean) > np.maximum(margin, _NOTABLE_COSINE))
    )


def _entropy(task: Task, labels: np.ndarray) -> float:
    known = labels[np.isfinite(labels)]
    if not task.is_classification or not known.size:
        return np.nan
    counts = np.unique(known.round(), return_counts=True)[1]
    return float(stats.entropy(counts, base=task.num_classes))


def _advise(
    table: pd.DataFrame,
    cosines: pd.DataFrame,
    signs: pd.DataFrame,
    main: str,
    dominant: str | None,
    ratio: float,
) -> list[str]:
    advice = []
    if dominant:
        advice.append(
            f"{dominant!r} dominates: its weighted gradient is {ratio:.3g} times the others' "
            "median. Lower its loss weight, or try balancer='grad_norm'."
        )
    pairs = [
        (cosines.at[a, b], a, b)
        for a, b in itertools.combinations(table.index, 2)
        if signs.at[a, b] < 0
    ]
    advice += [
        f"{a!r} and {b!r} conflict (cosine {cosine:.2f}). Try ple or mmoe, or balancer='upgrad'."
        for cosine, a, b in sorted(pairs)[:5]
    ]
    if helpful := list(table.index[table["for_main"] == "helpful"]):
        advice.append(
            f"{helpful} pull the same way as {main!r}, so they look useful as auxiliary tasks."
        )
    if skewed := list(table.index[table["label_entropy"] < _LOW_ENTROPY]):
        advice.append(
            f"{skewed} nearly always have the same label, so they teach the trunk little."
        )
    if unseen := list(table.index[table["gradient_norm"].isna()]):
        advice.append(f"{unseen} had no label in the rows measured. Raise `batches`.")
    return advice or ["No task dominates or clearly conflicts, so fixed weights are a sound start."]

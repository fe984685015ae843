"""On drawn models, `MultiTaskModel` equals `keras.Model`, and its fast path equals its plain one.

`pytest tests/differential --models 300` draws more of them.
"""

import random

import keras
import numpy as np
import pytest

import mtl_keras as mtl
from tests.differential.draw import BATCH, draw
from tests.helpers import BACKEND, BALANCERS, GRADIENT_BALANCERS, QUICK, array

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:Gradients do not exist", "ignore:Layer '.*mask"),
    pytest.mark.usefixtures("long_run"),
]
# On TensorFlow, tracing a reference takes longer than running it. Traced, Keras would also log a
# short batch's task losses as if it were a full one.
UNTRACED = {"run_eagerly": BACKEND == "tensorflow"}


def train(model, drawn):
    """Everything that training and evaluating yield, by name."""
    options = {"batch_size": BATCH, "sample_weight": drawn.sample_weight, "verbose": 0}
    found = model.fit(drawn.x, drawn.y, epochs=2, shuffle=False, **options).history
    scores = model.evaluate(drawn.x, drawn.y, return_dict=True, **options)
    found |= {f"val_{key}": value for key, value in scores.items()}
    return found | {f"weight {i} {w.name}": array(w) for i, w in enumerate(model.weights)}


def assert_same(found, expected, tolerance):
    for key, values in expected.items():
        np.testing.assert_allclose(found[key], values, tolerance, tolerance, err_msg=key)


def test_it_trains_and_logs_as_keras_does(seed):
    drawn = draw(seed)
    model = keras.Model(drawn.inputs, drawn.outputs)
    model.compile(drawn.optimizer, **drawn.options, **UNTRACED)
    expected = train(model, drawn)
    if len(drawn.outputs) == 1:  # Keras then leaves out the task's name.
        expected = {with_task_name(key): values for key, values in expected.items()}

    drawn = draw(seed)
    model = mtl.MultiTaskModel(drawn.inputs, drawn.outputs)
    model.compile(drawn.optimizer, **drawn.options, **[{}, QUICK, {"optimize": False}][seed % 3])
    assert_same(train(model, drawn), expected, 1e-4)


def with_task_name(key):
    stage, figure = ("val_", key[4:]) if key.startswith("val_") else ("", key)
    return key if figure == "loss" or key.startswith("weight ") else f"{stage}zeta_{figure}"


def test_the_fast_path_equals_the_plain_one_under_balancers_and_missing_labels(seed, request):
    def result(nudge=0.0, **options):
        drawn = draw(seed, min_tasks=2, beyond_keras=True)
        model = mtl.MultiTaskModel(drawn.inputs, drawn.outputs)
        model.compile(**drawn.options, optimize=False)
        hide_labels(model, drawn, np.random.default_rng(seed))
        balancing = draw_balancing(model, drawn, random.Random(seed))
        model.compile(drawn.optimizer, **drawn.options, **balancing, **options)
        for weight in model.trainable_weights:
            weight.assign(array(weight) * np.float32(1 + nudge))
        return train(model, drawn)

    if seed % 4 < 2:  # So that layers as small as these are treated as large ones are.
        request.getfixturevalue("many_stages")
    plain, fast = result(optimize=False, **UNTRACED), result(**[{}, QUICK][seed % 2])
    assert fast.keys() == plain.keys()
    apart = gap(fast, plain)
    if apart > 1e-3 and gap(result(1e-6, optimize=False, **UNTRACED), plain) > apart / 10:
        pytest.skip("the plain path itself moves as much when its weights change by rounding")
    assert_same(fast, plain, 1e-3)


def gap(found, expected):
    pairs = (np.array([found[key], values]) for key, values in expected.items())
    return max(np.nan_to_num(abs(a - b) / (1 + abs(b))).max() for a, b in pairs)


def hide_labels(model, drawn, rng):
    """Takes a third of the rows' labels, and a whole batch's, from each task that admits it."""
    for index, (name, labels) in enumerate(drawn.y.items()):
        is_missing = rng.random(len(labels)) < 0.3
        is_missing[BATCH : 2 * BATCH] |= index == 1
        drawn.y[name] = np.where(is_missing, np.nan, labels.T).T
        try:
            model.compilation.reader().read((drawn.x, drawn.y))
        except ValueError as error:
            if "has missing labels" not in str(error):
                raise
            drawn.y[name] = labels


def draw_balancing(model, drawn, choices):
    can_be_negative = any(
        isinstance(f, keras.losses.CosineSimilarity) for f in drawn.options["loss"].values()
    )
    # GradDrop draws a number for each entry, and of a large table the fast path holds fewer.
    has_large_table = any(weight.shape[0] > 1000 for weight in model.weights)
    usable = [
        cls
        for cls in BALANCERS
        if not (cls.needs_positive_losses and can_be_negative)
        and not (cls is mtl.balancers.GradDrop and has_large_table)
        and (model.shared_weights or cls not in [*GRADIENT_BALANCERS, mtl.balancers.GradNorm])
    ]
    of_losses = choices.choice([cls for cls in usable if cls not in GRADIENT_BALANCERS])
    of_gradients = [cls for cls in usable if cls in GRADIENT_BALANCERS] or [of_losses]
    pair = list(dict.fromkeys([of_losses, choices.choice(of_gradients)]))
    if choices.random() < 0.1:
        return {"schedule": mtl.schedules.Alternating()}
    return {"balancer": [cls() for cls in choices.choice([pair[:1], pair[-1:], pair[-1:], pair])]}

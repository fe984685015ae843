"""What every public builder must do."""

import inspect
import shutil

import keras
import numpy as np
import pytest

import mtl_keras as mtl
from mtl_keras import keras_internals
from tests.contracts.zoo import FUNNELS, OPTIONS, build
from tests.helpers import (
    BALANCERS,
    GRADIENT_BALANCERS,
    QUICK,
    array,
    close,
    only_tensorflow,
    with_zero_biases,
)

every_variant = pytest.mark.parametrize("variant", OPTIONS)
with_dense_blocks = pytest.mark.parametrize(
    "variant", [name for name in mtl.models.__all__ if name != "linear"]
)
SHARES_NOTHING = ("single_task", "soft_sharing", "linear")
# Parts of weights' paths that the first task's loss reaches though they are named after another.
CROSSINGS = {"cross_stitch": ("alpha_block",), "ple": ("alpha_level_1_expert",)}
# The same for the second task.
CHAINS = {
    "aitm": ("zeta_tower",),
    "cascade": ("zeta",),
    "cross_stitch": ("zeta_block",),
    "esmm": ("zeta",),
    "ple": ("zeta_level_1_expert",),
}


def test_all_builders_are_covered():
    assert {variant.split(":")[0] for variant in OPTIONS} == set(mtl.models.__all__)


@every_variant
@pytest.mark.parametrize("count", [1, 2, 5])
def test_outputs_are_keyed_by_task(variant, count):
    if variant in FUNNELS and count == 1:
        with pytest.raises(ValueError, match="two or more binary tasks"):
            build(variant, count)
        return
    model, x, _ = build(variant, count, rows=3)
    outputs = model(x)
    assert [tuple(outputs[task.name].shape) for task in model.tasks] == [
        (3, task.units) for task in model.tasks
    ]
    assert len(model.tasks) == count
    assert len({id(model.get_layer(task.name).kernel) for task in model.tasks}) == count


@every_variant
def test_a_task_may_have_the_name_of_any_layer(variant):
    layers = [layer.name for layer in build(variant, rows=1)[0].layers]
    names = dict.fromkeys(["zeta", "shared", *layers[:2], layers[-3], "zeta_tower"])
    tasks = [mtl.Task.binary(name) for name in names]
    builder, x = getattr(mtl.models, variant.split(":")[0]), keras.Input((6,), name="features")
    inputs = [x, keras.Input((6,), name="other")] if variant == "siamese" else x
    model = builder(inputs, tasks, **OPTIONS[variant])
    assert list(model.output)[: len(names)] == list(names)
    assert model.inputs[0].name == "features"


# L2,1 zeroes a feature for all tasks at once.
@pytest.mark.parametrize("variant", [variant for variant in OPTIONS if variant != "linear:l21"])
def test_each_loss_reaches_only_the_weights_that_it_should(variant):
    model, x, y = build(variant)
    rng = np.random.default_rng(0)
    for weight in model.trainable_weights:  # Off the zeros at which some gradients vanish.
        shift = 9 if weight.name == "logits" else rng.uniform(0.01, 0.1, weight.shape)
        weight.assign(np.float32(weight.numpy() + shift))
    start, reached = [array(v) for v in model.variables], {}
    variables = list(model.variables)
    model.compile(keras.optimizers.SGD(1.0), run_eagerly=True, jit_compile=False)

    def step(zeta, alpha):
        for variable, value in zip(variables, start, strict=True):
            variable.assign(value)
        model.set_loss_weights({"zeta": zeta, "alpha": alpha})
        model.train_on_batch(x, y)
        return [array(weight) for weight in model.trainable_weights]

    base = step(1, 1)  # Differences from it leave the penalties out.
    owners = {id(w): layer.name for layer in model.layers for w in layer.weights}
    for name, after in (("zeta", step(100, 1)), ("alpha", step(1, 100))):
        changes = zip(model.trainable_weights, base, after, strict=True)
        reached[name] = {id(w) for w, a, b in changes if np.abs(a - b).max() > 1e-6}
    for name, other, allowed in (("zeta", "alpha", CROSSINGS), ("alpha", "zeta", CHAINS)):
        names = {owners[key] for key in reached[name]}
        foreign = {layer for layer in names if layer.startswith(other)}
        assert name in names
        assert all(layer.startswith(allowed.get(variant, ())) for layer in foreign)
        assert bool(foreign) == (variant in allowed)
    # SNR's connections are held fully open above, where they have no gradient.
    shared = {id(weight) for weight in model.shared_weights if weight.name != "logits"}
    assert shared == reached["zeta"] & reached["alpha"]


@every_variant
@pytest.mark.slow
def test_it_learns_under_balancers(variant):
    """Each variant meets another pair, so that together they cover the balancers."""
    turn = list(OPTIONS).index(variant)
    of_losses = [cls for cls in BALANCERS if cls not in GRADIENT_BALANCERS]
    pair = [
        of_losses[turn % len(of_losses)](),
        GRADIENT_BALANCERS[turn % len(GRADIENT_BALANCERS)](),
    ]
    model, x, y = build(variant)
    if variant.startswith(SHARES_NOTHING):
        with pytest.raises(ValueError, match="share none"):
            model.compile(balancer=pair)
        pair = "uncertainty"
    # At a constant rate, methods that divide by the loss overshoot as it nears 0.
    rate = keras.optimizers.schedules.PiecewiseConstantDecay([48], [0.02, 0.004])
    model.compile(keras.optimizers.Adam(rate), balancer=pair, **QUICK)
    history = with_zero_biases(model).fit(x, y, epochs=15, verbose=0).history
    for task in model.tasks:
        assert history[f"{task.name}_loss"][-1] < 0.75 * history[f"{task.name}_loss"][0]


@with_dense_blocks
def test_towers_may_differ_by_task(variant):
    model = build(variant, 3, rows=1, tower_units={"alpha": (7, 5), "mu": 9})[0]
    default = build(variant, 3, rows=1, tower_units={})[0]

    def towers(model, task):
        own = [part for part in model.layers if part.name.startswith(f"{task}_tower")]
        return [part.units for part in own if type(part) is keras.layers.Dense]

    assert [towers(model, "alpha"), towers(model, "mu")] == [[7, 5], [9]]
    expected = inspect.signature(getattr(mtl.models, variant)).parameters["tower_units"].default
    assert towers(model, "zeta") == towers(default, "zeta") == list(expected)
    with pytest.raises(ValueError, match=r"`tower_units`.*'alhpa'"):
        build(variant, rows=1, tower_units={"alhpa": 4})


@with_dense_blocks
def test_each_dense_block_gets_dropout_and_normalization(variant, tmp_path):
    def parts(model):
        routed = [block for layer in model.layers for block in getattr(layer, "blocks", ())]
        return [part for layer in (model, *routed) for part in keras_internals.parts(layer)]

    def count(model, cls):
        return sum(type(part) is cls for part in parts(model))

    norm = ("batch", "layer")[len(variant) % 2]
    plain, x, y = build(variant, rows=16, activation="elu")
    model = build(variant, activation="elu", dropout=0.3, normalization=norm)[0]
    blocks = sum(
        getattr(part, "activation", None) is keras.activations.elu for part in parts(plain)
    )
    cls = {"batch": keras.layers.BatchNormalization, "layer": keras.layers.LayerNormalization}[norm]
    assert count(model, keras.layers.Dropout) == blocks > 0
    assert count(model, cls) - count(plain, cls) == blocks
    model.compile("adam", run_eagerly=True, jit_compile=False)
    model.train_on_batch(x, y)
    model.save(tmp_path / "model.keras")
    loaded = mtl.load_model(tmp_path / "model.keras")
    close(loaded(x)["alpha"], array(model(x)["alpha"]))


@every_variant
def test_it_can_be_summarised_and_drawn(variant, capsys):
    model = build(variant)[0]
    model.summary()
    assert f"{model.count_params():,}" in capsys.readouterr().out
    drawn = mtl.plot.architecture(model).render("svg").decode()
    assert all(f">{layer.name}<" in drawn for layer in model.layers)


@only_tensorflow
@pytest.mark.skipif(not shutil.which("dot"), reason="keras.utils.plot_model needs the dot program")
@every_variant
def test_keras_can_draw_it_too(variant, tmp_path):
    keras.utils.plot_model(build(variant)[0], tmp_path / "model.png", show_layer_names=True, dpi=40)
    assert (tmp_path / "model.png").read_bytes().startswith(b"\x89PNG")

"""Draws every architecture and variant, with an index page."""

import dataclasses
from collections.abc import Callable
from functools import partial
from pathlib import Path

import keras

from mtl_keras import datasets, models
from mtl_keras.plot.diagram import architecture
from mtl_keras.plot.routing import routes
from mtl_keras.tasks import Task
from mtl_keras.training.model import MultiTaskModel


@dataclasses.dataclass(frozen=True)
class Exhibit:
    idea: str
    build: Callable[[], MultiTaskModel]


def _on(
    builder: Callable[..., MultiTaskModel], shape: tuple[int, ...] = (40,), **options: object
) -> Callable[[], MultiTaskModel]:
    is_funnel = builder in (models.esmm, models.aitm)
    tasks = [
        Task.binary("click"),
        Task.binary("buy") if is_funnel else Task.regression("watch_time"),
    ]
    name = "image" if len(shape) == 3 else "features"
    return lambda: builder(keras.Input(shape, name=name), tasks, **options)


def _main_auxiliary() -> MultiTaskModel:
    words = keras.Input((100,), dtype="int32", name="main_input")
    vectors = keras.layers.Embedding(10000, 512, name="embedding")(words)
    tasks = [Task.binary("main_output"), Task.binary("aux_output")]
    extra = keras.Input((5,), name="aux_input")
    return models.main_auxiliary(
        keras.layers.LSTM(32, name="lstm")(vectors), tasks, auxiliary_input=extra
    )


def _siamese(merge: str) -> MultiTaskModel:
    pair = [keras.Input((280, 256), name=name) for name in ("text_a", "text_b")]
    return models.siamese(
        pair, [Task.binary("same_author"), Task.regression("similarity")], merge=merge
    )


_IMAGE = (28, 28, 1)
EXHIBITS = {
    "single_task": Exhibit("The baseline: nothing is shared.", _on(models.single_task)),
    "shared_bottom": Exhibit("One trunk, and a tower for each task.", _on(models.shared_bottom)),
    "soft_sharing": Exhibit(
        "Separate columns, pulled together by an L2 penalty.", _on(models.soft_sharing)
    ),
    "soft_sharing_trace_norm": Exhibit(
        "Separate columns, kept in a small subspace.",
        _on(models.soft_sharing, penalty="trace_norm"),
    ),
    "linear": Exhibit("Linear models, pulled towards their mean.", _on(models.linear)),
    "linear_l21": Exhibit(
        "Linear models that drop features together.", _on(models.linear, penalty="l21")
    ),
    "linear_trace_norm": Exhibit(
        "Linear models in a small subspace.", _on(models.linear, penalty="trace_norm")
    ),
    "main_auxiliary": Exhibit("An auxiliary output trains the encoder directly.", _main_auxiliary),
    "siamese": Exhibit("One encoder reads both members of a pair.", partial(_siamese, "concat")),
    "siamese_symmetric": Exhibit("The pair's order cannot matter.", partial(_siamese, "symmetric")),
    "cascade": Exhibit("Later tasks read earlier tasks' estimates.", _on(models.cascade)),
    "cascade_stop_gradient": Exhibit(
        "They read them, but cannot change them.", _on(models.cascade, stop_gradient=True)
    ),
    "moe": Exhibit(
        "One gate mixes the experts for all tasks.", _on(models.moe, num_experts=3, expert_units=64)
    ),
    "mmoe": Exhibit(
        "Each task mixes the experts with its own gate.",
        _on(models.mmoe, num_experts=3, expert_units=64),
    ),
    "mmoe_dselect_k": Exhibit(
        "Each gate settles on at most k experts.",
        _on(models.mmoe, gate="dselect_k", expert_units=64),
    ),
    "cgc": Exhibit("Shared experts beside private ones.", _on(models.ple, num_levels=1)),
    "ple": Exhibit("Levels of shared and private experts.", _on(models.ple, num_shared_experts=1)),
    "snr_trans": Exhibit(
        "Learned on/off connections, each with a matrix.", _on(models.snr, num_subnetworks=3)
    ),
    "snr_aver": Exhibit(
        "Learned on/off connections that add their inputs.",
        _on(models.snr, variant="aver", num_subnetworks=3),
    ),
    "cross_stitch": Exhibit("Separate columns that trade activations.", _on(models.cross_stitch)),
    "cross_stitch_convolutional": Exhibit(
        "The same on images.", _on(models.cross_stitch, _IMAGE, block_units=(16, 32))
    ),
    "mtan": Exhibit("Each task masks one shared network's features.", _on(models.mtan)),
    "mtan_convolutional": Exhibit(
        "The same on images.", _on(models.mtan, _IMAGE, block_units=(16, 32))
    ),
    "esmm": Exhibit("The rate after a click, learned from all rows.", _on(models.esmm)),
    "aitm": Exhibit(
        "Each step of a funnel attends to the one before.", _on(models.aitm, tower_units=(64, 32))
    ),
    "routing": Exhibit("A router picks a block at each depth.", _on(models.routing, num_blocks=4)),
}


def write_gallery(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    sections = []
    for name, exhibit in EXHIBITS.items():
        architecture(exhibit.build(), folder / f"{name}.png")
        sections.append(f"## {name}\n\n{exhibit.idea}\n\n![{name}]({name}.png)\n")
    _draw_routes(folder / "routes.png")
    sections.append(
        "## routes\n\nThe paths that AND, OR and XOR end up taking.\n\n![routes](routes.png)\n"
    )
    links = " · ".join(f"[{name}](#{name})" for name in [*EXHIBITS, "routes"])
    introduction = (
        "# Architectures\n\nBlue layers are shared; each task's own have its colour. Gates,\n"
        "stitches and learned connections have a heavy border, and dashed lines join tied layers.\n"
        f"`python -m mtl_keras diagrams` writes this folder.\n\n{links}\n"
    )
    (folder / "README.md").write_text("\n".join([introduction, *sections]), encoding="utf-8")


def _draw_routes(path: Path) -> None:
    keras.utils.set_random_seed(0)
    data = datasets.logic_gates()
    model = models.routing(
        keras.Input((2,)),
        data.tasks,
        block_units=(3, 3),
        activation="tanh",
        router_learning_rate=0.2,
    )
    model.compile(keras.optimizers.Adam(0.01))
    model.fit(*data.train, epochs=60, verbose=0)
    routes(model, data.test.x, path)

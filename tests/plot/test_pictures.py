"""Diagrams and charts."""

import re
from xml.etree import ElementTree

import keras
import numpy as np
import pytest

import mtl_keras as mtl
from mtl_keras import Task
from mtl_keras.__main__ import main
from mtl_keras.plot.gallery import EXHIBITS
from tests.helpers import ROOT, close, data_for, mixed_tasks, only_tensorflow

pytestmark = only_tensorflow
TASKS = mixed_tasks()


def test_a_diagram_is_whole_and_needs_no_dot_program(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    diagram = mtl.plot.architecture(mtl.models.ple(keras.Input((6,)), TASKS), tmp_path / "ple.png")
    pixels = np.asarray(keras.utils.load_img(tmp_path / "ple.png"))
    assert pixels.min() < 50
    assert min(edge.min() for edge in (pixels[1], pixels[-2], pixels[:, 1], pixels[:, -2])) == 255
    assert "scale(1 1)" in diagram._repr_svg_()
    with pytest.raises(ValueError, match=r"suffix.*\.svg"):
        diagram.save(tmp_path / "ple.docx")


def test_colour_tells_shared_layers_from_each_tasks_own():
    svg = ElementTree.fromstring(
        mtl.plot.architecture(mtl.models.mmoe(keras.Input((6,)), TASKS)).render("svg")
    )
    nodes = [
        node for node in svg.findall(".//{*}g[@class='node']") if node.find("{*}path") is not None
    ]
    fill = {node.find("{*}text").text: node.find("{*}path").get("fill") for node in nodes}
    assert fill["expert_1_1"] == fill["expert_4_2"]
    assert fill["zeta_gate"] == fill["zeta_tower"] == fill["zeta"]
    assert len({fill[name] for name in ("expert_1_1", "zeta", "alpha", "mu")}) == 4


@pytest.mark.parametrize("name", ["<b>x</b> & y", r"a\N\G\n", '"q" [r]', "$x^$", "_hidden"])
def test_users_text_stays_text(name):
    svg = mtl.plot.architecture(mtl.models.linear(keras.Input((6,)), [Task.binary(name)])).render(
        "svg"
    )
    assert name in [text.text for text in ElementTree.fromstring(svg).findall(".//{*}text")]
    figure = mtl.plot.history({f"{name}_loss": [1, 0.5]})
    assert figure.png().startswith(b"\x89PNG")


def test_history_has_a_row_for_each_task():
    logs = {
        "loss": [3, 2],
        "click_loss": [2, 1],
        "click_rate_loss": [1, 1],
        "click_auc": [0.6, 0.7],
        "click_rate_weight": [1, 2],
        "val_loss": [4, 3],
        "val_click_loss": [5, 6],
    }
    panels = mtl.plot.history(logs).axes
    assert [panel.get_title() for panel in panels] == [
        "click_loss",
        "click_auc",
        "click_rate_loss",
        "click_rate_weight",
    ]
    assert [line.get_ydata().tolist() for line in panels[0].lines] == [[2, 1], [5, 6]]


def test_gates_and_representation_show_the_models_own_values():
    model, (x, y) = mtl.models.mmoe(keras.Input((6,)), TASKS), data_for(TASKS)
    bars = mtl.plot.gates(model, x).axes[1].patches
    close([bar.get_height() for bar in bars], model.gates(x)["alpha"].mean(axis=0))
    y["mu"][:10] = np.nan
    grey, coloured = mtl.plot.representation(model, x, y).axes[2].collections
    assert len(grey.get_offsets()) == 10
    close(coloured.get_array().tolist(), y["mu"][10:])


@pytest.mark.slow
def test_the_diagrams_command_and_the_committed_gallery(tmp_path):
    main(["diagrams", "--output", str(tmp_path)])
    linked = set(
        re.findall(r"\]\((\w+\.png)\)", (tmp_path / "README.md").read_text(encoding="utf-8"))
    )
    assert linked == {file.name for file in tmp_path.glob("*.png")}
    assert linked == {file.name for file in (ROOT / "plots").glob("*.png")}
    assert set(mtl.models.__all__) <= {exhibit.build().name for exhibit in EXHIBITS.values()}


def test_the_demo(tmp_path, capsys):
    main(["demo", "--epochs", "2", "--output", str(tmp_path)])
    scores = re.findall(r"(?:left|right): test accuracy (\S+)", capsys.readouterr().out)
    assert [float(value) > 0.8 for value in scores] == [True, True]
    assert {file.name for file in tmp_path.iterdir()} == {
        "architecture.png",
        "history.png",
        "model.keras",
    }

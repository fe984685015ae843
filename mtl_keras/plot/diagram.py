"""Architecture diagrams: Keras's own graph of a model, coloured by who trains each layer."""

import html
import itertools
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import pygraphviz

from mtl_keras import checks, keras_internals, layers
from mtl_keras.plot.style import FilePath, task_colour
from mtl_keras.training.graph.graph import Graph, ancestors

_SHARED, _INPUT, _OTHER = "#bcd9f2", "#ececec", "#ffffff"
_TABLE = '<table border="0" cellspacing="0" cellpadding="1">'
_FORMATS = [".png", ".svg", ".pdf"]
_MOST_PIXELS = 30_000  # Graphviz cannot draw a larger bitmap.


class Diagram:
    """A drawn model. A notebook shows it when it ends a cell."""

    def __init__(self, graph: pygraphviz.AGraph) -> None:
        self._source = graph.string()
        graph.layout("dot")
        self._inches = max(map(float, graph.graph_attr["bb"].split(","))) / 72 + 1

    def render(self, format: str) -> bytes:
        dpi = min(110, _MOST_PIXELS / self._inches) if format == "png" else 72
        graph = pygraphviz.AGraph(string=self._source)  # Drawing alters a graph's attributes.
        graph.graph_attr["dpi"] = str(dpi)
        return graph.draw(format=format, prog="dot")

    def save(self, path: Any) -> None:
        suffix = checks.one_of("path's suffix", Path(path).suffix.lower(), _FORMATS)
        Path(path).write_bytes(self.render(suffix[1:]))

    def _repr_svg_(self) -> str:
        return self.render("svg").decode()


def architecture(model: keras.Model, path: FilePath = None) -> Diagram:
    """Draws a functional model: shared layers in blue, and each task's own in its colour.

    Dashed lines join tied layers. No `dot` program is needed.

    Args:
        path: A .png, .svg or .pdf file to write.
    """
    functional = keras_internals.functional(model)
    if functional is None:
        raise ValueError(
            f"`model` must be a functional model with known inputs. Received: {model!r}."
        )
    graph = Graph(functional, inline=False)
    outputs = model.structure.outputs if hasattr(model, "structure") else _named_outputs(functional)
    tasks = [task.name for task in model.tasks] if hasattr(model, "tasks") else list(outputs)
    users: dict[Any, set[int]] = defaultdict(set)
    for index, name in enumerate(tasks):
        reads = [
            name,
            *(t.given for t in getattr(model, "tasks", ()) if t.name == name and t.entire_space),
        ]
        for value in ancestors((graph.value_of(outputs[n]) for n in reads), through_stops=False):
            if value.call:
                users[value.call.operation].add(index)

    drawing = pygraphviz.AGraph(
        directed=True, ranksep="0.35", nodesep="0.25", pad="0.2", fontname="Helvetica"
    )
    drawing.node_attr.update(
        shape="box", style="rounded,filled", fontname="Helvetica", fontsize="12", color="#666666"
    )
    drawing.edge_attr.update(color="#666666", arrowsize="0.7", fontname="Helvetica", fontsize="10")
    for symbol in functional.inputs:
        _add_node(drawing, keras_internals.producer(symbol), symbol, _INPUT)
    for call in graph.calls:
        owners = users[call.operation]
        colour = (
            _SHARED if len(owners) > 1 else task_colour(min(owners), 0.65) if owners else _OTHER
        )
        _add_node(drawing, call.operation, call.outputs[0].symbol, colour)
    for edge in keras.utils.model_to_dot(functional).get_edges():
        drawing.add_edge(edge.get_source(), edge.get_destination())
    for name, symbol in outputs.items():
        label = f"<<b>{_escape(name)}</b>>"
        drawing.add_node(
            f"output {id(name)}", label=label, shape="plaintext", style="", height="0.25"
        )
        drawing.add_edge(str(id(keras_internals.producer(symbol))), f"output {id(name)}")
    for tie in model.structure.ties if hasattr(model, "structure") else ():
        tied = [str(id(model.get_layer(name))) for name in tie.layers]
        for a, b in itertools.pairwise(tied):
            drawing.add_edge(
                a, b, style="dashed", dir="both", constraint="false", label=f" {tie.penalty} "
            )
    drawing.graph_attr["label"] = _legend(tasks)

    diagram = Diagram(drawing)
    if path is not None:
        diagram.save(path)
    return diagram


def _named_outputs(model: keras.Model) -> dict[str, Any]:
    if isinstance(model.output, dict):
        return model.output
    return {keras_internals.producer(symbol).name: symbol for symbol in model.outputs}


def _add_node(drawing: pygraphviz.AGraph, operation: Any, output: Any, colour: str) -> None:
    kind = type(operation).__name__.replace("InputLayer", "Input").replace("Functional", "Model")
    if not isinstance(operation, keras.Layer):
        drawing.add_node(
            str(id(operation)),
            label=kind,
            fillcolor=colour,
            shape="ellipse",
            fontsize="10",
            height="0.3",
        )
        return
    shape = " &#215; ".join("?" if size is None else str(size) for size in output.shape[1:])
    activation = getattr(getattr(operation, "activation", None), "__name__", "linear")
    details = [_escape(kind), shape, "" if activation == "linear" else _escape(activation)]
    lines = [", ".join(filter(None, details)), *_contents(operation)]
    small = "".join(f'<tr><td><font point-size="10">{line}</font></td></tr>' for line in lines)
    is_switch = isinstance(
        operation, layers.Gate | layers.SNR | layers.CrossStitch | layers.Routing
    )
    drawing.add_node(
        str(id(operation)),
        label=f"<{_TABLE}<tr><td>{_escape(operation.name)}</td></tr>{small}</table>>",
        fillcolor=colour,
        penwidth="2.5" if is_switch else "1",
    )


def _contents(layer: keras.Layer) -> list[str]:
    """What a box would otherwise hide."""
    if isinstance(layer, layers.Routing):
        router = layer.router
        depths = zip(
            list(layer.banks) * layer.repeats, router.policies[router.dispatches :], strict=True
        )
        return [f"router: {router.learner}, {router.agents}, {router.policy}"] + [
            f"depth {depth}: one of {bank.num_blocks} {_escape(type(bank.block).__name__)} blocks"
            + " or PASS" * (policy.num_actions > bank.num_blocks)
            for depth, (bank, policy) in enumerate(depths, start=1)
        ]
    if isinstance(layer, layers.MMoE):
        return [f"{layer.num_experts} shared experts, {layer.num_tasks} gates"]
    if isinstance(layer, layers.SNR):
        return [layer.variant]
    if isinstance(layer, keras.Model):
        kinds = [
            type(part).__name__
            for part in layer.layers
            if not isinstance(part, keras.layers.InputLayer)
        ]
        short = _escape(", ".join(kinds).replace("BatchNormalization", "BN"))
        return [short if len(kinds) <= 6 else f"{len(kinds)} layers"]
    return []


def _legend(tasks: Sequence[str]) -> str:
    entries = [("shared", _SHARED)] + [
        (f"{name} only", task_colour(i, 0.65)) for i, name in enumerate(tasks[:8])
    ]
    cells = "".join(f'<td bgcolor="{colour}">{_escape(text)}</td>' for text, colour in entries)
    return (
        f'<<font point-size="11"><table border="0" cellspacing="6"><tr>{cells}</tr></table></font>>'
    )


def _escape(text: str) -> str:
    visible = "".join(character if character.isprintable() else " " for character in text)
    return html.escape(visible).replace("\\", "&#92;&#92;").replace("]", "&#93;")

"""A comparison as one HTML file that needs nothing else."""

import base64
from html import escape
from typing import TYPE_CHECKING

import numpy as np

from mtl_keras import plot
from mtl_keras.analysis.gains import Gain
from mtl_keras.plot.style import Picture, finish, panels, task_colour

if TYPE_CHECKING:
    from mtl_keras.analysis.comparison import Comparison

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #222 }
body { max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .35rem .8rem; border-bottom: 1px solid #ddd }
th, td { text-align: right; white-space: nowrap }
th:first-child { text-align: left }
div { overflow-x: auto }
img { max-width: 100% }
small { color: #555 }
.better { background: #dff3df }
.worse { background: #fbe0dd }
"""


def render(comparison: Comparison) -> str:
    best, splits = escape(str(comparison.best_name)), comparison.splits
    sizes = [
        len(next(iter(part.y.values()))) for part in (splits.train, splits.validation, splits.test)
    ]
    seeds = len(comparison.runs[comparison.best_name])
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Does sharing help?</title>
<style>{_STYLE}</style>
<h1>Does sharing help?</h1>
<ul>{"".join(f"<li>{escape(line)}</li>" for line in comparison.summary)}</ul>
<h2>Test scores</h2>
<div>{_table(comparison)}</div>
<p><small>Mean ± standard deviation over {seeds} seeds, then the gain over single-task models;
positive is better. A cell is coloured when the gain's 95% interval, which covers seeds and the
sampling of test rows, excludes 0. Rows: {sizes[0]:,} for training, {sizes[1]:,} for validation
and {sizes[2]:,} for testing.</small></p>
<h2>Gains, with 95% intervals</h2>
{_image(_gains(comparison).png(), "Each candidate's gain on each task")}
<h2>The best candidate on validation: {best}</h2>
{_image(plot.architecture(comparison.best).render("png"), "Its architecture")}
{_image(plot.history(comparison.best_history).png(), "Its training curves")}
</html>
"""


def _table(comparison: Comparison) -> str:
    names, table = list(comparison.runs), comparison.table

    def row(title: object, cells: list[str]) -> str:
        return f"<tr><th>{escape(str(title))}</th>{''.join(cells)}</tr>"

    def cell(name: str, gain: Gain, text: str, gain_text: str) -> str:
        content = "<br>".join(filter(None, [text, "" if name == names[0] else gain_text]))
        return f'<td class="{gain.verdict.split()[0]}">{content}</td>'

    rows = [row("", [f"<th>{escape(str(name))}</th>" for name in names])]
    for task in comparison.tasks:
        means, spreads = (
            table[f"{task.name}_{task.main_metric}"],
            table[f"{task.name}_std"],
        )
        gains = {name: comparison.gain(name, task) for name in names}
        scores = {n: f"{means[n]:.5g} ± {spreads[n]:.2g}".removesuffix(" ± nan") for n in names}
        cells = [cell(n, gain, scores[n], f"{gain.value:+.2f}%") for n, gain in gains.items()]
        rows.append(row(f"{task.name} ({task.main_metric})", cells))
    overall = {name: comparison.gain(name) for name in names}
    rows.append(row("mean gain", [cell(n, g, "", str(g)) for n, g in overall.items()]))
    for title, form in (("verdict", ""), ("parameters", ",.0f"), ("seconds", ".1f")):
        rows.append(row(title, [f"<td>{table.at[name, title]:{form}}</td>" for name in names]))
    return f"<table>{''.join(rows)}</table>"


def _gains(comparison: Comparison) -> Picture:
    names = list(comparison.runs)[1:]
    figure, axes = panels(len(comparison.tasks), height=1.2 + 0.35 * len(names))
    for index, (panel, task) in enumerate(zip(axes, comparison.tasks, strict=True)):
        gains, places = [comparison.gain(name, task) for name in names], np.arange(len(names))
        margins = np.nan_to_num([gain.margin for gain in gains])
        panel.errorbar(
            [gain.value for gain in gains], places, xerr=margins, fmt="o", color=task_colour(index)
        )
        panel.axvline(0, color="0.4", linewidth=1)
        panel.set_yticks(places, list(map(str, names)))
        panel.set(title=task.name, xlabel="gain in %", ylim=(len(names) - 0.5, -0.5))
    return finish(figure, None)


def _image(png: bytes, description: str) -> str:
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return f'<p><img alt="{description}" src="{source}"></p>'

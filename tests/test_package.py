"""The package as a whole: its import, its layering and its examples."""

import ast
import doctest
import importlib
import pkgutil
import re

import keras
import nbclient
import nbformat
import numpy as np
import pandas as pd
import pytest

import mtl_keras as mtl
from tests.helpers import ROOT, in_new_process, only_tensorflow

pytestmark = only_tensorflow
LEVELS = [
    {"tasks", "ties", "schedules", "layers", "balancers"},
    {"training"},
    {"models", "callbacks", "datasets", "tables", "loading"},
    {"analysis", "plot"},
]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_import_adds_no_heavy_library():
    script = "import json, sys, keras; had = set(sys.modules); import mtl_keras; "
    added = in_new_process(
        script + "print(json.dumps([m.split('.')[0] for m in set(sys.modules) - had]))"
    )
    assert "mtl_keras" in added
    assert not {"matplotlib", "pygraphviz", "sklearn", "scipy"} & set(added)


def test_imports_point_down_and_stay_out_of_keras_internals():
    level = {name: number for number, names in enumerate(LEVELS, start=1) for name in names}
    for file in (ROOT / "mtl_keras").rglob("*.py"):
        source, part = (
            file.read_text(encoding="utf-8"),
            file.relative_to(ROOT).with_suffix("").parts[1],
        )
        # The one exception: `fit` takes custom adapters, but their base has no public name.
        assert source.count("keras.src") == file.match("training/runs.py")
        for node in ast.walk(ast.parse(source)) if not part.startswith("__") else ():
            if isinstance(node, ast.ImportFrom) and node.module.startswith("mtl_keras"):
                for name in node.module.split(".")[1:2] or [alias.name for alias in node.names]:
                    assert level.get(name, 0) <= level.get(part, 0), (file, name)


def test_docstring_examples():
    names = [
        m.name
        for m in pkgutil.walk_packages(mtl.__path__, "mtl_keras.")
        if ".backend." not in m.name
    ]
    imports = {"mtl": mtl, "keras": keras, "np": np, "pd": pd}
    results = [
        doctest.testmod(importlib.import_module(name), globs=dict(imports)) for name in names
    ]
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) > 20


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page)], ids=lambda page: page.name
)
def test_the_manuals_examples_run(page, tmp_path, monkeypatch):
    """A page's examples run in order, and their `assert` lines are its claims."""
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(examples(page)), page.name, "exec"), {"__name__": page.stem})


def test_the_manuals_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), (page.name, target)


def test_the_reference_names_everything_public():
    reference = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    groups = [mtl, mtl.balancers, mtl.datasets, mtl.layers, mtl.models, mtl.plot]
    assert [
        name
        for group in groups
        for name in group.__all__
        if not re.search(rf"[`.]{name}\b", reference)
    ] == []


@pytest.mark.parametrize(
    "file", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda file: file.stem
)
def test_notebooks_run_at_a_small_size(file, tmp_path, monkeypatch):
    notebook = nbformat.read(file, as_version=4)
    assert any(cell.get("outputs") for cell in notebook.cells)
    for cell in notebook.cells:
        cell.source = re.sub(r"^(EPOCHS|SEEDS) = \d+", r"\1 = 1", cell.source, flags=re.MULTILINE)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()

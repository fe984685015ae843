"""The package as a whole: its import, its layering and its examples."""

import ast
import doctest
import importlib
import inspect
import os
import pkgutil
import re

import jupyter_client
import keras
import nbclient
import nbformat
import numpy as np
import pandas as pd
import pytest

import mtl_keras as mtl
from mtl_keras.tasks import KINDS
from tests.helpers import ROOT, examples, in_new_process, only_tensorflow

pytestmark = only_tensorflow
LEVELS = [
    {"tasks", "ties", "schedules", "layers", "balancers"},
    {"training"},
    {"models", "callbacks", "datasets", "tables", "loading"},
    {"analysis", "plot"},
]
SOURCES = sorted((ROOT / "mtl_keras").rglob("*.py"))
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_import_adds_no_heavy_library():
    script = "import json, sys, keras; had = set(sys.modules); import mtl_keras; "
    added = in_new_process(
        script + "print(json.dumps([m.split('.')[0] for m in set(sys.modules) - had]))"
    )
    assert "mtl_keras" in added
    assert not {"matplotlib", "pygraphviz", "sklearn", "scipy"} & set(added)


def imports_of(file):
    """The dotted names that a source file imports from this package."""
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("mtl_keras"):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down():
    level = {name: number for number, names in enumerate(LEVELS, start=1) for name in names}
    for file in SOURCES:
        part = file.relative_to(ROOT).with_suffix("").parts[1]
        for name in imports_of(file) if not part.startswith("__") else ():
            assert level.get(name.split(".")[1], 0) <= level.get(part, 0), (file, name)


def test_the_plain_path_knows_nothing_of_the_fast_one():
    outside = (file for file in SOURCES if file.parent.name != "fast")
    users = {f.name for f in outside if any(".fast" in name for name in imports_of(f))}
    assert users == {"compiled.py", "trainer.py"}


def test_private_names_of_other_objects_stand_in_one_file():
    def is_private(name):
        is_namedtuples = name == "_replace"
        return name == "__internal__" or (re.fullmatch(r"_[a-z]\w*", name) and not is_namedtuples)

    of_keras = {name for name in dir(keras.Function) + dir(keras.Model) if is_private(name)}
    found = set()
    for file in SOURCES:
        source = file.read_text(encoding="utf-8")
        names = re.findall(r"keras\.src|tensorflow\.python|attr\(\w+, \"_[a-z]", source)
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Attribute) and is_private(node.attr):
                is_own = ast.unparse(node.value) in ("self", "cls") and node.attr not in of_keras
                names += [] if is_own else [node.attr]
            elif isinstance(node, ast.ClassDef):
                names += of_keras & {getattr(member, "name", None) for member in node.body}
        found |= {(file.name, name) for name in names}
    assert {file for file, _ in found} == {"keras_internals.py"}, found


def test_docstring_examples():
    names = [
        m.name
        for m in pkgutil.walk_packages(mtl.__path__, "mtl_keras.")
        if not re.search("jax|torch", m.name)
    ]
    imports = {"mtl": mtl, "keras": keras, "np": np, "pd": pd}
    results = [
        doctest.testmod(importlib.import_module(name), globs=dict(imports)) for name in names
    ]
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) > 20


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page)], ids=lambda page: page.name
)
@pytest.mark.slow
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


@pytest.fixture(scope="module")
def kernel():
    """One for all notebooks, since importing TensorFlow takes as long as running one."""
    manager = jupyter_client.KernelManager(
        client_class="jupyter_client.asynchronous.AsyncKernelClient"
    )
    manager.start_kernel(env={**os.environ, "PYTHONPATH": str(ROOT)})
    yield manager
    manager.shutdown_kernel(now=True)


@pytest.mark.parametrize(
    "file", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda file: file.stem
)
@pytest.mark.slow
def test_notebooks_run_at_a_small_size(file, tmp_path, kernel):
    notebook = nbformat.read(file, as_version=4)
    assert any(cell.get("outputs") for cell in notebook.cells)
    for cell in notebook.cells:
        cell.source = re.sub(r"^(EPOCHS|SEEDS) = \d+", r"\1 = 1", cell.source, flags=re.MULTILINE)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(f"%reset -f\n%cd {tmp_path}"))
    client = nbclient.NotebookClient(notebook, km=kernel)
    try:
        client.execute()
    finally:
        client.kc.stop_channels()


def test_public_signatures_can_be_inspected():
    """A name that is imported only for mypy would raise here, and in Keras, which does the same."""
    modules = [mtl, mtl.models, mtl.layers, mtl.balancers, mtl.plot, mtl.datasets]
    public = [getattr(module, name) for module in modules for name in module.__all__]
    signatures = [inspect.signature(own) for own in [*public, *KINDS] if callable(own)]
    assert "main_metric" in signatures[-1].parameters

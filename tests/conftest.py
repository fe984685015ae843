import gc
import os

# On a GPU, products are otherwise right to three digits only.
os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")

import keras
import pytest

# Tracing makes millions of objects, which Python would otherwise search for cycles again and again.
gc.set_threshold(100_000, 20, 20)


@pytest.fixture(autouse=True)
def _seeded():
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_dtype_policy("float32")


@pytest.fixture
def many_stages(monkeypatch):
    """Cuts even a small trunk wherever it can be cut."""
    staging = "mtl_keras.training.fast.staging"
    monkeypatch.setattr(f"{staging}._LEAST_SAVING", float("-inf"))
    monkeypatch.setattr(f"{staging}.EXACT_COLUMNS", 0)
    monkeypatch.setattr(f"{staging}.entries", lambda symbol, rows: 0)
    monkeypatch.setattr(f"{staging}._MOST_ENTRIES_HELD", 0)


@pytest.fixture
def long_run(monkeypatch):
    """Has even a short run compiled as a long one is."""
    monkeypatch.setattr("mtl_keras.training.fast.settings.xla_pays", lambda *_: True)


def pytest_addoption(parser):
    parser.addoption("--models", type=int, default=8, help="how many the differential tests draw")


def pytest_generate_tests(metafunc):
    if metafunc.definition.path.name == "test_differential.py":
        metafunc.parametrize("seed", range(metafunc.config.getoption("--models")))

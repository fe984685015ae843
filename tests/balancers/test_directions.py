"""Gradient methods against high-precision solutions of their defining problems."""

import itertools
import json
from pathlib import Path

import keras
import numpy as np
import pytest
import scipy.optimize

from mtl_keras import balancers
from tests.helpers import array, close, step_with_gradients

CASES = json.loads(Path(__file__).with_name("directions.json").read_text())
METHODS = {
    "MGDA": balancers.MGDA,
    "CAGrad": balancers.CAGrad,
    "IMTL-G": balancers.IMTLG,
    "Aligned-MTL": balancers.AlignedMTL,
    "UPGrad": lambda: balancers.UPGrad(reg=1e-4),
    "DualProj": lambda: balancers.DualProj(reg=1e-4),
    "UPGrad/exact": balancers.UPGrad,
    "DualProj/exact": balancers.DualProj,
    "ConFIG": balancers.ConFIG,
    "Nash-MTL": balancers.NashMTL,
    "FairGrad": lambda: balancers.FairGrad(alpha=2),
}


def error(found, expected):
    """Relative, except that 1e-9 beside a zero vector counts as 1e-5."""
    return np.linalg.norm(array(found) - expected) / max(np.linalg.norm(expected), 1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_combine_is_exact_in_the_dtype_given(method):
    cases = {name: case for name, case in CASES.items() if method in case["directions"]}
    assert len(cases) >= 20
    for (name, case), (dtype, limit) in itertools.product(
        cases.items(), [("float64", 1e-5), ("float32", 1e-3)]
    ):
        found = METHODS[method]().combine(np.array(case["jacobian"], dtype))
        assert keras.backend.standardize_dtype(found.dtype) == dtype
        assert error(found, case["directions"][method]) < limit, (name, dtype)


@pytest.mark.parametrize("method", METHODS)
def test_one_step_of_fit_takes_that_direction(method):
    case = CASES["T5_imbalanced_conflicting"]
    assert (
        error(step_with_gradients(case["jacobian"], METHODS[method]()), case["directions"][method])
        < 1e-3
    )


@pytest.mark.parametrize("method", ["MGDA", "Aligned-MTL", "UPGrad/exact", "Nash-MTL"])
def test_wide_float32_gradients_stay_right_when_norms_differ_a_thousandfold(method):
    case = CASES["T5_imbalanced_conflicting"]
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(20_000, 16)))[0].T
    found = METHODS[method]().combine(np.float32(case["jacobian"] @ rotation))
    assert error(found, case["directions"][method] @ rotation) < 1e-3


def test_upgrad_projects_each_of_many_gradients():
    """Enough tasks that the linear systems are solved by halves, and odd ones."""
    jacobian = np.random.default_rng(0).normal(size=(37, 50))
    projections = [row + scipy.optimize.nnls(jacobian.T, -row)[0] @ jacobian for row in jacobian]
    close(balancers.UPGrad().combine(jacobian), np.mean(projections, axis=0), 1e-8)

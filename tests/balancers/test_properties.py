"""Each gradient method's defining property, on seeded random gradients."""

import itertools
import math

import keras
import numpy as np
import pytest

from mtl_keras import balancers
from tests.helpers import (
    GRADIENT_BALANCERS,
    QUICK,
    array,
    close,
    head_weights,
    name_of,
    raw,
    small_model,
    step_with_gradients,
)


def jacobians(count=8, tasks=3):
    rng = np.random.default_rng(tasks)
    return rng.normal(size=(count, tasks, 7)) * 10 ** rng.uniform(-1, 1, (count, tasks, 1))


def direction(balancer, jacobian, losses=None):
    return array(balancer.combine(jacobian, losses))


def norms(jacobian):
    return np.linalg.norm(jacobian, axis=-1)


def test_mgda_gives_every_task_at_least_its_own_squared_length():
    for j in jacobians():
        d = direction(balancers.MGDA(), j)
        close(np.min(j @ d), d @ d, 1e-7)
    close(direction(balancers.MGDA(), np.float64([[1, 2], [0, 0]])), [0, 0])


@pytest.mark.parametrize(("normalization", "divisors"), [("loss", [1, 4]), ("loss+", [1, 8])])
def test_mgda_solves_on_normalised_gradients(normalization, divisors):
    j = np.float64([[1, 0], [0, 2]])
    weights = (divisors / norms(j)) ** 2
    close(
        direction(balancers.MGDA(normalization=normalization), j, [1, 4]),
        weights / weights.sum() @ j,
    )
    with pytest.raises(ValueError, match="Pass `losses`"):
        balancers.MGDA(normalization=normalization).combine(j)


def test_pcgrad_is_the_papers_loop_for_some_order():
    def projected(j, i, order):
        g = j[i]
        for other in j[list(order)]:
            g = g - min(g @ other, 0) / (other @ other) * other
        return g

    method, j = balancers.PCGrad(), np.float64([[1, 0, 0.2], [-1, 1, 0], [-1, -2, 0.5]])
    options = [
        [projected(j, i, order) for order in itertools.permutations({0, 1, 2} - {i})]
        for i in range(3)
    ]
    possible = np.array([sum(parts) for parts in itertools.product(*options)])
    distances = np.array([norms(possible - direction(method, j)) for _ in range(12)])
    assert distances.min(axis=1).max() < 1e-9
    assert len(set(distances.argmin(axis=1))) > 2


def test_gradvac_starts_as_pcgrad_then_lifts_cosines_to_their_average():
    j = np.float64([[1, 0], [-1.5, 1]])
    close(direction(balancers.GradVac(), j), [0.30769, 1.46154])
    method = balancers.GradVac(beta=0.5)
    method.combine(np.float64([[1, 0], [0.8, 0.6]]))
    close(method.targets, [[0, 0.4], [0.4, 0]])
    lift = 0.4 / math.sqrt(1 - 0.4**2)  # (1, lift) has the cosine 0.4 with (0, 1).
    close(direction(method, np.eye(2)), [1 + lift, 1 + lift])


def test_cagrad_stays_on_its_sphere_and_helps_the_worst_task():
    for j in jacobians(4):
        mean, d = j.mean(axis=0), direction(balancers.CAGrad(c=0.4), j)
        close(norms(d - mean), 0.4 * norms(mean), 1e-6)
        nudged = d - mean + 0.1 * np.random.default_rng(0).normal(size=(500, 7))
        rivals = mean + nudged / norms(nudged)[:, None] * 0.4 * norms(mean)
        assert (j @ d).min() >= (rivals @ j.T).min(axis=1).max()
        close(direction(balancers.CAGrad(c=0), j), mean)


def test_imtl_g_and_config_have_equal_cosines():
    for j in jacobians():
        impartial, free = direction(balancers.IMTLG(), j), direction(balancers.ConFIG(), j)
        for d in (impartial, free):
            close(np.ptp(j @ d / norms(j)), 0, 1e-8)
        close(np.linalg.lstsq(j.T, impartial)[0].sum(), 1)
        close(norms(free), (j @ free).sum() / norms(free))
    close(direction(balancers.ConFIG(), np.float64([[1, 2], [1, 2]])), [2, 4])
    close(direction(balancers.ConFIG(), np.float64([[1, 2], [-2, -4]])), [0, 0])


@pytest.mark.parametrize("alpha", [0.5, 1, 5])
def test_fairgrad_solves_its_equation(alpha):
    for j in jacobians():
        d = direction(balancers.FairGrad(alpha=alpha), j)
        close(j @ d * np.linalg.lstsq(j.T, d)[0] ** (1 / alpha), np.ones(3), 1e-6)


def test_nash_mtl_ignores_each_tasks_scale():
    for j in jacobians():
        d = direction(balancers.NashMTL(), j)
        close(d @ d, 3)
        close(direction(balancers.NashMTL(), j * [[1e3], [1], [1e-3]]), d)


def test_aligned_mtl_has_the_length_of_the_weakest_component():
    for j in jacobians():
        close(norms(direction(balancers.AlignedMTL(), j)), np.linalg.svd(j)[1].min() / 3**0.5)
    dependent = np.float32([[1, 2, 3], [0.1, 0.2, 0.3]])
    assert norms(direction(balancers.AlignedMTL(), dependent)) > 1


@pytest.mark.parametrize("cls", [balancers.UPGrad, balancers.DualProj])
def test_dual_cone_methods_conflict_with_no_task(cls):
    for j in jacobians():
        assert (j @ direction(cls(), j)).min() > -1e-8
        close(direction(cls(), np.abs(j)), np.abs(j).mean(axis=0))


def test_the_auxiliary_gate_never_works_against_the_main_task():
    for j in jacobians():
        cosines = j @ j[0] / norms(j) / norms(j[0])
        close(direction(balancers.AuxiliaryGate(), j), np.maximum(cosines, 0) @ j)
        close(direction(balancers.AuxiliaryGate(weighted=False), j), (cosines > 0) @ j)
    moved = step_with_gradients([[-1, 1], [1, 0]], balancers.AuxiliaryGate(main="task_1"))
    close(moved, [1, 0])


def test_graddrop_keeps_one_sign_with_the_papers_probability():
    j = np.tile(np.float32([[3], [-1], [1]]), 20_000)
    d = direction(balancers.GradDrop(), j)
    assert set(d.tolist()) == {4, -1}
    assert (d > 0).mean() == pytest.approx(0.8, abs=0.01)
    close(direction(balancers.GradDrop(leak=1), j), j.sum(axis=0))
    close(direction(balancers.GradDrop(), -np.abs(j)), -np.abs(j).sum(axis=0))


def test_db_mtl_follows_its_equations():
    method, mean, losses = balancers.DBMTL(), 0, np.float64([0.5, 2, 30])
    for j in jacobians(3):
        mean = 0.9 * mean + 0.1 * j / losses[:, None]
        close(
            direction(method, j, losses), norms(mean).max() * (mean / norms(mean)[:, None]).sum(0)
        )


def test_db_mtl_trains_heads_on_the_log_loss():
    model = small_model([raw("zeta"), raw("alpha")])
    model.compile(keras.optimizers.SGD(1.0), balancer="db_mtl", **QUICK)
    model.train_on_batch(np.zeros((1, 6)), {"zeta": [4.0], "alpha": [0.5]})
    close([head_weights(model, name)[1] for name in ("zeta", "alpha")], [[2 / 4], [2 / 0.5]])


@pytest.mark.parametrize("cls", GRADIENT_BALANCERS, ids=name_of)
def test_loss_weights_multiply_each_tasks_term(cls):
    j = np.float32([[1, 0], [0, 2]])
    plain = direction(cls(), j, [1, 1])
    close(step_with_gradients(j, cls(), loss_weights=[3, 0.5], offset=1.0), plain * [3, 0.5], 1e-4)

"""Each loss balancer against its equations."""

import math

import keras
import numpy as np
from keras import layers, ops

import mtl_keras as mtl
from mtl_keras import Task, balancers
from mtl_keras.balancers.batch import Outcome
from tests.helpers import (
    QUICK,
    array,
    close,
    data_for,
    echo_model,
    head_weights,
    linear_loss,
    logit,
    mixed_tasks,
    raw,
    small_model,
)


def batch(losses, norms=None, outcomes=()):
    def tensor(values):
        return None if values is None else ops.convert_to_tensor(values, "float32")

    return balancers.Batch(
        tensor(losses),
        ops.ones(len(losses), "bool"),
        ops.ones(len(losses)),
        tensor(norms),
        outcomes,
    )


def bound(balancer, tasks=None):
    balancer.bind(tasks or [raw("zeta"), raw("alpha")])
    return balancer


def settle(balancer, step, count):
    for _ in range(count):
        weights = balancer.weights(step)
    return array(weights)


def test_gradnorm_targets():
    method = bound(balancers.GradNorm(alpha=1.5))
    method.first_losses.assign(np.float32([2, 4]))
    close(method.targets(batch([1, 4], norms=[1, 3])), 2 * np.array([0.5443, 1.5396]), 1e-4)


def test_gradnorm_moves_towards_equal_norms_and_keeps_its_budget():
    method, step = bound(balancers.GradNorm()), batch([1, 1], norms=[1, 3])
    close(method.weights(step), [1, 1])
    close(method.weights(step), [1.025, 0.975])
    close(settle(method, step, 100), [1.5, 0.5], 0.05)
    weights = settle(bound(balancers.GradNorm()), batch([1, 1], norms=[1, 1000]), 500)
    assert 0 < weights[1] < 0.1
    close(weights.sum(), 2)


def test_gradnorm_can_start_from_the_log_of_the_class_count():
    method = bound(balancers.GradNorm(initial_loss="log_classes"), mixed_tasks())
    method.weights(batch([5, 6, 7], norms=[1, 1, 1]))
    close(method.first_losses, [math.log(2), 6, math.log(3)])


def test_gradnorm_measures_the_last_shared_kernel_only():
    class Recording(balancers.LossBalancer):
        needs_gradient_norms = True

        def weights(self, batch):
            return batch.norms

    x = keras.Input((1,))
    hidden = layers.Dense(1, kernel_initializer=keras.initializers.Constant(3.0))(x)
    shared = layers.Dense(2)(hidden)
    model = mtl.MultiTaskModel(x, {"zeta": shared * 1, "alpha": shared * 1})
    model.compile("sgd", linear_loss, balancer=Recording(), **QUICK)
    logs = model.train_on_batch(
        np.ones((1, 1)), {"zeta": [[3.0, 4.0]], "alpha": [[0.0, 1.0]]}, return_dict=True
    )
    close([logs["zeta_weight"], logs["alpha_weight"]], [15, 3])


def test_dwa_follows_the_last_two_epochs():
    model = echo_model([raw("zeta"), raw("alpha")])
    model.compile(keras.optimizers.SGD(0.0), balancer="dwa", **QUICK)
    weights = []
    for loss in (1.0, 0.5, 9.0):
        logs = model.fit(np.zeros((1, 1)), {"zeta": [loss**0.5], "alpha": [1.0]}, verbose=0).history
        weights.append(logs["zeta_weight"] + logs["alpha_weight"])
    close(weights, [[1, 1], [1, 1], [0.8756, 1.1244]], 1e-4)


def outcome(task, labels, predictions):
    labels, predictions = (
        ops.convert_to_tensor(v, "float32")[:, None] for v in (labels, predictions)
    )
    return Outcome(task, labels, predictions, ops.ones_like(labels), deviation=ops.ones(1))


def test_dtp_weighs_by_the_focal_loss_of_a_running_score():
    tasks = [Task.binary("zeta"), raw("alpha")]
    rare = outcome(tasks[0], [1] + [0] * 9, [0.1] * 10)
    half_near = outcome(tasks[1], [0, 0], [0.4, 0.6])
    step = batch([1, 1], outcomes=[rare, half_near])
    close(bound(balancers.DTP(kpi="accuracy"), tasks).weights(step), [0.0105, 0.3466], 1e-4)
    method = bound(balancers.DTP(gamma={"alpha": 2}), tasks)
    close(method.weights(step), [0.3466, 0.1733], 1e-4)
    solved = batch([1, 1], outcomes=[outcome(tasks[0], [1, 0], [0.9, 0.1]), half_near])
    close(method.weights(solved)[0], -0.45 * math.log(0.55))
    own = bound(balancers.DTP(kpi=lambda labels, predictions: predictions), tasks)
    close(own.weights(step), [-0.9 * math.log(0.1), 0.3466], 1e-4)


def test_dtp_at_example_level_trains_on_the_focal_loss_and_logs_the_plain_one():
    model = echo_model([Task.binary("click")])
    model.compile(keras.optimizers.SGD(1.0), balancer=balancers.DTP(example_gamma=2), **QUICK)
    logs = model.train_on_batch(logit([0.3]), {"click": [1]}, return_dict=True)
    close(logs["click_loss"], -math.log(0.3))
    slope = 0.7**2 * (0.7 - 2 * 0.3 * math.log(0.3))
    close(head_weights(model, "click")[1], [logs["click_weight"] * slope])


def test_uncertainty_finds_the_log_variance_and_logs_a_positive_loss():
    model = echo_model([raw("zeta"), Task.binary("alpha")])
    model.compile(keras.optimizers.SGD(0.0), balancer="uncertainty")
    data = np.zeros((800, 1)), {"zeta": np.full(800, 0.1), "alpha": np.ones(800)}
    logs = model.fit(*data, 1, validation_split=0.01, verbose=0).history
    close(model.balancer.log_variances, [-4.605, math.log(2 * math.log(2))], 0.01)
    close(logs["loss"] + logs["val_loss"], [0.01 + math.log(2)] * 2, 1e-4)


def test_liebel_korner_and_imtl_l_reach_their_optima():
    losses = np.array([0.5, 3.0])
    variances = (losses + np.sqrt(losses**2 + 8 * losses)) / 4
    close(
        settle(bound(balancers.Uncertainty(form="liebel_korner")), batch(losses), 200),
        0.5 / variances,
        0.01,
    )
    close(settle(bound(balancers.IMTLL()), batch(losses), 200), 1 / losses, 0.01)


def test_famo_takes_weight_from_the_task_that_improved_more():
    method, step = bound(balancers.FAMO()), batch([1, 3])
    close(method.weights(step), [0.75, 0.25])
    method.after_step(step, ops.convert_to_tensor([0.5, 2.9]))
    close(method.logits, [-0.025, 0.025])


def test_famo_repeats_the_same_dropout_after_the_step():
    model = small_model(mixed_tasks(), layers.Dropout(0.5))
    model.compile(keras.optimizers.SGD(0.0), balancer="famo", **QUICK)
    model.train_on_batch(*data_for(mixed_tasks()))
    close(model.balancer.adam.mean, [0, 0, 0], 1e-7)


def test_rlw_draws_fresh_weights_on_the_simplex():
    method = bound(balancers.RLW())
    draws = np.array([settle(method, batch([1, 1]), 1) for _ in range(300)])
    close(draws.sum(axis=1), np.ones(300))
    close(np.log(draws[:, 0] / draws[:, 1]).std(), 2**0.5, 0.07)
    close(draws.mean(axis=0), [0.5, 0.5], 0.04)


def test_gls_and_stch_weights_are_the_gradients_of_their_objectives():
    losses = np.array([0.5, 3.0])

    def gradient(objective):
        return [(objective(losses + h) - objective(losses - h)) / 2e-6 for h in 1e-6 * np.eye(2)]

    close(bound(balancers.GLS()).weights(batch(losses)), gradient(lambda v: v.prod() ** 0.5))
    method = bound(balancers.STCH(mu=0.3, preference={"zeta": 2}, ideal={"alpha": 1}))
    close(
        method.weights(batch(losses)),
        gradient(lambda v: 0.3 * np.logaddexp(*([2, 0.5] * (v - [0, 1]) / 0.3))),
    )


def test_a_users_balancer_needs_only_its_mathematics(tmp_path):
    @keras.saving.register_keras_serializable("tests")
    class Rotating(balancers.LossBalancer):
        def __init__(self, boost):
            self.boost = boost

        def build(self):
            self.turns = self.add_variable("turns", [1, 0])

        def weights(self, batch):
            self.turns.assign(ops.roll(self.turns.value, 1, axis=0))
            return 1 + self.boost * self.turns

    tasks = mixed_tasks()[:2]
    model = small_model(tasks)
    model.compile(balancer=Rotating(2.0), **QUICK)
    assert model.train_on_batch(*data_for(tasks), return_dict=True)["alpha_weight"] == 3
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.train_on_batch(*data_for(tasks), return_dict=True)["zeta_weight"] == 3


def test_one_balancer_object_never_serves_two_models():
    method, models = balancers.Uncertainty(), [small_model(mixed_tasks()) for _ in range(2)]
    for model in models:
        model.compile(balancer=method, **QUICK)
    models[1].train_on_batch(*data_for(mixed_tasks()))
    assert models[0].balancer is method
    assert not method.log_variances.numpy().any()
    assert models[1].balancer.log_variances.numpy().all()

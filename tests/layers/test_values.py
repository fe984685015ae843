"""A value worked out by hand for each layer."""

import itertools
import math

import keras
import numpy as np
from keras import layers, ops
from scipy.special import softmax

import mtl_keras as mtl
from mtl_keras.ties import tie_penalty
from tests.helpers import QUICK, array, close, head_weights, raw


def built(layer, inputs, weights):
    inputs = keras.tree.map_structure(ops.convert_to_tensor, inputs)
    layer(inputs)
    layer.set_weights([np.float32(weight) for weight in weights])
    return layer(inputs)


def rows(*values):
    return [np.float32([value]) for value in values]


def test_head_answers_in_the_targets_units():
    close(
        built(mtl.layers.Head(1, rescale=True), np.float32([[2]]), [[[3]], [1], [100], [10], 1]),
        [[170]],
    )


def test_gate_and_mixture():
    gate = built(mtl.layers.Gate(2), np.float32([[1]]), [[[math.log(3), 0]]])
    close(gate, [[0.75, 0.25]])
    close(mtl.layers.Mixture()([gate, np.float32([[[4, 0], [0, 8]]])]), [[3, 2]])


def test_mmoe_mixes_shared_experts_with_each_tasks_gate():
    layer = mtl.layers.MMoE(2, num_experts=2, expert_units=1)
    experts, gates = [[[4]], [0], [[-8]], [0]], [[[math.log(3), 0]], [[0, 0]]]
    close([array(v) for v in built(layer, np.float32([[1]]), experts + gates)], [[[3]], [[2]]])


def test_dselect_k_spells_an_expert_in_binary_digits():
    def gate(num_experts, codes):
        layer = mtl.layers.DSelectKGate(num_experts, k=2, entropy=0)
        return layer, built(
            layer, np.float32([[0]]), [np.zeros((1, 4)), codes, [[0, 0]], [math.log(3), 0]]
        )

    close(gate(4, [1, -1, -1, 1])[1], [[0, 0.75, 0.25, 0]])
    smooth = 0.5 + 1.5 * 0.25 - 2 * 0.25**3
    close(gate(4, [0.25, -1, 0.25, -1])[1], [[1 - smooth, smooth, 0, 0]])
    layer, weights = gate(3, [1, 0, -1, -1])
    close(weights, [[0.25, 0.375, 0]])
    layer(np.float32([[0]]), training=True)
    close(layer.losses[0], 1)


def test_cross_stitch_starts_near_the_identity():
    for per_channel in (False, True):
        outputs = mtl.layers.CrossStitch(per_channel=per_channel)(
            rows([1, 2], [10, 20], [100, 200])
        )
        close(outputs[0], [[6.4, 12.8]])
    close(built(mtl.layers.CrossStitch(), rows([1], [10]), [[[1], [2]], [[3], [4]]])[1], [[43]])


def test_snr_gates_in_serving_and_in_training():
    off = -math.log(11) - 1e-3
    close(built(mtl.layers.SNR(variant="aver"), rows([2], [10], [100]), [[0, off, 9]]), [[101]])
    layer = mtl.layers.SNR(l0=2.0)
    close(built(layer, rows([2]), [[0], [[3]]]), [[3]])
    close(layer.losses[0], 2 * 0.8318, 1e-4)
    wide = mtl.layers.SNR(variant="aver")
    one_hot = list(np.eye(100, dtype="float32")[:, None])
    built(wide, one_hot, [np.zeros(100)])
    draws = np.array([array(wide(one_hot, training=True)) for _ in range(15)])
    close([(draws > 0).mean(), (draws == 1).mean()], [0.8318, 0.1682], 0.025)


def test_information_transfer_attends_over_two_vectors():
    own, passed = np.array([1.0, 0]), np.array([0, 2.0])
    weights = [np.eye(2), [0, 0], np.eye(2), np.eye(2), 3 * np.eye(2)]
    attention = softmax(np.array([4, 1]) / 2**0.5)
    found = built(mtl.layers.InformationTransfer(), rows([-5, 2], own), weights)
    close(found, [3 * attention @ [passed, own]])


def test_order_penalty_and_own_rows():
    layer, later = mtl.layers.OrderPenalty(), np.float32([[0.9], [0.1]])
    close(layer([later, np.float32([[0.5], [0.5]])]), later)
    close(layer.losses[0], 0.6 * 0.2)
    close(mtl.layers.OwnRows(1)([later, np.int32([1, 0])]), [[0.9], [np.nan]])


def test_tie_penalties():
    kernels = np.random.default_rng(0).normal(size=(3, 4, 2)).astype("float32")
    pairs = sum(np.square(a - b).sum() for a, b in itertools.combinations(kernels, 2))
    expected = {
        "l2": pairs,
        "mean": pairs / 3,
        "l21": np.sqrt(np.square(kernels).sum(axis=(0, 2))).sum(),
        "trace_norm": np.linalg.svd(kernels.reshape(3, -1))[1].sum(),
    }
    for penalty, value in expected.items():
        layer = mtl.layers.SoftSharing(
            [layers.Dense(2, use_bias=False) for _ in kernels], penalty=penalty, strength=0.5
        )
        close(built(layer, [np.eye(4, dtype="float32")] * 3, kernels)[1], kernels[1])
        close(layer.losses[0], 0.5 * value)
    equal = [ops.convert_to_tensor(kernels[0])] * 3
    close(tie_penalty("trace_norm", equal), 3**0.5 * np.linalg.norm(kernels[0]), 1e-3)


def test_the_trace_norms_gradient_is_the_polar_factor():
    tasks = [raw("zeta"), raw("alpha")]
    model = mtl.models.linear(keras.Input((3,)), tasks, penalty="trace_norm", strength=1.0)
    start = np.random.default_rng(0).normal(size=(2, 3)).astype("float32")
    for task, kernel in zip(tasks, start, strict=True):
        model.get_layer(task.name).kernel.assign(kernel[:, None])
    model.compile(keras.optimizers.SGD(1.0), **QUICK)
    model.train_on_batch(np.zeros((1, 3)), {"zeta": [0.0], "alpha": [0.0]})
    u, _, vt = np.linalg.svd(start, full_matrices=False)
    close(start - [head_weights(model, task.name)[0][:, 0] for task in tasks], u @ vt)

"""The workloads on the PyTorch peers, with fused Adam, no metrics and the data held as tensors."""

import importlib
import itertools
import sys
import time
import types

import numpy as np
import torch
from torch import nn
from torch_rechub.basic.features import DenseFeature, SparseFeature
from torch_rechub.models.multi_task import MMOE
from torchjd import aggregation, autogram, autojac
from workloads import (
    EMBEDDING_WIDTH,
    EXPERT_UNITS,
    ID_COLUMNS,
    NUM_EXPERTS,
    NUMBER_COLUMNS,
    TOWER_UNITS,
)

# LibMTL's ResNets, which are not used here, import a module that torchvision has since removed.
sys.modules["LibMTL.model"] = types.ModuleType("LibMTL.model")
architecture = importlib.import_module("LibMTL.architecture")
weighting = importlib.import_module("LibMTL.weighting")


def use_gpu_if_any():
    """Called in the contender's own process: one that has touched CUDA cannot be forked."""
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    torch.backends.cuda.matmul.allow_tf32 = True  # As is JAX's default.


def torchjd_autojac(workload):
    use_gpu_if_any()
    trunk, heads = make_trunk(workload), [make_head(workload) for _ in range(workload.tasks)]
    options = {"c": 0.5} if workload.method == "CAGrad" else {}
    aggregator = getattr(aggregation, workload.method)(**options)

    def backward(x, labels):
        features = trunk(x[0])
        losses = [loss_of(head(features), y) for head, y in zip(heads, labels, strict=True)]
        autojac.mtl_backward(losses, features=features)
        autojac.jac_to_grad(trunk.parameters(), aggregator)

    return epoch_timer(workload, nn.ModuleList([trunk, *heads]).parameters(), backward)


def torchjd_autogram(workload):
    use_gpu_if_any()
    trunk, heads = make_trunk(workload), [make_head(workload) for _ in range(workload.tasks)]
    options = {"c": 0.5} if workload.method == "CAGrad" else {}
    weighting = getattr(aggregation, f"{workload.method}Weighting")(**options)
    # With a batch axis it would give the Gram matrix between rows, not between tasks.
    engine = autogram.Engine(trunk, batch_dim=None)

    def backward(x, labels):
        features = trunk(x[0])
        pairs = zip(heads, labels, strict=True)
        losses = torch.stack([loss_of(head(features), y) for head, y in pairs])
        losses.backward(weighting(engine.compute_gramian(losses)))

    return epoch_timer(workload, nn.ModuleList([trunk, *heads]).parameters(), backward)


def libmtl(workload):
    use_gpu_if_any()
    names = [f"task_{t}" for t in range(workload.tasks)]
    method = getattr(weighting, workload.method or "EW")
    network = architecture.MMoE if workload.network == "mmoe" else architecture.HPS

    class Model(network, method):
        """LibMTL's trainer needs a GPU; its models join an architecture and a weighting."""

        def zero_grad_share_params(self):
            # LibMTL dates from when this left zeros, not None.
            self.encoder.zero_grad(set_to_none=False)

    heads = nn.ModuleDict({name: make_head(workload) for name in names})
    model = Model(
        names,
        lambda: make_trunk(workload),
        heads,
        workload.representation,
        False,
        torch.get_default_device(),
        img_size=[499],
        num_experts=[NUM_EXPERTS],
    )
    model.init_param()
    model.epoch, model.train_loss_buffer = 2, np.ones((workload.tasks, 3))

    def backward(x, labels):
        outputs = model(x[0])
        losses = torch.stack([loss_of(outputs[n], y) for n, y in zip(names, labels, strict=True)])
        model.backward(losses, mgda_gn="none", alpha=1.5, calpha=0.5, rescale=0)

    return epoch_timer(workload, model.parameters(), backward)


def torch_rechub(workload):
    use_gpu_if_any()
    rows = workload.table_rows // ID_COLUMNS
    features = [DenseFeature(f"number_{i}") for i in range(NUMBER_COLUMNS)]
    features += [SparseFeature(f"id_{i}", rows, EMBEDDING_WIDTH) for i in range(ID_COLUMNS)]
    towers = [{"dims": [TOWER_UNITS]}] * workload.tasks
    model = MMOE(
        features,
        ["classification"] * workload.tasks,
        NUM_EXPERTS,
        {"dims": list(EXPERT_UNITS)},
        towers,
    )
    tables = [m for m in model.modules() if isinstance(m, nn.Embedding) and workload.sparse]
    for table in tables:
        table.sparse = True
    sparse = [table.weight for table in tables]
    dense = [p for p in model.parameters() if not any(p is s for s in sparse)]

    def backward(x, labels):
        columns = [*x[0].unbind(1), *x[1].unbind(1)]
        outputs = model({f.name: column for f, column in zip(features, columns, strict=True)})
        nn.functional.binary_cross_entropy(outputs, labels.T).backward()

    return epoch_timer(workload, dense, backward, sparse)


def epoch_timer(workload, parameters, backward, sparse=()):
    torch.set_flush_denormal(True)  # As TensorFlow does; tiny gradients are otherwise very slow.
    x, labels = workload.data()
    x, labels = [torch.as_tensor(part) for part in x], torch.as_tensor(labels)
    if workload.network == "lenet":
        x = [x[0].permute(0, 3, 1, 2)]
    optimizers = [torch.optim.Adam(parameters, fused=True)]
    optimizers += [torch.optim.SparseAdam(sparse)] if sparse else []

    def epoch():
        start, done = time.perf_counter(), 0
        for rows in torch.randperm(len(x[0])).split(workload.batch_size):
            for optimizer in optimizers:
                optimizer.zero_grad()
            backward([part[rows] for part in x], labels[:, rows])
            for optimizer in optimizers:
                optimizer.step()
            done += 1
            if time.perf_counter() - start > 4:  # LibMTL's solver can take seconds a step.
                break
        if labels.is_cuda:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) * workload.steps / done

    return epoch


def dense(*widths):
    pairs = itertools.pairwise(widths)
    return [layer for a, b in pairs for layer in (nn.Linear(a, b), nn.ReLU())]


def make_trunk(workload):
    if workload.network == "lenet":
        blocks = [(nn.Conv2d(a, b, 5), nn.MaxPool2d(2), nn.ReLU()) for a, b in ((1, 10), (10, 20))]
        return nn.Sequential(*blocks[0], *blocks[1], nn.Flatten(), *dense(320, 50))
    return nn.Sequential(
        *(dense(*workload.widths) if workload.network == "mlp" else dense(499, *EXPERT_UNITS))
    )


def make_head(workload):
    if workload.network == "lenet":
        return nn.Sequential(*dense(50, 50), nn.Linear(50, 10))
    width = workload.widths[-1] if workload.network == "mlp" else EXPERT_UNITS[-1]
    return nn.Sequential(*dense(width, TOWER_UNITS), nn.Linear(TOWER_UNITS, 1))


def loss_of(logits, labels):
    if logits.shape[1] > 1:
        return nn.functional.cross_entropy(logits, labels)
    return nn.functional.binary_cross_entropy_with_logits(logits[:, 0], labels)

"""The shapes and data of the speed workloads, shared by both sides."""

import dataclasses

import numpy as np

ID_COLUMNS, NUMBER_COLUMNS, EMBEDDING_WIDTH = 26, 13, 16
NUM_EXPERTS, EXPERT_UNITS, TOWER_UNITS = 8, (64, 32), 32


@dataclasses.dataclass(frozen=True)
class Workload:
    """`network` names a builder in keras_side.py. docs/performance.md describes each."""

    network: str
    tasks: int = 2
    method: str | None = None
    representation: bool = False
    table_rows: int = 0
    sparse: bool = False
    dropout: float = 0.0
    watched: bool = False
    widths: tuple[int, ...] = (256, 512, 256)
    batch_size: int = 256

    @property
    def steps(self):
        is_light = self.network in ("mlp", "mmoe") and self.tasks < 40 and self.widths[0] <= 256
        return (128 if self.tasks == 2 else 64) if is_light else 32

    def data(self):
        """Inputs as a list of arrays, and labels shaped (tasks, rows)."""
        rng, rows = np.random.default_rng(0), self.steps * self.batch_size
        widths = {"mlp": self.widths[0], "mmoe": 499, "ids": NUMBER_COLUMNS, "routed_alone": 128}
        shape = (widths[self.network],) if self.network in widths else (28, 28, 1)
        x = [rng.standard_normal((rows, *shape), "float32")]
        if self.network == "ids":
            x.append(
                rng.integers(self.table_rows // ID_COLUMNS, size=(rows, ID_COLUMNS), dtype="int32")
            )
        if self.network == "lenet":
            return x, rng.integers(10, size=(self.tasks, rows))
        # Tasks that partly agree and partly conflict, so that the balancers have work to do.
        signal = x[0].reshape(rows, -1)[:, :8] @ rng.standard_normal((8, self.tasks))
        return x, (signal + rng.standard_normal(signal.shape) > 0).T.astype("float32")


def with_ids(table_rows, **options):
    return Workload("ids", table_rows=table_rows, batch_size=1024, **options)


WORKLOADS = {
    **{
        f"A {method}, {tasks} tasks": Workload("mlp", tasks, method)
        for tasks in (2, 10, 40)
        for method in ("MGDA", "PCGrad", "CAGrad", "UPGrad")
    },
    **{f"A MGDA-UB, {tasks} tasks": Workload("mlp", tasks, "MGDA", True) for tasks in (10, 40)},
    **{
        f"A {method}, 10 tasks": Workload("mlp", 10, method)
        for method in ("GradNorm", "DWA", "DTP", "Uncertainty", "RLW", "GLS", "STCH")
    },
    "B MMoE": Workload("mmoe"),
    "C 26,000 rows": with_ids(26_000),
    "C 1,040,000 rows": with_ids(1_040_000),
    "C 1,040,000 rows, sparse": with_ids(1_040_000, sparse=True),
    "D LeNet": Workload("lenet"),
    "D LeNet, MGDA": Workload("lenet", method="MGDA"),
    "E routing, 20 tasks": Workload("routed", 20),
    "E without convolutions": Workload("routed_alone", 20),
    "F1 UPGrad, 10 tasks": Workload("mlp", 10, "UPGrad", widths=(1024, 2048, 1024), batch_size=64),
    "F2 UPGrad, 40 tasks": Workload("mlp", 40, "UPGrad", widths=(512, 1024, 512), batch_size=128),
}

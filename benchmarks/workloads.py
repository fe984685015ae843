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

    @property
    def batch_size(self):
        return 1024 if self.network == "ids" else 256

    @property
    def steps(self):
        is_light = self.network in ("mlp", "mmoe") and self.tasks < 40
        return (128 if self.tasks == 2 else 64) if is_light else 32

    def data(self):
        """Inputs as a list of arrays, and labels shaped (tasks, rows)."""
        rng, rows = np.random.default_rng(0), self.steps * self.batch_size
        shapes = {"mlp": (256,), "mmoe": (499,), "ids": (NUMBER_COLUMNS,), "routed_alone": (128,)}
        x = [rng.standard_normal((rows, *shapes.get(self.network, (28, 28, 1))), "float32")]
        if self.network == "ids":
            x.append(
                rng.integers(self.table_rows // ID_COLUMNS, size=(rows, ID_COLUMNS), dtype="int32")
            )
        if self.network == "lenet":
            return x, rng.integers(10, size=(self.tasks, rows))
        # Tasks that partly agree and partly conflict, so that the balancers have work to do.
        signal = x[0].reshape(rows, -1)[:, :8] @ rng.standard_normal((8, self.tasks))
        return x, (signal + rng.standard_normal(signal.shape) > 0).T.astype("float32")

"""Sub-network routing."""

from collections.abc import Sequence
from typing import Any

from mtl_keras import checks, layers
from mtl_keras.layers.copies import DenseBlocks, TaskUnits, Units, blocks_of
from mtl_keras.models.blocks import TOWER, assemble, check, heads, names_for, parallel, towers
from mtl_keras.tasks import Task
from mtl_keras.training.model import MultiTaskModel
from mtl_keras.types import Tensor


def snr(
    x: Tensor,
    tasks: Sequence[Task],
    *,
    variant: str = "trans",
    num_subnetworks: int = 4,
    subnetwork_units: Units = (32, 16),
    tower_units: TaskUnits = TOWER,
    l0: float = 1e-3,
    activation: Any = "relu",
    dropout: float = 0.0,
    normalization: str | None = None,
) -> MultiTaskModel:
    """Levels of small sub-networks, with learned on/off connections between them.

    After training, `mtl.prune(model)` removes what is switched off. Ma et al. 2019, "SNR:
    Sub-Network Routing for Flexible Parameter Sharing in Multi-Task Learning".

    Args:
        variant: "trans" gives each connection a matrix; "aver" adds the sub-networks as they are.
        num_subnetworks: At each level.
        subnetwork_units: One block for each level.
        l0: The penalty for each open connection. More gives a smaller pruned model.
    """
    check(x, tasks)
    dense = DenseBlocks(activation, dropout, normalization)
    checks.whole_number("num_subnetworks", num_subnetworks, maximum=checks.MOST_LEVELS)
    levels = blocks_of("subnetwork_units", subnetwork_units)
    if not levels:
        raise ValueError("`subnetwork_units` needs at least one level, such as (32, 16).")

    def connect(lower: list[Tensor], names: Sequence[str]) -> list[Tensor]:
        return [layers.SNR(variant=variant, l0=l0, name=f"{name}_input")(lower) for name in names]

    subnetworks: list[Tensor] = []
    for level, block in enumerate(levels, start=1):
        names = [f"level_{level}_subnetwork_{i + 1}" for i in range(num_subnetworks)]
        inputs = connect(subnetworks, names) if subnetworks else [x] * num_subnetworks
        subnetworks = parallel(inputs, "subnetwork_units", block, names, dense)
    features = connect(subnetworks, names_for(tasks, "tower"))
    outputs = heads(towers(features, tasks, tower_units, dense), tasks)
    return assemble(x, outputs, tasks, "snr", representation=subnetworks)

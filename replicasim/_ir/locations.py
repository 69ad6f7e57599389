"""Where and when an op runs, and PopXL's names for where a tensor lives."""

from dataclasses import dataclass
from enum import Enum
from typing import Literal, NamedTuple


class Placement(NamedTuple):
    ipu: int = 0
    tile_set: Literal["compute", "io"] = "compute"


class ExecutionContext(Enum):
    """When an op runs: in a run, or as the weights go to or come from the replicas."""

    Normal = 0
    AccumulateOuterFragment = 1
    WeightsFromHostFragment = 2
    WeightsToHostFragment = 3


class TensorStorage(Enum):
    """Part of a `TensorLocation`; it has no effect."""

    OnChip = 0
    OffChip = 1


class ReplicatedTensorSharding(Enum):
    """Part of a `TensorLocation`; it has no effect."""

    Off = 0
    On = 1


class TileSet(Enum):
    """PopXL's names for the tile sets; they have no effect. Use `io_tiles`."""

    Compute = 0
    IO = 1
    Undefined = 2


@dataclass(frozen=True)
class TensorLocation:
    """Accepted for PopXL's sake; it has no effect."""

    storage: TensorStorage = TensorStorage.OnChip
    replicated_tensor_sharding: ReplicatedTensorSharding = ReplicatedTensorSharding.Off

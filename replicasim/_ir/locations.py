"""Where and when an op runs, and PopXL's names for where a tensor lives."""

from dataclasses import dataclass
from enum import Enum
from typing import Literal, NamedTuple


class Placement(NamedTuple):
    ipu: int = 0
    tile_set: Literal["compute", "io"] = "compute"


class ExecutionContext(Enum):
    Normal = 0
    AccumulateOuterFragment = 1
    WeightsFromHostFragment = 2
    WeightsToHostFragment = 3


class TensorStorage(Enum):
    OnChip = 0
    OffChip = 1


class ReplicatedTensorSharding(Enum):
    Off = 0
    On = 1


class TileSet(Enum):
    Compute = 0
    IO = 1
    Undefined = 2


@dataclass(frozen=True)
class TensorLocation:
    """Accepted for PopXL's sake; it has no effect."""

    storage: TensorStorage = TensorStorage.OnChip
    replicated_tensor_sharding: ReplicatedTensorSharding = ReplicatedTensorSharding.Off

"""The names of `popart` that PopXL programs use."""

import logging
from collections.abc import Mapping
from enum import Enum
from typing import Any, Self

import replicasim
from replicasim import errors
from replicasim._ir import locations
from replicasim.compat import _missing, _nested_options

# This makes it a package, so that `import popart.X` gets an explanation too.
__path__: list[str] = []
__getattr__ = _missing.refusing("popart")

popart_exception = errors.ProgramError
popart_runtime_error = errors.RunError
poplar_exception = errors._HardwareError
poplar_runtime_error = errors._HardwareRunError
poplar_application_runtime_error = errors.DeviceError


class popart_internal_exception(errors.ProgramError):
    """Never raised here; programs name it in `except` clauses."""


VirtualGraphMode = Enum("VirtualGraphMode", "Off Manual Auto ExecutionPhases")
CommGroupType = Enum("CommGroupType", "All Consecutive Orthogonal Ungrouped")
SyncPattern = Enum("SyncPattern", "Full SinglePipeline ReplicaAndLadder")
DeviceConnectionType = Enum("DeviceConnectionType", "Always OnDemand Never")
DeviceSelectionCriterion = Enum("DeviceSelectionCriterion", "First Random")
DataType = Enum(
    "DataType",
    "BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64 "
    "FLOAT8_143 FLOAT8_152 FLOAT16 FLOAT DOUBLE COMPLEX64 COMPLEX128",
)

ReplicatedTensorSharding = locations.ReplicatedTensorSharding
TensorStorage = locations.TensorStorage
TileSet = locations.TileSet

AccumulateOuterFragmentSchedule = _nested_options.AccumulateOuterFragmentSchedule
AccumulateOuterFragmentSettings = _nested_options.AccumulateOuterFragmentSettings
ReplicatedCollectivesSettings = _nested_options.ReplicatedCollectivesSettings

# PopART's own way to run an Ir, which PopXL programs often import without using.
InferenceSession = _missing.unusable_class("InferenceSession", "prepareDevice", "weightsFromHost")
TrainingSession = _missing.unusable_class("TrainingSession", "prepareDevice", "weightsFromHost")
AnchorReturnType = _missing.unusable_class("AnchorReturnType")
DataFlow = _missing.unusable_class("DataFlow")
PyStepIO = _missing.unusable_class("PyStepIO")
PyStepIOCallback = _missing.unusable_class("PyStepIOCallback")


def versionString() -> str:
    return f"replicasim {replicasim.__version__}"


class _Logger(logging.Logger):
    def setLevel(self, level: int | str) -> None:
        """PopART's levels, such as "TRACE" and "OFF", are not Python's, and it logs nothing."""


def getLogger(name: str = "all") -> logging.Logger:
    return _Logger(name)


class DeviceInfo:
    """This machine's CPUs. A session that is given an attached one starts attached."""

    def __init__(self, attached: bool = False) -> None:
        self.isAttached = attached

    def attach(self) -> bool:
        self.isAttached = True
        return True

    def tryAttachUntilTimeout(self) -> bool:
        return self.attach()

    def detach(self) -> None:
        self.isAttached = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.detach()


class DeviceManager:
    """Hands out a `DeviceInfo`, whatever device is asked for."""

    def createCpuDevice(self) -> DeviceInfo:
        return DeviceInfo()

    def createIpuModelDevice(self, options: Mapping[str, Any] | None = None) -> DeviceInfo:
        return DeviceInfo()

    def acquireAvailableDevice(
        self,
        numIpus: int = 1,
        tilesPerIpu: int = 0,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
        selectionCriterion: DeviceSelectionCriterion = DeviceSelectionCriterion.First,
    ) -> DeviceInfo:
        return DeviceInfo(attached=connectionType is DeviceConnectionType.Always)

    tryAcquireAvailableDevice = acquireAvailableDevice

    def setOnDemandAttachTimeout(self, attachTimeout: int) -> None:
        """Attaching never waits."""

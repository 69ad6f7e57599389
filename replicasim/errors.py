"""The exceptions that replicasim raises, besides Python's own."""

from replicasim._support.source import Source, user_line

__all__ = [
    "CorruptStateError",
    "DeviceError",
    "KernelError",
    "LaunchError",
    "ProgramError",
    "ReplicaLostError",
    "RunError",
    "UndefinedValue",
]


class ProgramError(Exception):
    """The program is not valid. PopXL calls this `popart_exception`."""

    @classmethod
    def at(cls, message: str, source: Source | None = None) -> "ProgramError":
        """An error that opens with the user's line: `source`, or else the one now running."""
        return cls(f"{source or user_line()}: {message}")


class RunError(ProgramError):
    """A run failed, and the session is still attached. PopXL calls this `popart_runtime_error`."""


class KernelError(RunError):
    """An op's kernel raised an exception on a replica."""


class _HardwareError(Exception):
    """What Poplar would raise. Programs catch it at either of these two levels."""


class _HardwareRunError(_HardwareError):
    """What Poplar would raise during a run."""


class DeviceError(_HardwareRunError):
    """A run met a value that hardware refuses, such as a float8 scale out of range."""


# No RunError, or a loop that catches those to skip a bad batch would skip every later one too.
class CorruptStateError(RuntimeError):
    """A failed run may have corrupted variables on the replicas, and they were not restored."""


class LaunchError(RuntimeError):
    """The replicas could not be started."""


class ReplicaLostError(RuntimeError):
    """A replica died or timed out, so the replicas that were started with it are gone too."""


class UndefinedValue(Exception):
    """A tensor's IPU or tile set is not known yet."""

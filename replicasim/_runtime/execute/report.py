"""What a replica has to say about a run, besides its outputs."""

import traceback
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from replicasim._program.program import Step
from replicasim._support.source import is_internal, user_line
from replicasim._support.words import replica_list
from replicasim.errors import DeviceError, KernelError, RunError

if TYPE_CHECKING:
    from replicasim._runtime.execute.recorder import Timing


@dataclass(frozen=True)
class Failure:
    kind: type[Exception]
    step: str
    cause: str
    # The frames of a user's kernel.
    frames: str = field(default="", compare=False)

    @staticmethod
    def of(error: Exception, step: Step) -> "Failure":
        if isinstance(error, RunError | DeviceError):
            return Failure(type(error), describe(step), str(error))
        frames = [
            f for f in traceback.extract_tb(error.__traceback__) if not is_internal(f.filename)
        ]
        cause = f"{type(error).__name__}: {error}"
        return Failure(KernelError, describe(step), cause, "".join(traceback.format_list(frames)))


@dataclass
class Report:
    failure: Failure | None = None
    printed: list[str] = field(default_factory=list)
    # For each output stream with slices left over, how many were stored.
    short: dict[str, int] = field(default_factory=dict)
    timing: "Timing | None" = None
    # Whether it failed before it could change anything that outlasts the run.
    harmless: bool = False


def describe(step: Step) -> str:
    return f"{step.source}: {step.op.label}"


def failure_in(reports: Sequence[Report | None]) -> Exception | None:
    """The lowest replica's failure, if there is one, naming all that share it."""
    failures = {r: report.failure for r, report in enumerate(reports) if report and report.failure}
    if not failures:
        return None
    first = failures[min(failures)]
    where = replica_list(r for r, failure in failures.items() if failure == first)
    frames = f"\n{first.frames.rstrip()}" if first.frames else ""
    return first.kind(f"{first.step} failed on {where}: {first.cause}{frames}")


def warn_user(message: str) -> None:
    """Warn at the user's own line."""
    warnings.warn_explicit(message, RuntimeWarning, *user_line())

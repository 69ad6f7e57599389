"""What a search or a sweep found."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from replicasim._cost.accelerator import Accelerator
from replicasim._cost.machine import Machine
from replicasim._reports.estimate_text import MEMORY_PARTS
from replicasim._reports.schedule import Json
from replicasim._support.words import byte_size
from replicasim.models import Plan

_MOST_MISSES = 3


@dataclass(frozen=True)
class Trial:
    """One plan, or one combination of a sweep, with the `estimate` of its compiled program.

    If there was no program, `estimate` is empty and `error` says why.
    """

    choices: dict[str, Any]
    estimate: Json = field(default_factory=dict, repr=False)
    error: str = ""
    plan: Plan | None = field(default=None, repr=False)

    @property
    def step_seconds(self) -> float:
        """The predicted time of a step."""
        return float(self.estimate["step_seconds"])

    @property
    def peak_memory_bytes(self) -> int:
        """The most that the tensors take on the fullest device."""
        return int(self.estimate["peak_memory_bytes"])

    @property
    def fits(self) -> bool:
        """Whether it has a program that fits. On CPUs, every program does."""
        return bool(self.estimate and self.estimate.get("fits", True))

    @property
    def reason(self) -> str:
        """Why it does not fit or has no program, or else nothing."""
        if self.fits or self.error:
            return self.error
        memory, roles = self.estimate["memory"], self.estimate["roles"]
        over = memory["reserved_bytes"] - memory["capacity_bytes"]
        role = f"{'Stage' if self.plan else 'Role'} {self.estimate['fullest_role']}"
        sizes = sorted((memory[f"{part}_bytes"], name) for part, name in MEMORY_PARTS.items())
        held = ", ".join(f"{name} {byte_size(size)}" for size, name in reversed(sizes) if size)
        return f"{role if roles else 'Each device'} is {byte_size(over)} short. It holds {held}."

    def _as_json(self) -> Json:
        return {"choices": self.choices, "estimate": self.estimate or None, "reason": self.reason}


@dataclass(frozen=True)
class Coverage:
    """What became of a search's plans. The four counts after `plans` add up to it."""

    plans: int
    compiled: int
    # Ruled out by a bound.
    too_large: int
    too_slow: int
    # Those that the limit left over, and a time that none of them can beat.
    undecided: int
    least_seconds: float | None
    # The least bytes and seconds of the plans that were bounded one by one, for the drawing.
    bounds: Sequence[tuple[int, float]] = field(repr=False)


@dataclass(frozen=True)
class Ranking:
    """What `search` and `sweep` return. `str` gives the text that `replicasim plan` prints.

    `trials` has all that was compiled. `command` tests the best plan of a search at toy size.
    """

    title: str
    machine: Machine | Accelerator = field(repr=False)
    trials: Sequence[Trial] = field(repr=False)
    top: int = field(repr=False)
    assumptions: Sequence[str] = field(default=(), repr=False)
    coverage: Coverage | None = field(default=None, repr=False)
    command: str | None = field(default=None, repr=False)

    @cached_property
    def _by_tokens(self) -> bool:
        """A step that takes a larger batch may be slower and yet better."""
        return all(t.estimate.get("tokens_per_second") for t in self.trials if t.estimate)

    def _cost(self, trial: Trial) -> tuple[float, int]:
        time = 1 / trial.estimate["tokens_per_second"] if self._by_tokens else trial.step_seconds
        return time, trial.peak_memory_bytes

    @property
    def ranked(self) -> list[Trial]:
        """The best that fit, by tokens a second where those are known, or else by step time."""
        return sorted((trial for trial in self.trials if trial.fits), key=self._cost)[: self.top]

    @property
    def best(self) -> Trial | None:
        """The first of `ranked`, or None if nothing fits."""
        return next(iter(self.ranked), None)

    @property
    def misses(self) -> list[Trial]:
        """Those that do not fit, the smallest first. Of a search, a few that would rank."""
        found = [trial for trial in self.trials if trial.estimate and not trial.fits]
        found.sort(key=lambda trial: trial.peak_memory_bytes)
        if self.coverage is None:
            return found
        last = self.ranked[self.top - 1 :]
        return [t for t in found if not last or self._cost(t) < self._cost(last[0])][:_MOST_MISSES]

    @property
    def failures(self) -> list[Trial]:
        """The combinations of a sweep that gave no program."""
        return [trial for trial in self.trials if trial.error]

    def as_json(self) -> Json:
        """What `replicasim plan --json` prints."""
        counts = self.coverage and {k: v for k, v in vars(self.coverage).items() if k != "bounds"}
        return {
            "ranked_by": "tokens_per_second" if self._by_tokens else "step_seconds",
            "ranked": [trial._as_json() for trial in self.ranked],
            "misses": [trial._as_json() for trial in self.misses],
            "failures": [trial._as_json() for trial in self.failures],
            "search": counts,
            "compare_command": self.command,
            "machine": self.machine.as_json(),
            "assumptions": list(self.assumptions),
        }

    def as_html(self) -> str:
        """A page that draws time against memory, and needs no other file and no network."""
        from replicasim.planning._page import render

        return render(self)

    def __str__(self) -> str:
        from replicasim.planning._text import lines

        return "\n".join(lines(self))

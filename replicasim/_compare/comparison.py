"""The outcome of a comparison, as plain data."""

import dataclasses
import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal

from replicasim._support.source import Source
from replicasim._support.words import counted, first_few, printable

Verdict = Literal["agree", "differ", "not compared"]
Status = Literal["agrees", "differs", "not compared", "left out"]


@dataclass(frozen=True)
class Difference:
    """The first place where the runs part, or the reason that they could not be compared."""

    # What kind it is, such as "scaled" or "different-data".
    code: str
    # One sentence on what is wrong, and then any that help to explain it.
    message: str
    details: tuple[str, ...] = ()
    file: str | None = None
    line: int | None = None
    step: int | None = None
    # The lines that called that one, innermost first.
    stack: tuple[str, ...] = ()

    def __str__(self) -> str:
        where = f"{Source(self.file, self.line)}: " if self.file and self.line else ""
        callers = [f"Called from {', from '.join(self.stack)}."] if self.stack else []
        return "\n  ".join([f"{where}{self.message} [{self.code}]", *callers, *self.details])


@dataclass(frozen=True)
class Result:
    """How one variable or output compares."""

    name: str
    kind: str
    status: Status
    # How its parts make the reference's, and what is wrong with it or why it was not compared.
    layout: str = ""
    how: str = ""
    # The first step in which it differs.
    step: int | None = None
    # The distance from the reference and the most that was allowed, as parts of its size.
    error: float | None = None
    tolerance: float | None = None


@dataclass(frozen=True)
class Line:
    """How the tensors that one kind of op makes on one line relate to the reference's."""

    file: str
    line: int
    op: str
    backward: bool
    relation: str
    matches: bool
    tensors: int


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` returns. It is true only if the runs agree, and prints as the command does."""

    verdict: Verdict
    replicas: int
    against: int
    steps: int = 0
    difference: Difference | None = None
    results: list[Result] = field(default_factory=list)
    # For the first step that differs, or else for the first step.
    lines: list[Line] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.verdict == "agree"

    @property
    def exit_code(self) -> int:
        """0 if the runs agree, 1 if they differ, and 2 if they could not be compared."""
        return ("agree", "differ", "not compared").index(self.verdict)

    def as_json(self) -> dict[str, Any]:
        """What `replicasim compare --json` prints."""

        def fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            return {
                k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in pairs
            }

        own = dataclasses.asdict(self, dict_factory=fields)
        return {"agree": bool(self), "summary": self.summary, **own}

    @property
    def summary(self) -> str:
        """The verdict, as a sentence."""
        runs = f"{counted(self.replicas, 'replica')} and {self.against}"
        if self.verdict == "not compared":
            return f"The runs on {runs} could not be compared."
        if self.verdict == "differ":
            step = self.difference and self.difference.step
            return f"The runs on {runs} differ{f' from step {step}' if step else ''}."
        kinds = Counter(result.kind for result in self.results if result.status == "agrees")
        compared = " and ".join(counted(count, kind) for kind, count in kinds.items())
        return f"The runs on {runs} agree over {counted(self.steps, 'step')}, in {compared}."

    def __repr__(self) -> str:
        text = [str(self.difference)] if self.difference else []
        differing = [result for result in self.results if result.status == "differs"]
        if self.verdict == "differ" and differing:
            names = [f"'{result.name}'" for result in differing]
            text.append(f"What differs in the end: {first_few(names, 6)}.")
        text += [f"note: {note}" for note in self.notes]
        return "\n".join(map(printable, "\n".join([*text, self.summary]).split("\n")))

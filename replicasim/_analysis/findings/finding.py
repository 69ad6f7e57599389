"""What a check reports."""

import linecache
import re
from dataclasses import dataclass

from replicasim._support.source import Source

NOTES = frozenset(
    {
        "redundant-collective",
        "possibly-counted-copies",
        "possibly-reduced-pieces",
        "possibly-local-statistic",
        "partial-sum",
        "python-decision",
        "possibly-diverging-variable",
    }
)

_SILENCER = re.compile(r"#\s*replicasim:\s*ignore\b\s*(?:\[(?P<codes>[^]]*)(?:]|$))?")


@dataclass(frozen=True)
class Finding:
    """A fault in how a program uses its replicas, or a note on it, at a line of the user's."""

    code: str
    # The name of the variable or tensor concerned.
    tensor: str
    file: str
    line: int
    # What is wrong, where it starts and how to fix it, a line for each.
    message: str

    @property
    def is_fault(self) -> bool:
        """False for a note, which is about cost or is only a suspicion."""
        return self.code not in NOTES

    def __str__(self) -> str:
        first, *rest = self.message.splitlines()
        return "\n  ".join([f"{Source(self.file, self.line)}: {first} [{self.code}]", *rest])


def finding(code: str, tensor: str, source: Source, *lines: str) -> Finding:
    return Finding(code, tensor, source.file, source.line, "\n".join(lines))


def is_silenced(item: Finding) -> bool:
    """Whether its line has the comment `# replicasim: ignore`, with its code or with none."""
    linecache.checkcache(item.file)
    match = _SILENCER.search(linecache.getline(item.file, item.line))
    if match is None:
        return False
    return match["codes"] is None or item.code in re.findall(r"[\w-]+", match["codes"])

"""Choices that Python made while a program was recorded, from values that may differ."""

from collections.abc import Iterator

from replicasim._analysis.findings.finding import Finding, finding
from replicasim._analysis.findings.wording import some_replicas
from replicasim._analysis.forms import Forms


def python_decisions(forms: Forms) -> Iterator[Finding]:
    """Notes, since only the side that was taken is known, and the other may be harmless."""
    equality = forms.equality
    promises = dict.fromkeys(map(equality.promise, equality.promising))
    for value in forms.ssa.all:
        if not (value.step and value.step.op.decides and value.reads):
            continue
        if broken := next((p for p in promises if not equality[value] >= p), None):
            yield finding(
                "python-decision",
                value.reads[0].name,
                value.step.source,
                "Python reads a value that may differ between "
                f"{some_replicas(broken.first_split(equality[value]))}.",
                "Only what Python did with it in the recorded step is checked.",
            )

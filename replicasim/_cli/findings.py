"""Findings on the terminal: those of `check`, and the warnings of `run`."""

import click

from replicasim._analysis.findings.finding import Finding
from replicasim._ir.ir import Ir
from replicasim._passes.pipeline import Compiled
from replicasim._reports.check import findings_of
from replicasim._runtime.launch import environment
from replicasim._support.words import counted, printable

# Warnings must not push the script's own output off the screen.
_MOST_WARNINGS = 5


class FaultWarnings:
    """A hook on new sessions that prints each fault the first time that it is found."""

    def __init__(self) -> None:
        self._seen: set[tuple[str, str, str, int]] = set()

    def __call__(self, ir: Ir, compiled: Compiled) -> None:
        if not environment.speaks():
            return
        faults = {
            (f.code, f.tensor, f.file, f.line): f for f in findings_of(compiled) if f.is_fault
        }
        new = [fault for key, fault in faults.items() if key not in self._seen]
        self._seen.update(faults)
        for fault in new[:_MOST_WARNINGS]:
            click.echo(shown(fault, "warning", "yellow"), err=True)
        if left := new[_MOST_WARNINGS:]:
            click.echo(f"`replicasim check` shows {counted(len(left), 'more fault')}.", err=True)


def shown(finding: Finding, kind: str, colour: str) -> str:
    text = "\n".join(map(printable, str(finding).split("\n")))
    return f"{click.style(kind, fg=colour, bold=True)}: {text}"

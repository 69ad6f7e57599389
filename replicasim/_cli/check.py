"""`replicasim check`, and the warnings that `run` takes from it."""

import dataclasses

import click

from replicasim._analysis.findings.finding import Finding
from replicasim._cli.exits import BadInput
from replicasim._cli.flags import equal_stream_flag, replicas_flag
from replicasim._cli.inspecting import Subject, echo_json, inspecting_command, json_flag
from replicasim._ir.ir import Ir
from replicasim._passes.pipeline import Compiled
from replicasim._reports.check import findings_of, stream_names
from replicasim._runtime.launch import environment
from replicasim._support.words import counted, printable

# Warnings must not push the script's own output off the screen.
_MOST_WARNINGS = 5


@inspecting_command
@replicas_flag
@equal_stream_flag
@json_flag
def check(subject: Subject, equal_streams: tuple[str, ...], as_json: bool) -> int:
    """Find mistakes in how MODEL.py uses its replicas, without starting one.

    A script for torchrun is run for three steps on real ranks, and then stopped.

    The exit code is 0 with no fault, 1 with a fault, and anything else if there is no verdict.
    """
    findings, replicas = _found(subject, equal_streams)
    faults = sum(finding.is_fault for finding in findings)

    if as_json:
        listed = [dataclasses.asdict(f) | {"is_fault": f.is_fault} for f in findings]
        echo_json({"replicas": replicas, "findings": listed})
    else:
        for finding in findings:
            click.echo(
                _shown(finding, *(("fault", "red") if finding.is_fault else ("note", "cyan")))
            )
        notes = f" and {counted(len(findings) - faults, 'note')}" if len(findings) > faults else ""
        verdict = counted(faults, "fault") if faults else "No faults"
        noun = "rank" if subject.is_for_torch else "replica"
        click.echo(f"{verdict}{notes} on {counted(replicas, noun)}.")
    if replicas == 1 and subject.is_for_torch:
        click.echo("hint: one rank has none to differ from. Give -n a larger count.", err=True)
    elif replicas == 1:
        click.echo(
            "hint: one replica has none to differ from. Give the Ir more, or use -n if the script "
            "calls available_replicas.",
            err=True,
        )
    return int(faults > 0)


def _found(subject: Subject, equal_streams: tuple[str, ...]) -> tuple[list[Finding], int]:
    if subject.is_for_torch:
        from replicasim._cli import recording

        with subject.printing():
            found = recording.findings(subject.script, subject.as_json)
        return found, recording.ranks_of(subject.script)
    compilation = subject.inspect()
    try:
        stream_names(compilation._ir, equal_streams)
    except ValueError as error:
        raise BadInput(f"--equal-stream: {error}") from None
    return compilation.findings(equal_streams), compilation.replicas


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
            click.echo(_shown(fault, "warning", "yellow"), err=True)
        if left := new[_MOST_WARNINGS:]:
            click.echo(f"`replicasim check` shows {counted(len(left), 'more fault')}.", err=True)


def _shown(finding: Finding, kind: str, colour: str) -> str:
    text = "\n".join(map(printable, str(finding).split("\n")))
    return f"{click.style(kind, fg=colour, bold=True)}: {text}"

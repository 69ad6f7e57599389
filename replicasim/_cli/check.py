"""`replicasim check`."""

import dataclasses

import click

from replicasim._analysis.findings.finding import Finding
from replicasim._cli.exits import as_bad_input
from replicasim._cli.findings import shown
from replicasim._cli.flags import equal_stream_flag, replicas_flag
from replicasim._cli.inspecting import Subject, echo_json, inspecting_command, json_flag
from replicasim._reports.check import stream_names
from replicasim._support.words import counted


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
                shown(finding, *(("fault", "red") if finding.is_fault else ("note", "cyan")))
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
    with as_bad_input(ValueError, worded="--equal-stream: {}".format):
        stream_names(compilation._ir, equal_streams)
    return compilation.findings(equal_streams), compilation.replicas

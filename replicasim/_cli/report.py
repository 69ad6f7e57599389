"""`replicasim report`."""

import os
import shlex
from typing import Any

import click
from click.core import ParameterSource

import replicasim
from replicasim._cli import recording
from replicasim._cli.compare import compared, comparison_flags
from replicasim._cli.estimate import chosen_machine, chosen_overlap, machine_flags
from replicasim._cli.exits import as_bad_input
from replicasim._cli.flags import equal_stream_flag, replicas_flag
from replicasim._cli.inspecting import Subject, inspecting_command
from replicasim._cli.output import OutputFile
from replicasim._support.words import byte_size, printable


@inspecting_command
@click.option("-o", "--output", required=True, metavar="FILE", help="Where to write the page.")
@replicas_flag
@machine_flags
@click.option("--tensor", metavar="NAME", help="The tensor that the page opens with.")
@equal_stream_flag
@click.option(
    "--compare", is_flag=True, help="Also run the script, and show what `replicasim compare` finds."
)
@comparison_flags
def report(
    subject: Subject,
    output: str,
    machine_name: str | None,
    kernels: str | None,
    overlap: str | None,
    no_overlap: bool,
    tokens: int | None,
    tensor: str | None,
    equal_streams: tuple[str, ...],
    compare: bool,
    **comparing: Any,
) -> None:
    """Write one HTML page on MODEL.py: its schedule, groupings, memory, findings and estimate.

    The page works offline. Without --compare no replica starts: the script runs up to its first
    Session.
    """
    # Ranks import the commands, and should not pay for Jinja2.
    from replicasim._reports.page import render

    script = subject.script
    machine = chosen_machine(machine_name, kernels=kernels, tokens=tokens)
    overlap = chosen_overlap(overlap, no_overlap, machine)
    file = OutputFile(output, inputs=filter(None, [script.path, machine_name]))
    comparison = None
    if compare:
        comparison = compared(script, session=subject.session_number, **comparing).as_json()
    elif {*map(click.get_current_context().get_parameter_source, comparing)} != {
        ParameterSource.DEFAULT
    }:
        raise click.UsageError("--against, --steps, --layout and --no-dropout need --compare.")
    compilation = recording.for_report(script) if subject.is_for_torch else subject.inspect()
    title = shlex.join([os.path.basename(script.path), *script.args])
    about, version = compilation._about(kernels, tokens), replicasim.__version__
    with as_bad_input(ValueError, worded=printable):
        page = render(
            title, version, compilation, machine, tensor, equal_streams, about, overlap, comparison
        )
    content = page.encode(errors="backslashreplace")
    file.write([content])
    click.echo(f"Wrote {printable(output)} ({byte_size(len(content))}).")


_parse_args = report.parse_args


def _parse_with_output_anywhere(ctx: click.Context, args: list[str]) -> list[str]:
    """`-o` is required, so the first one belongs to the command even after the script's name."""
    for index, word in enumerate(args):
        if word.startswith(("-o", "--output=")) or word == "--output":
            end = index + (2 if word in ("-o", "--output") else 1)
            if end <= len(args):
                args = [*args[index:end], *args[:index], *args[end:]]
            break
    return _parse_args(ctx, args)


report.parse_args = _parse_with_output_anywhere  # type: ignore[method-assign]

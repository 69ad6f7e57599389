"""`replicasim compare`."""

from typing import Any

import click

import replicasim
from replicasim._cli.exits import as_bad_input, refusing_hard_exits
from replicasim._cli.flags import replicas_option, stacked
from replicasim._cli.inspecting import echo_json, json_flag, stdout_to_stderr
from replicasim._cli.numbers import Count
from replicasim._cli.script import Script, script_arguments, script_command
from replicasim._compare.comparison import Comparison
from replicasim._compare.judge.layouts import Declared
from replicasim._runtime.launch import start
from replicasim._support import script_context

comparison_flags = stacked(
    click.option(
        "--against",
        type=Count(),
        default=1,
        metavar="M",
        help="The reference's replica count.  [default: 1]",
    ),
    click.option(
        "--steps",
        type=Count(),
        default=3,
        metavar="K",
        help="How many steps to compare.  [default: 3]",
    ),
    click.option(
        "--layout",
        "layouts",
        multiple=True,
        metavar="NAME=HOW",
        help="How a variable's or a stream's parts make the whole: equal, axis:A, axis:A:BLOCKS, "
        "sum, mean, any or ignore. May be repeated.",
    ),
    click.option(
        "--dropout/--no-dropout",
        default=True,
        help="Compare with dropout on or off.  [default: on]",
    ),
)


@script_command
@replicas_option("The replica count to compare with the reference.")
@comparison_flags
@click.option(
    "--session",
    type=Count(),
    metavar="K",
    help="Compare only the Kth Session.  [default: all, up to the one that trains]",
)
@json_flag
@script_arguments
def compare(
    model: str, args: tuple[str, ...], replicas: int | None, as_json: bool, **flags: Any
) -> int:
    """Run MODEL.py on N replicas and on one, and name the first line where they differ.

    A PopXL script must take its count from replicasim.available_replicas(). A script for torchrun
    runs as it is. The exit code is 0 if the runs agree, 1 if they differ, and 2 if they could not
    be compared.
    """
    script = Script("compare", model, args, replicas, {})

    def report() -> int:
        script.hint_at_misplaced_flags()
        comparison = compared(script, **flags)
        if as_json:
            echo_json(comparison.as_json())
        else:
            click.echo(comparison)
        return comparison.exit_code

    return start.host_job(report)


def compared(script: Script, layouts: tuple[str, ...], **flags: Any) -> Comparison:
    """The comparison that `comparison_flags` ask for."""
    replicas = script.replicas or script_context.current().replicas
    if replicas is None:
        raise click.UsageError("Give the replica count to compare, such as -n 4.")
    if malformed := [layout for layout in layouts if "=" not in layout]:
        raise click.UsageError(f"--layout takes NAME=HOW, such as w=axis:0, not {malformed[0]!r}.")
    declared = {
        name.strip(): how for name, _, how in (layout.rpartition("=") for layout in layouts)
    }
    if replicas == flags["against"]:
        raise click.UsageError(f"-n and --against are both {replicas}. Give two counts.")
    if script.is_for_torch() and flags.get("session"):
        raise click.UsageError(f"{script.path} is a PyTorch script, so --session does not apply.")
    script.read()
    with as_bad_input(ValueError):
        for how in declared.values():
            Declared.parse(how)
    with stdout_to_stderr(), refusing_hard_exits():
        return replicasim.compare(
            script.path, script.args, replicas=replicas, layouts=declared, **flags
        )

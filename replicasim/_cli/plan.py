"""`replicasim plan`."""

import os
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import replace
from functools import partial
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, Any

import click

from replicasim._cli.estimate import chosen_machine, chosen_overlap, overlap_flags
from replicasim._cli.exits import BadInput
from replicasim._cli.inspecting import Subject, echo_json, json_flag
from replicasim._cli.numbers import Count
from replicasim._cli.output import OutputFile
from replicasim._cli.plan_flags import flag_of, pin_flags, script_words, varied
from replicasim._cli.script import Script, show_users_traceback
from replicasim._reports.compilation import Compilation
from replicasim._support.words import printable

if TYPE_CHECKING:
    from replicasim.planning import Ranking


class _Plan(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """What follows a script goes to it, as in other commands, unless `--vary` is among it."""
        script = next((at for at, word in enumerate(args) if word.endswith(".py")), -1)
        varies = [at for at, word in enumerate(args) if word.partition("=")[0] == "--vary"]
        ctx.allow_interspersed_args = not varies or varies[-1] > script
        return super().parse_args(ctx, args)


@click.command(cls=_Plan)
@click.argument("source", metavar="MODEL")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
@click.option(
    "--machine",
    "machine_name",
    required=True,
    metavar="NAME|FILE",
    help="An accelerator, such as h100 or a100-80gb, or a machine file.",
)
@click.option(
    "-n", "--devices", "--replicas", type=Count(2**20), metavar="N", help="The number of devices."
)
@click.option(
    "--global-batch", "--batch", type=Count(), metavar="N", help="The sequences in one step."
)
@click.option("--seq", type=Count(), metavar="N", help="The tokens in one sequence.")
@click.option(
    "--vary",
    multiple=True,
    metavar="NAME=A,B,C",
    help="Give the script --NAME with each value. NAME alone tries a flag off and on. "
    "May be repeated.",
)
@click.option(
    "--top", type=Count(), metavar="N", help="How many to rank.  [default: 5 plans, or all runs]"
)
@click.option(
    "--limit",
    type=Count(),
    metavar="N",
    help="The most plans to compile.  [default: 10 to 48, by the model's depth]",
)
@click.option("-j", "--jobs", type=Count(256), metavar="N", help="Processes.  [default: up to 4]")
@click.option("-o", "--output", metavar="FILE", help="Draw time against memory on this web page.")
@json_flag
@overlap_flags
@pin_flags
def plan(
    source: str,
    args: tuple[str, ...],
    machine_name: str,
    vary: tuple[str, ...],
    output: str | None,
    as_json: bool,
    no_overlap: bool,
    **flags: Any,
) -> int:
    """Rank the plans for training MODEL that fit, and say why the near misses do not.

    MODEL is a config.json, a folder that has one, or a name on the Hugging Face hub. Each flag
    from --tp on pins a choice, to one value or to several. With --vary, MODEL is a script, and
    its own arguments are ranked. The exit code is 1 if nothing fits.

    \b
      replicasim plan config.json --machine h100 -n 512 --batch 512 --seq 8192
      replicasim plan config.json --machine h100 -n 64 --batch 128 --seq 4096 --tp 4,8 --zero 1
      replicasim plan --machine h100 -n 8 --vary tp=1,2,4 --vary zero=1,3 model.py
    """
    flags["machine"] = chosen_machine(machine_name)
    flags["overlap"] = chosen_overlap(flags["overlap"], no_overlap, flags["machine"])
    given = {name: value for name, value in flags.items() if value is not None}
    file = None if output is None else OutputFile(output, inputs=[source, machine_name])
    with _progress() as given["progress"]:
        try:
            ranking = _sweep(source, args, vary, given) if vary else _search(source, args, given)
        except ValueError as error:
            raise BadInput("\n".join(map(printable, str(error).splitlines()))) from None

    if as_json:
        echo_json(ranking.as_json())
    else:
        click.echo(ranking)
    if len(ranking.failures) == len(ranking.trials):
        raise BadInput("No combination gave a program.")
    if file and output:
        file.write([ranking.as_html().encode(errors="backslashreplace")])
        click.echo(f"Wrote {printable(output)}.", err=True)
    return 0 if ranking.best else 1


def _search(source: str, args: tuple[str, ...], given: dict[str, Any]) -> "Ranking":
    # Ranks import the commands, and should not pay for the models.
    from replicasim import planning

    if source.endswith(".py"):
        raise click.UsageError("To rank a script's settings, name them with --vary NAME=a,b,c.")
    if args:
        raise click.UsageError(f"There is one model to plan for, but {args[0]!r} follows it.")
    if missing := [name for name in ("devices", "global_batch", "seq") if name not in given]:
        raise click.UsageError(f"A search needs {' and '.join(map(flag_of, missing))}.")
    ranking = planning.search(source, **given)
    return replace(ranking, title=f"{source}: {ranking.title}")


def _sweep(
    path: str, args: tuple[str, ...], vary: tuple[str, ...], given: dict[str, Any]
) -> "Ranking":
    from replicasim import planning

    script = Script("plan", path, args, given.pop("devices", None), {})
    if path.endswith(".json") or os.path.isdir(path):
        raise click.UsageError("--vary is for scripts. For a model, list values, as in --tp 4,8.")
    script.read()
    if script.is_for_torch():
        raise BadInput(f"{path} is a PyTorch script, which this command does not take.")
    if kernels := given.pop("kernels", None):
        if kernels[1:]:
            raise click.UsageError("A script is priced with one kind of --kernels.")
        given["kernels"] = kernels[0]
    if strays := given.keys() - {"machine", "top", "kernels", "overlap", "jobs", "progress"}:
        raise click.UsageError(
            f"{flag_of(min(strays))} is for a search of the built-in transformer. To give it to "
            f"the script, put it after {path}, and the options of `replicasim plan` before."
        )
    ranking = planning.sweep(partial(_compiled, script), vary=varied(vary), **given)
    title = shlex.join([os.path.basename(path), *args])
    return replace(ranking, title=f"{title}: {ranking.title}")


def _compiled(script: Script, /, **choices: str | bool) -> Compilation:
    """The script's program. If it gives none, the error has the last line that it printed."""
    sys.excepthook = show_users_traceback
    subject = Subject(script, None, as_json=True)
    with TemporaryFile("w+", errors="replace") as printed, open(os.devnull, "w") as nowhere:
        try:
            with redirect_stdout(nowhere), redirect_stderr(printed):
                return subject.inspect_with(args=[*script.args, *script_words(choices)])
        except BadInput as error:
            printed.seek(0)
            lines = [line.strip() for line in printed if line[:1].strip()]
            has_failed = lines and "exit code" in error.message
            raise ValueError(lines[-1] if has_failed else error.message) from None


@contextmanager
def _progress() -> Iterator[Callable[[str, int, int], None]]:
    """A bar on a terminal, and otherwise a line at each change, on standard error."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    # By the stream itself, since a script that runs in this process has its own for a while.
    console, said = Console(file=sys.stderr), set()
    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("Listing plans", total=None)

        def tell(what: str, done: int, most: int) -> None:
            bar.update(task, description=what, completed=done, total=most)
            if not console.is_terminal and done and (what, done) not in said:
                said.add((what, done))
                click.echo(f"{what}: {done:,} of at most {most:,}", err=True)

        yield tell

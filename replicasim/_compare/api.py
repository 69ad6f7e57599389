"""Running a script at two replica counts, and comparing its sessions."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral

from replicasim import compat
from replicasim._compare.capture import NotComparable
from replicasim._compare.comparison import Comparison, Difference
from replicasim._compare.judge.layouts import Declared, check_names
from replicasim._compare.judge.verdict import judge
from replicasim._compare.pytorch.runs import compare_ranks
from replicasim._compare.sessions.journal import Journal, ScriptRun, observe
from replicasim._compare.sessions.replay import capture
from replicasim._support import script_context
from replicasim._support.scripts import afresh, run_as_main
from replicasim._support.source import Source
from replicasim._support.torch_scripts import is_torch_script
from replicasim._support.words import counted
from replicasim.errors import LaunchError


def compare(
    script: str | os.PathLike[str] | Callable[..., object],
    args: Sequence[object] = (),
    *,
    replicas: int,
    against: int = 1,
    steps: int = 3,
    layouts: Mapping[str, str] | None = None,
    dropout: bool = True,
    session: int | None = None,
) -> Comparison:
    """Run a script, or call a function, at two replica counts, and say where the runs first part.

    A PopXL script must take its count from `available_replicas()`, and a step is one `Session.run`.
    A script for `torchrun` runs as it is, and a step ends at its optimiser's. `layouts` says, by
    name, how the parts of a variable or an output make the whole, where that cannot be worked out.
    The result is true only if the runs agree, so a test is `assert compare(...)`.
    """
    counts = {"replicas": replicas, "against": against, "steps": steps, "session": session or 1}
    for name, count in counts.items():
        if not isinstance(count, Integral) or count < 1:
            raise ValueError(f"{name} must be a whole number of at least 1, not {count!r}.")
    if replicas == against:
        raise ValueError(f"Both runs would have {counted(replicas, 'replica')}. Give two counts.")
    if isinstance(args, str):
        raise TypeError(f"args must be a list of arguments, such as {args.split()!r}.")
    declared = {name: Declared.parse(text) for name, text in (layouts or {}).items()}
    if script_context.current().instance:
        raise LaunchError("compare cannot run on every rank of a job. Run it without a launcher.")
    start: Callable[[], object]
    is_for_torch, words = False, list(map(str, args))
    if callable(script):
        start = partial(script, *args)
    else:
        with open(script, "rb") as file:
            path, source = os.fspath(script), file.read()
        is_for_torch = is_torch_script(path, source)
        start = partial(_run_file, path, source, words)
    if is_for_torch and session:
        raise ValueError(f"{path} is a PyTorch script, so it has no Session to choose.")
    try:
        if is_for_torch:
            return compare_ranks(path, words, (against, replicas), steps, declared)
        runs = [observe(start, count, steps, session) for count in (against, replicas)]
        _check_names(declared, runs)
        found = _compare_sessions(runs[0], runs[1], declared, dropout, session)
    except (NotComparable, LaunchError) as reason:
        message, *details = str(reason).split("\n")
        return Comparison(
            "not compared", replicas, against, 0, Difference("not-run", message, tuple(details))
        )
    return found if dropout else replace(found, notes=[*found.notes, "Dropout was off."])


def _run_file(path: str, source: bytes, args: Sequence[str]) -> None:
    compat.install()
    main, argv = sys.modules["__main__"], sys.argv
    try:
        with afresh():
            run_as_main(path, source, args)
    finally:
        sys.modules["__main__"], sys.argv = main, argv


def _check_names(declared: Mapping[str, Declared], runs: Sequence[ScriptRun]) -> None:
    programs = [journal.compiled.program for run in runs for journal in run.journals]
    names = {
        slot.name
        for p in programs
        for slots in (p.variables, p.inputs, p.outputs)
        for slot in slots
    }
    if programs:
        check_names(declared, names)


def _check_counts_differ(reference: ScriptRun, subject: ScriptRun) -> None:
    def used(run: ScriptRun) -> list[tuple[int, Source]]:
        ran = {id(journal.ir) for journal in run.journals if journal.steps}
        return [(ir.replication_factor, at) for ir, at in run.irs if not ran or id(ir) in ran]

    theirs, ours = used(reference), used(subject)
    if ours and [count for count, _ in ours] == [count for count, _ in theirs]:
        count, source = ours[-1]
        raise NotComparable(
            f"The Ir at {source} ignores available_replicas(): it has {counted(count, 'replica')} "
            "in both runs.\n"
            "Write Ir(replication=replicasim.available_replicas()) there.\n"
            "Work out each replica's share of the batch and the weights from that count, so that "
            "the whole is the same at any count."
        )


def _pairs(
    reference: ScriptRun, subject: ScriptRun, session: int | None
) -> Iterator[tuple[Journal, Journal]]:
    _check_counts_differ(reference, subject)
    theirs, ours = ([j for j in run.journals if j.steps] for run in (reference, subject))
    if not (theirs and ours):
        which = f"Session {session}" if session else "a Session"
        raise NotComparable(
            f"The script never runs {which}, so there is no step to compare.\n"
            "Call session.run() inside `with replicasim.Session(ir) as session:`. "
            "`replicasim check` needs no run."
        )
    if len(theirs) != len(ours):
        raise NotComparable(
            f"The script runs {counted(len(theirs), 'Session')} at one count and {len(ours)} at "
            "the other. Choose one with --session."
        )
    pairs = zip(theirs, ours, strict=True)
    return ((a, b) for a, b in pairs if a.compiled.program.replicas != b.compiled.program.replicas)


def _compare_sessions(
    reference: ScriptRun,
    subject: ScriptRun,
    declared: Mapping[str, Declared],
    dropout: bool,
    session: int | None,
) -> Comparison:
    """The first comparison that does not pass, or else all of them as one."""
    passed: list[Comparison] = []
    notes, has_trained = [], False
    for theirs, ours in _pairs(reference, subject, session):
        steps = min(len(theirs.steps), len(ours.steps))
        captures = capture(theirs, ours, steps, dropout), capture(ours, theirs, steps, dropout)
        captures[0].printed, captures[1].printed = reference.printed, subject.printed
        found = judge(*captures, declared)
        which = f"Session {ours.number} ({ours.source})"
        if found and len(theirs.steps) != len(ours.steps):
            counts = (
                f"{counted(len(theirs.steps), 'time')} at one count and {len(ours.steps)} at the "
                "other"
            )
            raise NotComparable(
                f"{which} runs {counts}. To compare only the first steps, pass --steps {steps}."
            )
        if has_trained and found.difference and found.difference.code == "different-data":
            notes.append(
                f"{which} was not compared: it starts from earlier results, which rounding has "
                "moved."
            )
        elif not found:
            return replace(
                found, notes=[*found.notes, *[f"This is in {which}."] * (ours.number > 1)]
            )
        else:
            passed.append(found)
        if ours.is_cut_short and not session:
            notes.append(
                f"The script was stopped in {which}. If it makes a later one, compare that with "
                f"--session {ours.number + 1}."
            )
        has_trained |= ours.trains
    return replace(
        max(passed, key=lambda one: one.steps),
        results=[result for one in passed for result in one.results],
        notes=[*(note for one in passed for note in one.notes), *notes],
    )

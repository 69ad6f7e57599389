"""Refits the accelerators' constants, and prints the tables of docs/accuracy.md."""

import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import click
import msgspec

from benchmarks.published.collectives import LARGE_BYTES, read_calls
from benchmarks.published.regression import Free, Measurement, fit
from benchmarks.published.runs import Run, for_each, jobs_option, read_runs
from replicasim._cost import accelerator
from replicasim._cost.accelerator import Constants

FITTED = Path(accelerator.__file__).with_name("fitted.json")
NETWORK = (
    Free("collective_launch_seconds", 0.3, 0.3),
    Free("network_start_seconds", 1),
    Free("intra_node_hop_seconds", 0.5, 0.15),
    # Only six rows have more than two nodes, too few to tell a hop from the start.
    Free("inter_node_hop_seconds", 0.15),
    Free("bulk_latency_factor", 0.5),
    Free("low_latency_rate_share", 0.5),
    Free("intra_node_efficiency", 0.2, 0.05),
    Free("inter_node_efficiency", 0.1),
    Free("switch_reduction_efficiency", 0.2),
)
COMPUTE = (
    Free("matmul_efficiency", 0.1, 0.05),
    Free("attention_efficiency", 0.3, 0.2),
    Free("memory_efficiency", 0.1),
    Free("launch_seconds", 0.5),
    Free("overlap_slowdown", 0.5),
)
MEMORY = (Free("allocator_overhead", 0.5),)

Fitter = Callable[[Sequence[Measurement]], Constants]


def collective_times() -> list[Measurement]:
    """Small calls count for less, since they take little of a step and depend on the software."""
    return [
        Measurement(
            f"{call.row.text('machine')}, {call.row.text('collective')} of {call.nbytes} bytes",
            call.row.text("source"),
            call.machine,
            float(call.row.text("time_us")) * 1e-6,
            call.seconds,
            weight=1 if call.nbytes >= LARGE_BYTES else 0.25,
        )
        for call in read_calls()
    ]


def measurements_of(runs: Sequence[Run], column: str) -> list[Measurement]:
    return [
        Measurement(run.row.text("id"), run.row.text("source"), run.machine, figure, predict)
        for run in runs
        if (figure := run.row.number(column))
        for predict in [getattr(run, column)]
    ]


def reserved_too(runs: Sequence[Run]) -> list[Measurement]:
    """Where a source gives both kinds of memory, the second is only in its `reported` text."""
    return [
        Measurement(name, source, run.machine, float(found[1]) * 2**30, run.reserved_bytes)
        for run in runs
        if (found := re.search(r"([\d.]+) GiB reserved", run.row.text("reported")))
        for name, source in [(run.row.text("id"), run.row.text("source"))]
    ]


def fit_network(calls: Sequence[Measurement]) -> Constants:
    return fit(calls, NETWORK, Constants(), rounds=10)


def errors_by_source(
    measurements: Sequence[Measurement], fitter: Fitter, counted: Callable[[Measurement], bool]
) -> Iterator[str]:
    """A Markdown table of errors with all sources in the fit, and with each one left out."""
    sources = dict.fromkeys(m.source for m in measurements)
    whole = fitter(measurements)
    without = {s: fitter([m for m in measurements if m.source != s]) for s in sources}
    yield "| Source | Rows | Mean error | Worst | Mean error, left out | Worst, left out |"
    yield "| --- | --- | --- | --- | --- | --- |"
    for source in (*sources, "All"):
        own = [m for m in measurements if source in (m.source, "All") and counted(m)]
        cells = [source, str(len(own))]
        for errors in [m.error(whole) for m in own], [m.error(without[m.source]) for m in own]:
            cells += [f"{statistics.fmean(map(abs, errors)):.1%}", f"{max(errors, key=abs):+.1%}"]
        yield f"| {' | '.join(cells)} |"


def refit(runs: Sequence[Run]) -> Constants:
    """The network first, since the runs' times rest on it."""

    def show(title: str, lines: Iterator[str]) -> None:
        click.echo("\n".join([f"## {title}", "", *lines, ""]))

    calls = collective_times()
    network = fit_network(calls)
    for title, weight in ("1 MiB and more", 1), ("less than 1 MiB", 0.25):
        sized = errors_by_source(calls, fit_network, lambda m, weight=weight: m.weight == weight)
        show(f"Collectives of {title}", sized)

    def fit_compute(times: Sequence[Measurement]) -> Constants:
        return fit(times, COMPUTE, network, rounds=1)

    times = measurements_of(runs, "step_seconds")
    compute = fit_compute(times)
    show("Step time", errors_by_source(times, fit_compute, lambda _: True))

    def fit_memory(peaks: Sequence[Measurement]) -> Constants:
        return fit(peaks, MEMORY, compute, rounds=10)

    peaks = measurements_of(runs, "peak_memory_bytes")
    both = peaks + reserved_too(runs)
    show("Memory", errors_by_source(both, fit_memory, lambda m: m in peaks))
    return fit_memory(both)


@click.command(help=__doc__)
@click.option("--dry-run", is_flag=True, help=f"Leave {FITTED.name} as it is.")
@jobs_option
def main(dry_run: bool, jobs: int | None) -> None:
    runs = for_each(Run, read_runs(), jobs)
    text = msgspec.json.format(msgspec.json.encode(refit(runs))).decode()
    click.echo(text)
    if not dry_run:
        FITTED.write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()

"""Predicts each row of a table of training runs, from its configuration columns alone."""

import json
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from benchmarks.published.runs import RUNS, Prediction, Run, for_each, jobs_option, read_runs
from benchmarks.published.table import Row, TableError
from replicasim._reports.tables import table
from replicasim._support.words import byte_size, counted, duration

_FIGURES = {"step_seconds": ("step", duration), "peak_memory_bytes": ("memory", byte_size)}


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print a list with an object for each row.")
@jobs_option
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path), default=RUNS)
def main(as_json: bool, jobs: int | None, file: Path) -> None:
    """Predict the step time and peak memory of each row of FILE, by default the published runs.

    A row that cannot be predicted is named and gets no figures, and the exit code is then 1.
    """
    try:
        rows = read_runs(file)
    except TableError as error:
        raise click.ClickException(f"Cannot use {str(file)!r}: {error}") from None
    predictions = []
    for row, (found, remarks) in zip(rows, for_each(_predicted, rows, jobs), strict=True):
        predictions.append(found)
        for remark in remarks:
            _tell(row, remark)
    if as_json:
        listed = [
            {"id": row.text("id")} | (found._asdict() if found else dict.fromkeys(_FIGURES))
            for row, found in zip(rows, predictions, strict=True)
        ]
        click.echo(json.dumps(listed, indent=2))
    else:
        click.echo("\n".join(_compared(rows, predictions)))
    if None in predictions:
        raise SystemExit(1)


def _tell(row: Row, remark: str) -> None:
    click.echo(f"line {row.line} ({row.text('id')}): {remark}", err=True)


def _predicted(row: Row) -> tuple[Prediction | None, list[str]]:
    """The figures, and what to say about them. Whatever stops one row must not stop the others."""
    if row.fault:
        return None, [f"No prediction: {row.fault}"]
    try:
        run = Run(row)
        return run.predict(), run.configuration.remarks
    except Exception as error:
        return None, [f"No prediction: {error if isinstance(error, ValueError) else repr(error)}"]


def _measured(row: Row, column: str) -> float | None:
    try:
        return None if row.fault else row.number(column)
    except TableError as error:
        _tell(row, str(error))
        return None


def _compared(rows: Sequence[Row], predictions: Sequence[Prediction | None]) -> Iterator[str]:
    lines = [["run", "step", "measured", "error", "memory", "measured", "error"]]
    errors: dict[str, list[float]] = {column: [] for column in _FIGURES}
    for row, found in zip(rows, predictions, strict=True):
        lines.append(cells := [row.text("id")])
        for column, (_, shown) in _FIGURES.items():
            predicted, measured = found and getattr(found, column), _measured(row, column)
            cells += [shown(figure) if figure else "" for figure in (predicted, measured)]
            if predicted and measured:
                errors[column].append(predicted / measured - 1)
            cells.append(f"{errors[column][-1]:+.1%}" if predicted and measured else "")
    yield from table(lines, "<>>>>>>")
    for column, (name, _) in _FIGURES.items():
        if errors[column]:
            mean, runs = statistics.fmean(map(abs, errors[column])), len(errors[column])
            yield f"The mean error of the {name} is {mean:.1%}, over {counted(runs, 'run')}."


if __name__ == "__main__":
    main()

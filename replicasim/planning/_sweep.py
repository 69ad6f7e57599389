"""Ranking any program over all combinations of its own settings."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import product
from typing import Any

from replicasim._cost.accelerator import Accelerator
from replicasim._cost.machine import Machine, load
from replicasim._cost.simulation import overlap_named
from replicasim._ir.ir import Ir
from replicasim._reports.compilation import Compilation, compile
from replicasim._reports.estimate import assumptions, estimate
from replicasim._reports.forecast import Forecast
from replicasim._support.words import counted
from replicasim.models._errors import check_counts
from replicasim.planning._ranking import Ranking, Trial
from replicasim.planning._workers import Progress, Workers

MOST_COMBINATIONS = 4096


def sweep(
    build: Callable[..., Ir | Compilation],
    machine: Machine | Accelerator | str | os.PathLike[str],
    vary: Mapping[str, Iterable[Any]],
    *,
    top: int | None = None,
    kernels: str | None = None,
    overlap: bool | str = True,
    tokens: int | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Ranking:
    """Call `build` with each combination of the values in `vary` as keywords, and rank the results.

    A combination for which it raises is listed with the error. The other arguments are those of
    `search` and of `Compilation.estimate`.
    """
    values = {name: [v] if isinstance(v, str) else list(v) for name, v in vary.items()}
    count = math.prod(map(len, values.values()))
    if not count:
        raise ValueError(f"{min(values, key=lambda name: len(values[name]))} has no values.")
    if count > MOST_COMBINATIONS:
        raise ValueError(f"There are {count:,} combinations. The limit is {MOST_COMBINATIONS:,}.")
    check_counts(ValueError, 1, top=(top := count if top is None else top))
    machine = machine if isinstance(machine, Machine | Accelerator) else load(machine)
    overlap, workers = overlap_named(overlap), Workers(jobs, progress)

    combinations = [dict(zip(values, each, strict=True)) for each in product(*values.values())]
    trials: list[Trial] = []
    said: dict[str, None] = {}
    workers.tell("Compiling programs", 0, count)
    attempt = partial(_attempt, build, machine, kernels, overlap, tokens)
    for trial, sentences in workers.map(attempt, combinations):
        trials.append(trial)
        said |= dict.fromkeys(sentences)
        workers.tell("Compiling programs", len(trials), count)
    where = machine.label if isinstance(machine, Accelerator) else "CPUs"
    title = f"{counted(count, 'combination')} on {where}"
    return Ranking(title, machine, tuple(trials), top, list(said))


def _attempt(
    build: Callable[..., Ir | Compilation],
    machine: Machine | Accelerator,
    kernels: str | None,
    overlap: str,
    tokens: int | None,
    choices: dict[str, Any],
) -> tuple[Trial, list[str]]:
    """The trial, and what its estimate assumes."""
    try:
        built = build(**choices)
        compilation = built if isinstance(built, Compilation) else compile(built)
    except Exception as error:
        return Trial(choices, error=str(error) or type(error).__name__), []
    about, program = compilation._about(kernels, tokens), compilation._program
    if isinstance(machine, Accelerator):
        figures = Forecast(program, machine, about, overlap).figures()
    else:
        figures = estimate(compilation._compiled, machine, about, overlap)
    return Trial(choices, figures), assumptions(
        machine, bool(program.roles), about.kernels, overlap
    )

"""A ranking as a page."""

import math
from typing import TYPE_CHECKING

import replicasim
from replicasim._cost.accelerator import Accelerator
from replicasim._reports.page.frame import framed
from replicasim._reports.schedule import Json
from replicasim._support.words import byte_size, duration
from replicasim.planning._text import Layout, coverage_text, listed

if TYPE_CHECKING:
    from replicasim.planning._ranking import Ranking, Trial

# Bounds that differ by less than this share are drawn as one dot.
_GRAIN = 0.004


def render(ranking: "Ranking") -> str:
    layout, ranked, machine = Layout(ranking), ranking.ranked, ranking.machine
    shown = ranked + ranking.misses
    others = [t for t in ranking.trials if t.estimate and not any(t is s for s in shown)]

    def point(place: int, trial: "Trial") -> Json:
        figures = f"{duration(trial.step_seconds)} a step, {byte_size(trial.peak_memory_bytes)}"
        return {
            "bytes": trial.peak_memory_bytes,
            "seconds": trial.step_seconds,
            "fits": trial.fits,
            "rank": place + 1 if place < len(ranked) else None,
            "lines": [layout.describe(trial), figures, *filter(None, [trial.reason])],
        }

    bounds = ranking.coverage.bounds if ranking.coverage else ()
    dots = {tuple(round(math.log1p(x * 1e9) / _GRAIN) for x in pair): pair for pair in bounds}
    room = None
    if isinstance(machine, Accelerator):
        room = machine.usable_memory_bytes / (1 + machine.allocator_overhead)
    data = {
        "points": [point(place, trial) for place, trial in enumerate(shown + others)],
        "bounds": [(nbytes, float(f"{seconds:.4g}")) for nbytes, seconds in dots.values()],
        "room": room,
    }
    return framed(
        "plans.html",
        ("common", "plans"),
        title=ranking.title,
        version=replicasim.__version__,
        data=data,
        ranking=ranking,
        layout=layout,
        shown=shown,
        common=listed(layout.common),
        coverage=coverage_text(ranking),
    )

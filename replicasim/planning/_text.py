"""A ranking in words and tables, for the terminal and for the page."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from replicasim._reports.tables import table
from replicasim._support.words import byte_size, counted, duration, printable

if TYPE_CHECKING:
    from replicasim.planning._ranking import Coverage, Ranking, Trial

_WIDTH = 100
_SHORT = {"virtual_stages": "virtual", "micro_batch": "micro", "sequence_parallel": "sp"}
# A plan's choices that are shown even if all rows agree, in the order of the columns.
_ALWAYS = ("tp", "cp", "pp", "dp", "virtual_stages", "micro_batch", "zero", "recompute")


class Layout:
    """The columns of a ranking's table."""

    def __init__(self, ranking: "Ranking") -> None:
        rows = ranking.ranked + ranking.misses
        first = (rows or ranking.trials)[0]
        self._of_plans = first.plan is not None
        self.names = list(first.choices)
        if self._of_plans:
            varied = (n for n in self.names if len({row.choices[n] for row in rows}) > 1)
            self.names = list(dict.fromkeys([*_ALWAYS, *varied]))
        self.common = {k: v for k, v in first.choices.items() if k not in self.names}
        self._figures = [name for name, cell in _figures(first).items() if cell]

    @property
    def header(self) -> list[str]:
        return [_SHORT.get(n, n) if self._of_plans else n for n in self.names] + self._figures

    def cells(self, trial: "Trial") -> list[str]:
        figures = _figures(trial)
        choices = [_shown(trial.choices[name]) for name in self.names]
        return choices + [figures[name] or "-" for name in self._figures]

    def describe(self, trial: "Trial") -> str:
        return listed({name: trial.choices[name] for name in self.names})


def listed(choices: dict[str, Any]) -> str:
    return ", ".join(f"{k}={_shown(v)}" for k, v in choices.items() if v is not None)


def _shown(value: object) -> str:
    return ("yes" if value else "no") if isinstance(value, bool) else str(value)


def _figures(trial: "Trial") -> dict[str, str]:
    """A cell is empty if the figure is not known."""
    if not (estimate := trial.estimate):
        return {}
    tokens, mfu = estimate.get("tokens_per_second"), estimate.get("model_utilization")
    step = trial.step_seconds

    def share(key: str) -> str:
        return f"{estimate[key] / step:.0%}" if step and key in estimate else ""

    return {
        "step": duration(step),
        "tokens/s": f"{tokens:,.0f}" if tokens else "",
        "MFU": f"{mfu:.1%}" if mfu else "",
        "exposed": share("communication_seconds"),
        "bubble": share("bubble_seconds"),
        "memory": byte_size(trial.peak_memory_bytes),
    }


def coverage_text(ranking: "Ranking") -> str:
    if (counts := ranking.coverage) is None:
        return ""
    return (
        f"Of {counted(counts.plans, 'plan')}, the search compiled {counts.compiled:,}. "
        f"Bounds ruled out {counts.too_large:,} as too large and {counts.too_slow:,} as too slow. "
        + _undecided(counts, ranking.best)
    ).strip()


def _undecided(counts: "Coverage", best: "Trial | None") -> str:
    if counts.least_seconds is None:
        return "No other plan belongs in this ranking." if best else ""
    left = f"The limit left {counts.undecided:,} undecided"
    if best is None:
        return f"{left}, and one of those may fit. Raise it with --limit."
    if counts.least_seconds >= best.step_seconds:
        return f"{left}, and none of those can beat the first."
    gain = 1 - counts.least_seconds / best.step_seconds
    return f"{left}. They look slower, and none can take more than {gain:.1%} off the best time."


def lines(ranking: "Ranking") -> Iterator[str]:
    layout, ranked, misses = Layout(ranking), ranking.ranked, ranking.misses
    yield f"{printable(ranking.title)}{':' if ranked else '. Nothing fits.' if misses else '.'}"
    labels = [*map(str, range(1, len(ranked) + 1)), *("x" for _ in misses)]
    rows = [[label, *layout.cells(t)] for label, t in zip(labels, ranked + misses, strict=True)]
    header, *body = table([["", *layout.header], *rows], ">" * (1 + len(layout.header)))
    if ranked:
        yield from ["", header, *body[: len(ranked)]]
    if misses:
        yield from ["", "These do not fit:", *[header] * (not ranked)]
        for line, trial in zip(body[len(ranked) :], misses, strict=True):
            yield from [line, *_wrapped(trial.reason, "     ")]
    if layout.common:
        yield from ["", *_wrapped(f"All have {listed(layout.common)}.")]
    if ranking.failures:
        yield from ["", "These gave no program:"]
        for trial in ranking.failures:
            yield from _wrapped(f"{layout.describe(trial)}: {trial.error}", "  ", "     ")
    if ranking.coverage:
        yield from ["", *_wrapped(coverage_text(ranking))]
    if ranking.command:
        yield from ["", "Test the first plan at toy size, on real ranks:", f"  {ranking.command}"]
    yield from [""] * bool(ranking.assumptions)
    for sentence in ranking.assumptions:
        yield from _wrapped(sentence, "- ", "  ")


def _wrapped(text: str, first: str = "", later: str | None = None) -> Sequence[str]:
    indents = {"initial_indent": first, "subsequent_indent": first if later is None else later}
    return textwrap.wrap(printable(text), _WIDTH, **indents)  # type: ignore[arg-type]

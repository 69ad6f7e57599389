"""The report: one HTML page that needs no other file and no network."""

from collections.abc import Mapping, Sequence

from replicasim._cost.accelerator import Accelerator
from replicasim._cost.machine import Machine
from replicasim._ir.about import About
from replicasim._ir.tensor import Tensor
from replicasim._passes.lower import lower
from replicasim._reports import estimate_text
from replicasim._reports.compilation import Compilation
from replicasim._reports.estimate import assumptions
from replicasim._reports.forecast import Forecast
from replicasim._reports.page import drawings
from replicasim._reports.page.frame import framed
from replicasim._reports.page.steps import packed_schedules
from replicasim._reports.page.tracks import PAGE_SPANS, timeline
from replicasim._reports.schedule import totals
from replicasim._reports.tiles import NOT_COUNTED, TileReport
from replicasim._support.garbage import collector_paused

# In the order that they run: each may use those before it.
_SCRIPTS = (
    "common",
    "names",
    "grid",
    "list",
    "schedule",
    "groupings",
    "memory",
    "layout",
    "tensor",
    "forecast",
)
_OF_TILES = ("memory", "layout", "tensor")
_MOST_FINDINGS = 500


def render(
    title: str,
    version: str,
    compilation: Compilation,
    machine: Machine | Accelerator,
    tensor: Tensor | str | None = None,
    equal_streams: Sequence[str] = (),
    about: About | None = None,
    overlap: str = "all",
    comparison: Mapping[str, object] | None = None,
) -> str:
    """The page, opened at `tensor`. A `ValueError` says why that one cannot be drawn."""
    has_tiles = not compilation._is_recorded
    if tensor is not None and not has_tiles:
        raise ValueError("--tensor shows a layout on tiles, which a PyTorch script does not have.")
    chosen = None if tensor is None else compilation._tensor(tensor)
    compiled, findings = compilation._compiled, compilation.findings(equal_streams)
    program, unmerged = compiled.program, lower(compiled.unmerged)
    with collector_paused():
        data: dict[str, object] = {
            "replicas": program.replicas,
            "schedule": packed_schedules(compiled),
            "groupings": drawings.groupings(program),
        }
        if tiles := TileReport(compiled) if has_tiles else None:
            data |= {
                "tiles": tiles.target.tiles,
                "capacity": tiles.target.tile_memory,
                "tensors": drawings.tensors(compilation._ir, compiled, tiles, chosen),
                "ipus": [drawings.ipu_memory(memory) for memory in tiles.memory],
            }
    about = about or compilation._about()
    if isinstance(machine, Accelerator):
        # Nothing merges the calls of a PyTorch script.
        forecast = Forecast(program if has_tiles else unmerged, machine, about, overlap, PAGE_SPANS)
        data["forecast"], estimate = timeline(forecast), forecast.figures()
    else:
        data["forecast"], estimate = None, compilation.estimate(machine)
    return framed(
        "page.html",
        [name for name in _SCRIPTS if has_tiles or name not in _OF_TILES],
        title=title,
        version=version,
        data=data,
        before=totals(unmerged.run),
        after=totals(program.run),
        peak=max(int(memory.peak.max()) for memory in tiles.memory) if tiles else 0,
        has_tiles=has_tiles,
        is_checked=compilation._is_checked,
        not_counted=NOT_COUNTED,
        faults=sum(finding.is_fault for finding in findings),
        finding_count=len(findings),
        findings=findings[:_MOST_FINDINGS],
        comparison=comparison,
        estimate=estimate,
        machine=machine,
        text=estimate_text,
        zip=zip,
        assumptions=assumptions(machine, bool(program.roles), about.kernels, overlap),
    )

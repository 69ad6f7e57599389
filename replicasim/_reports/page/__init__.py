"""The report: one HTML page that needs no other file and no network."""

import base64
import hashlib
from collections.abc import Sequence
from importlib.resources import files

import jinja2

from replicasim._cost.machine import Machine
from replicasim._ir.tensor import Tensor
from replicasim._passes.lower import lower
from replicasim._passes.pipeline import collector_paused
from replicasim._reports.compilation import Compilation
from replicasim._reports.estimate import assumptions
from replicasim._reports.page import drawings
from replicasim._reports.page.steps import packed_schedules
from replicasim._reports.schedule import totals
from replicasim._reports.tiles import NOT_COUNTED, TileReport
from replicasim._support.source import Source
from replicasim._support.words import byte_size, counted, duration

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
)
_MOST_FINDINGS = 500


def render(
    title: str,
    version: str,
    compilation: Compilation,
    machine: Machine,
    tensor: Tensor | str | None = None,
    equal_streams: Sequence[str] = (),
) -> str:
    """The page, opened at `tensor`. A `ValueError` says why that one cannot be drawn."""
    chosen = None if tensor is None else compilation._tensor(tensor)
    compiled, findings = compilation._compiled, compilation.findings(equal_streams)
    program, unmerged = compiled.program, lower(compiled.unmerged)
    with collector_paused():
        tiles = TileReport(compiled)
        data = {
            "replicas": program.replicas,
            "tiles": tiles.target.tiles,
            "capacity": tiles.target.tile_memory,
            "tensors": drawings.tensors(compilation._ir, compiled, tiles, chosen),
            "schedule": packed_schedules(compiled),
            "groupings": drawings.groupings(program),
            "ipus": [drawings.ipu_memory(memory) for memory in tiles.memory],
        }
    style = _asset("page.css")
    scripts = [_asset(f"{name}.js") for name in _SCRIPTS]
    return _template().render(
        title=title,
        version=version,
        policy=_policy(style, scripts),
        style=style,
        scripts=scripts,
        data=data,
        before=totals(unmerged, unmerged.run),
        after=totals(program, program.run),
        peak=max(int(memory.peak.max()) for memory in tiles.memory),
        not_counted=NOT_COUNTED,
        faults=sum(finding.is_fault for finding in findings),
        finding_count=len(findings),
        findings=findings[:_MOST_FINDINGS],
        estimate=compilation.estimate(machine),
        assumptions=assumptions(machine, bool(program.roles)),
    )


def _asset(name: str) -> str:
    return (files(__name__) / "assets" / name).read_text("utf-8")


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters.update(byte_size=byte_size, counted=counted, duration=duration)
    environment.globals.update(Source=Source)
    return environment.from_string(_asset("page.html"))


def _policy(style: str, scripts: Sequence[str]) -> str:
    """A Content-Security-Policy that allows this style and these scripts, and no request."""

    def digest(text: str) -> str:
        return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"

    return (
        "default-src 'none'; base-uri 'none'; form-action 'none'; img-src data:; "
        f"style-src {digest(style)}; script-src {' '.join(map(digest, scripts))}"
    )

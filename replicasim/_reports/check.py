"""Findings about a program, made without running it."""

from collections.abc import Collection, Iterable

from replicasim._analysis.equality import Equality
from replicasim._analysis.findings.divergence import divergences
from replicasim._analysis.findings.finding import Finding
from replicasim._analysis.findings.padding import padded_reductions
from replicasim._analysis.findings.rebinding import unwritten_variables
from replicasim._analysis.findings.redundancy import redundant_collectives
from replicasim._analysis.findings.shards import mixed_orders
from replicasim._ir.ir import Ir
from replicasim._ir.streams import HostToDeviceStream
from replicasim._passes.pipeline import Compiled, collector_paused


def stream_names(ir: Ir, streams: Iterable[HostToDeviceStream | str]) -> set[str]:
    """The names of these input streams. One that the Ir lacks is a `ValueError`."""
    inputs = {name: s for name, s in ir._streams.items() if isinstance(s, HostToDeviceStream)}
    names = set()
    for stream in [streams] if isinstance(streams, str | HostToDeviceStream) else streams:
        name = stream.tensor_id if isinstance(stream, HostToDeviceStream) else stream
        if name not in inputs or not (isinstance(stream, str) or inputs[name] is stream):
            known = ", ".join(map(repr, inputs)) or "none"
            raise ValueError(f"The Ir has no input stream {stream!r}. It has {known}.")
        names.add(name)
    return names


def findings_of(compiled: Compiled, equal_streams: Collection[str] = ()) -> list[Finding]:
    program = compiled.written.program
    found = list(unwritten_variables(compiled.written))
    if program.replicas == 1:
        return found
    with collector_paused():
        equality = Equality(program, equal_streams)
        found += [
            *divergences(equality),
            *mixed_orders(equality.ssa),
            *padded_reductions(equality.ssa),
            *redundant_collectives(equality),
        ]
    # A graph that is called many times is at fault once.
    distinct: dict[tuple[str, str, str, int], Finding] = {}
    for item in found:
        distinct.setdefault((item.code, item.tensor, item.file, item.line), item)
    return list(distinct.values())

"""Findings about a program, made without running it."""

from collections.abc import Collection, Iterable, Iterator

from replicasim._analysis.equality import Equality
from replicasim._analysis.findings.copies import counted_copies
from replicasim._analysis.findings.decisions import python_decisions
from replicasim._analysis.findings.divergence import divergences
from replicasim._analysis.findings.fan_out import unsummed_gradients
from replicasim._analysis.findings.finding import Finding, is_silenced
from replicasim._analysis.findings.mixing import reduced_pieces
from replicasim._analysis.findings.ordering import mismatched_pieces, misordered_gathers
from replicasim._analysis.findings.padding import padded_reductions
from replicasim._analysis.findings.rebinding import unwritten_variables
from replicasim._analysis.findings.redundancy import redundant_collectives
from replicasim._analysis.findings.seeds import shared_seeds
from replicasim._analysis.findings.shards import mixed_orders
from replicasim._analysis.findings.statistics import local_statistics
from replicasim._analysis.findings.sums import mixed_reductions, unsummed_partials
from replicasim._analysis.forms import Forms
from replicasim._ir.ir import Ir
from replicasim._ir.streams import HostToDeviceStream
from replicasim._passes.pipeline import Compiled
from replicasim._support.garbage import collector_paused

_SEARCHES = (
    reduced_pieces,
    counted_copies,
    misordered_gathers,
    mismatched_pieces,
    mixed_reductions,
    shared_seeds,
    unsummed_gradients,
    unsummed_partials,
    python_decisions,
)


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
    if program.replicas > 1:
        with collector_paused():
            found += _between_replicas(Equality(program, equal_streams))
    # A graph that is called many times is at fault once.
    distinct: dict[tuple[str, str, str, int], Finding] = {}
    for item in found:
        distinct.setdefault((item.code, item.tensor, item.file, item.line), item)
    # A note would only blur a fault or a suspicion at the same line.
    first: dict[tuple[str, int], str] = {}
    ordered = sorted(distinct.values(), key=lambda item: not item.is_fault)
    return [
        item
        for item in ordered
        if first.setdefault((item.file, item.line), item.code) == item.code or item.is_fault
        if not is_silenced(item)
    ]


def _between_replicas(equality: Equality) -> Iterator[Finding]:
    forms = Forms(equality.with_promises_kept())
    yield from divergences(equality, forms, list(local_statistics(forms)))
    yield from mixed_orders(equality.ssa)
    yield from padded_reductions(equality.ssa)
    for search in _SEARCHES:
        yield from search(forms)
    yield from redundant_collectives(equality)

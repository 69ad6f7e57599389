"""The ranks' traces as one program. Ranks whose steps are the same share a role."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from replicasim._ir.grouping import Grouping
from replicasim._passes.roles import with_shared_calls_marked
from replicasim._program.options import Options
from replicasim._program.program import Program, Role, StreamSlot, VariableSlot
from replicasim._program.storage import Buffer, View
from replicasim._support.ranks import sets_by
from replicasim._torch.record.job import NotRecorded
from replicasim._torch.record.ops import Decision
from replicasim._torch.record.replication import Replication, grouping_of, grouping_with
from replicasim._torch.record.steps import Shared, StepMaker
from replicasim._torch.record.trace import Call, Event, Trace
from replicasim._torch.record.transfers import pipelines, place_calls
from replicasim._torch.record.unpacking import unpack
from replicasim.errors import ProgramError


def program_of(
    traces: Sequence[Trace], ranks: int, options: Options, replication: Replication | None
) -> Program:
    """Without `replication` the traces have no values, and each stands for the ranks like it."""
    chains = pipelines(traces)
    if not replication:
        traces = [trace for trace in traces if trace.rank in chains[0]]
    place_calls(traces)
    if replication:
        _keep_coincidences(traces)
        unpack(traces)
    shared = Shared(ranks, chains, _call_sizes(traces), isolates_calls=bool(replication))
    made = {trace.rank: StepMaker(trace, shared) for trace in traces}
    if replication:
        for maker in made.values():
            maker.drop_unneeded()
        forms = {rank: _form(maker) for rank, maker in made.items()}
        members = {alike[0]: alike for alike in sets_by(forms)}
    else:
        if (chain := grouping_with(chains[0], ranks)) is None:
            raise NotRecorded(
                f"Sends and receives join {len(chains[0])} ranks, which do not divide the "
                f"{ranks} ranks."
            )
        members = dict(zip(chains[0], chain.transpose().groups, strict=True))
    # To an estimate, loading data is free.
    streams = _streams(traces, made, shared) if replication else ()
    variables: list[VariableSlot] = []
    roles, parts = [], []
    # PyTorch's kernels did the work, and none of ours stands in for them.
    options = replace(options, native_kernels=False)
    whole = Program(ranks, 1, options, (), (), (), (), streams, ())
    for trace in (trace for trace in traces if trace.rank in members):
        steps, first = made[trace.rank].steps, len(variables)
        variables += _variables(trace, made[trace.rank].variables, ranks, replication)
        effects = frozenset(step.op.effect for step in steps)
        held = tuple(range(first, len(variables)))
        roles.append(Role(tuple(members[trace.rank]), trace.events[0].source, held, effects))
        parts.append(replace(whole, run=steps))
    if len(roles) == 1:
        return replace(parts[0], variables=tuple(variables))
    try:
        program = replace(whole, variables=tuple(variables)).with_roles(roles, parts)
        return with_shared_calls_marked(program)
    except ProgramError as error:
        raise NotRecorded(f"The ranks' recorded steps do not fit together.\n{error}") from None


def _keep_coincidences(traces: Sequence[Trace]) -> None:
    """A number that differed when Python read it shows in the ops that it reaches, if any.

    One that happened to be equal leaves no such mark, so its reading stays, as a decision.
    """

    def is_kept(event: Event) -> bool:
        if not (isinstance(event.what, Decision) and (key := event.what.settings)):
            return True
        seen = [tuple(trace.inputs[key]) for trace in traces if key in trace.inputs]
        return len(seen) > 1 and len(set(seen)) == 1

    for trace in traces:
        trace.events = list(filter(is_kept, trace.events))


def _call_sizes(traces: Sequence[Trace]) -> dict[Hashable, tuple[int, int]]:
    sizes: dict[Hashable, tuple[int, int]] = {}
    for what, reads, writes, _ in (event for trace in traces for event in trace.events):
        if isinstance(what, Call):
            sent, received = (sum(ref.elements for ref in refs) for refs in (reads, writes))
            known = sizes.get(what.key, (0, 0))
            sizes[what.key] = max(sent, known[0]), max(received, known[1])
    return sizes


def _form(maker: StepMaker) -> Hashable:
    """All that two ranks must have in common to share a role."""
    numbers: dict[Buffer, int] = {}

    def form(view: View) -> Hashable:
        return numbers.setdefault(view.buffer, len(numbers)), view.buffer.spec, view.window

    variables = tuple((view.name, form(view)) for view in maker.variables)
    return variables, tuple((s.op, s.source, *map(form, s.operands)) for s in maker.steps)


def _streams(
    traces: Sequence[Trace], made: dict[int, StepMaker], shared: Shared
) -> tuple[StreamSlot, ...]:
    """An input counts as equal on the ranks on which it was equal in every recorded step."""
    loads = {s.op.stream_read: s for maker in made.values() for s in maker.steps}
    slots = []
    for key, name in shared.streams.items():
        if name not in loads:
            continue
        seen = {trace.rank: tuple(trace.inputs[key]) for trace in traces if key in trace.inputs}
        equal = grouping_of(sets_by(seen), shared.ranks)
        slots.append(StreamSlot(name, loads[name].outputs[0].spec, loads[name].source, equal))
    return tuple(slots)


def _variables(
    trace: Trace, views: Sequence[View], ranks: int, replication: Replication | None
) -> list[VariableSlot]:
    slots, alone = [], Grouping.strided(ranks, 1, 1)
    for variable, view in zip(trace.variables, views, strict=True):
        if replication:
            grouping = grouping_of(replication.sets(variable.name), ranks)
        else:
            grouping = next((grouping_with(group, ranks) for group in variable.replicas), None)
        is_free = variable.kind != "parameter" or grouping is None
        name, source = variable.name, variable.source
        slots.append(VariableSlot(name, view.spec, view, grouping or alone, is_free, source))
    return slots

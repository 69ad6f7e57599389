"""One rank's events as a program's steps."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from replicasim._ir.grouping import Grouping
from replicasim._ir.locations import Placement
from replicasim._ir.op import Op
from replicasim._ir.spec import TensorSpec
from replicasim._program.program import Step
from replicasim._program.storage import Buffer, Lifetime, View, Window
from replicasim._support.source import Source
from replicasim._support.words import replica_list
from replicasim._torch.record import ops
from replicasim._torch.record.job import NotRecorded
from replicasim._torch.record.replication import grouping_with
from replicasim._torch.record.trace import Call, Event, Input, Ref, Trace
from replicasim.dtypes import dtype
from replicasim.ops.collectives._reduction import Reduction

_REDUCTIONS = {"avg": "mean", "product": "mul", "band": "and", "bor": "or"}
_REDUCTIONS |= {"sum": "add", "premul_sum": "add"}


@dataclass
class Shared:
    """What all the ranks' steps must agree on."""

    ranks: int
    # For each rank, the ranks that transfers join it with.
    pipelines: Mapping[int, tuple[int, ...]]
    # For each call's key, the most elements that a member sends, and that one receives.
    sizes: Mapping[Hashable, tuple[int, int]]
    # Each call gets buffers of its own, so that it is the same wherever its tensors lie.
    isolates_calls: bool
    # The name of each input's stream, by its key.
    streams: dict[Hashable, str] = field(default_factory=dict)


class StepMaker:
    def __init__(self, trace: Trace, shared: Shared) -> None:
        self._trace, self._shared = trace, shared
        self._buffers: dict[int, Buffer] = {}
        self._loaded: dict[Ref, View] = {}
        self._names: dict[tuple[Buffer, int], str] = {}
        self._count = 0
        self._written = {
            ref.storage for e in trace.events if not isinstance(e.what, Input) for ref in e.writes
        }
        for variable in trace.variables:
            ref = variable.ref
            if ref.storage not in self._buffers:
                self._allocate(ref, variable.name, Lifetime.PERSISTENT)
            self._names[self._buffers[ref.storage], ref.window.offset] = variable.name
        self._variables = set(self._buffers)
        self.variables = [self._view(variable.ref) for variable in trace.variables]
        self.steps = tuple(step for event in trace.events for step in self._steps(event))

    def drop_unneeded(self) -> None:
        """Without what it only prints, a rank that logs can share a role with the others."""
        needed, kept = {view.buffer for view in self.variables}, []
        for step in reversed(self.steps):
            if step.op.traffic or step.op.decides or any(v.buffer in needed for v in step.outputs):
                needed.update(view.buffer for view in step.inputs)
                kept.append(step)
        self.steps = tuple(reversed(kept))

    def _steps(self, event: Event) -> Iterator[Step]:
        what, reads, writes, source = event
        if isinstance(what, Input):
            yield from self._load(what, writes[0], source)
        elif isinstance(what, Call):
            yield from self._call(what, event)
        elif isinstance(what, Op):
            inputs = tuple(map(self._view, reads))
            name = (
                inputs[0].name if what.moves_data and len(inputs) == 1 else self._name(what.label)
            )
            yield Step(
                what, inputs, tuple(self._target(ref, name, reads) for ref in writes), source
            )

    def _load(self, what: Input, ref: Ref, source: Source) -> Iterator[Step]:
        if ref.storage in self._variables:
            return
        streams, noun = self._shared.streams, "random state" if what.is_random else "input"
        name = streams.setdefault(what.key, f"{noun} {len(streams) + 1}")
        if ref.storage not in self._written:
            # Where in a data set a batch lies makes no difference.
            view = self._loaded[ref] = _temporary(name, ref.window.shape, ref.dtype)
        else:
            if ref.storage not in self._buffers or self._is_whole(ref):
                is_kept = self._is_whole(ref) and not self._shared.isolates_calls
                self._allocate(ref, name, Lifetime.PERSISTENT if is_kept else Lifetime.TEMPORARY)
            view = self._view(ref)
        yield Step(ops.Load(name, view.spec), (), (view,), source)

    def _call(self, call: Call, event: Event) -> Iterator[Step]:
        _, reads, writes, source = event
        sent, received = self._shared.sizes[call.key]
        if not (sent or received):
            return
        op, sizes = self._collective(call, source, sent, received)
        kind = (reads + writes)[0].dtype if reads or writes else dtype.from_name("uint8")
        name = self._view(reads[0]).name if reads else self._name(call.kind)
        if self._is_direct(reads, sizes[0]):
            x = self._view(reads[0]).reshape((sizes[0],))
        else:
            x = _temporary(name, (sizes[0],), kind)
            for ref, part in _laid_out(reads, x):
                yield Step(ops.COPY, (self._view(ref),), (part,), source)
        if self._is_direct(writes, sizes[1]):
            out = self._target(writes[0], name, reads).reshape((sizes[1],))
            yield Step(op, (x,), (out,), source)
            return
        yield Step(op, (x,), (out := _temporary(name, (sizes[1],), kind),), source)
        for ref, part in _laid_out(writes, out):
            yield Step(ops.COPY, (part,), (self._target(ref, name, ()),), source)

    def _collective(
        self, call: Call, source: Source, sent: int, received: int
    ) -> tuple[Op, tuple[int, int]]:
        """The op, and the elements of its input and of its result. Uneven parts are padded."""
        ranks, own, size = self._shared.ranks, self._trace.rank, len(call.members)
        most = max(sent, received)
        if call.is_transfer:
            assert call.peer is not None
            chain = grouping_with(self._shared.pipelines[own], ranks) or Grouping.strided(ranks)
            ends = chain.position_of(own), chain.position_of(call.peer)
            pair = ends if call.kind == "send" else (ends[1], ends[0])
            return ops.Transfer(chain, (pair,)), (most, most)
        if (grouping := grouping_with(call.members, ranks)) is None:
            raise NotRecorded(
                f"{source}: {call.kind} is among {replica_list(call.members, 'rank')}, but only "
                f"groups whose size divides the {ranks} ranks can be recorded."
            )
        root = 0 if call.peer is None else grouping.position_of(call.peer)
        reduction = Reduction(_REDUCTIONS.get(call.reduction or "sum", call.reduction))
        part = -(-most // size)
        match call.kind:
            case "all_reduce" | "reduce":
                kind = ops.AllReduce if call.kind == "all_reduce" else ops.Reduce
                return kind(grouping, reduction, False), (most, most)
            case "all_gather" | "gather":
                gather = ops.AllGather if call.kind == "all_gather" else ops.Gather
                return gather(grouping, "concat"), (sent, sent * size)
            case "reduce_scatter":
                return ops.ReduceScatter(grouping, reduction, False), (received * size, received)
            case "all_to_all":
                return ops.AllToAll(grouping, 0, 0), (part * size, part * size)
        spread = ops.Scatter if call.kind == "scatter" else ops.Broadcast
        return spread(grouping, root), (most, most)

    def _is_direct(self, refs: Sequence[Ref], elements: int) -> bool:
        """Whether the call can use the tensor where it lies."""
        if len(refs) != 1 or refs[0].elements != elements or not refs[0].window.is_dense:
            return False
        buffer = self._buffers.get(refs[0].storage)
        is_cast = buffer is not None and buffer.spec.dtype is not refs[0].dtype
        return not (is_cast or self._shared.isolates_calls)

    def _name(self, label: str) -> str:
        self._count += 1
        return f"{label.strip('_')}.{self._count}"

    def _is_whole(self, ref: Ref) -> bool:
        return ref.elements * ref.itemsize >= self._trace.sizes[ref.storage]

    def _allocate(self, ref: Ref, name: str, lifetime: Lifetime = Lifetime.TEMPORARY) -> None:
        spec = TensorSpec((self._trace.sizes[ref.storage] // ref.itemsize,), ref.dtype)
        self._buffers[ref.storage] = Buffer(name, spec, lifetime, Placement())

    def _target(self, ref: Ref, name: str, reads: Sequence[Ref]) -> View:
        """A storage that is wholly overwritten starts a new life, as FSDP's weights do."""
        is_read = any(read.storage == ref.storage for read in reads)
        is_new = self._is_whole(ref) and not is_read and ref.storage not in self._variables
        if is_new or ref.storage not in self._buffers:
            self._allocate(ref, name)
        elif not is_read:
            self._names.setdefault((self._buffers[ref.storage], ref.window.offset), name)
        return self._view(ref)

    def _view(self, ref: Ref) -> View:
        if ref in self._loaded:
            return self._loaded[ref]
        if ref.storage not in self._buffers:
            self._allocate(ref, self._name("empty"))
        buffer, window = self._buffers[ref.storage], ref.window
        if ref.dtype is not buffer.spec.dtype:
            itemsize = buffer.spec.dtype.as_numpy().itemsize
            if itemsize != ref.itemsize:
                start, end = window.offset * ref.itemsize, ref.end * ref.itemsize
                window = Window((-(-end // itemsize) - start // itemsize,), (1,), start // itemsize)
        name = self._names.get((buffer, window.offset), buffer.name)
        return View(buffer, window, name, TensorSpec(ref.window.shape, ref.dtype))


def _temporary(name: str, shape: tuple[int, ...], kind: dtype) -> View:
    return Buffer(name, TensorSpec(shape, kind), Lifetime.TEMPORARY, Placement()).whole()


def _laid_out(refs: Sequence[Ref], flat: View) -> Iterator[tuple[Ref, View]]:
    start = 0
    for ref in refs:
        yield ref, flat[(slice(start, start + ref.elements),)].reshape(ref.window.shape)
        start += ref.elements

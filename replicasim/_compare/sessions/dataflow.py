"""From what the replicas kept to captured tensors, each with the ones that it was made from."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from replicasim._compare.capture import Captured, Kind, Site, Values, in_order, measures
from replicasim._compare.sessions.instrument import Tap, Tapped, is_float
from replicasim._program.program import Step, VariableSlot
from replicasim._program.storage import Buffer, View
from replicasim._support.arrays import Array, as_float64
from replicasim._support.source import Source, TracedSource
from replicasim.dtypes import bfloat16, dtype

# From one replica: the numbers of the taps that it passed, and their values end to end.
Kept = tuple[list[int], Array]


def roundoff_of(kind: dtype) -> float:
    if kind is bfloat16:
        return 2.0**-8
    return float(np.finfo(kind.as_numpy()).eps) / 2 if is_float(kind) or kind.is_complex else 0.0


class Dataflow:
    def __init__(self, tapped: Tapped) -> None:
        self._taps, self._replicas = tapped.taps, tapped.plain.replicas
        self._makers = [_maker(tap) for tap in self._taps]
        specs = (tap.view.spec for tap in self._taps)
        self._shapes = [spec.shape + (2,) * spec.dtype.is_complex for spec in specs]
        lengths = (np.prod(s) * t.has_values for s, t in zip(self._shapes, self._taps, strict=True))
        self._lengths = np.fromiter(lengths, np.int64)
        self._made: list[Captured] = []
        # On each replica, the tensors that each buffer's elements last came from.
        self._writers: list[dict[Buffer, list[Captured]]] = [{} for _ in range(self._replicas)]
        self._constants: dict[Buffer, Captured] = {}

    @property
    def tensors(self) -> list[Captured]:
        return in_order(self._made)

    def add_state(self, step: int, slot: VariableSlot, runs: Sequence[Values]) -> Captured:
        state = self._add_held(Kind.VARIABLE, step, slot, runs)
        for replica in state.values:
            _link(state, self._writers[replica].setdefault(slot.view.buffer, [state]))
        return state

    def add_written(self, step: int, slot: VariableSlot, runs: Sequence[Values]) -> None:
        written = self._add_held(Kind.INPUT, step, slot, runs)
        for replica in written.values:
            self._writers[replica][slot.view.buffer] = [written]

    def _add_held(
        self, kind: Kind, step: int, slot: VariableSlot, runs: Sequence[Values]
    ) -> Captured:
        exact, nudged, native = runs
        tensor = Captured(kind, slot.name, Site(slot.source, "variable"), step, exact)
        tensor.dtype, tensor.roundoff = slot.spec.dtype.name, roundoff_of(slot.spec.dtype)
        tensor.nudged, tensor.native = nudged, native
        flat = [np.concatenate([[], *(a.ravel() for a in run.values())]) for run in runs]
        tensor.size, tensor.noise, tensor.error = measures(flat, np.array([flat[0].size]))[0]
        self._made.append(tensor)
        return tensor

    def add_block(
        self, step: int, exact: Sequence[Kept], nudged: Sequence[Kept], native: Sequence[Kept]
    ) -> None:
        """Add what one run of a block kept in each form of the program."""
        tensors: dict[tuple[int, int], Captured] = {}
        # For each source and destination, what the collectives between roles sent and received.
        sent: defaultdict[tuple[int, int], deque[list[Captured]]] = defaultdict(deque)
        received: list[tuple[tuple[int, int], Captured]] = []
        for replica, (numbers, flat) in enumerate(exact):
            lengths = self._lengths[numbers]
            others = [self._aligned(numbers, flat, *run[replica]) for run in (nudged, native)]
            measured = measures([flat, *others], lengths)
            writers, passes, seeds = self._writers[replica], Counter[int](), b""
            for number, end, length, (size, noise, error) in zip(
                numbers, np.cumsum(lengths).tolist(), lengths.tolist(), measured, strict=True
            ):
                tap, own = self._taps[number], slice(end - length, end)
                if tap.is_seed:
                    seeds = flat[own].tobytes()
                    continue
                parents = [p for view in tap.step.inputs for p in self._made_by(view, tap, writers)]
                if not tap.has_values and tap.step.op.elementwise and tap.step.op.moves_data:
                    earlier = [] if tap.view.is_whole else writers.get(tap.view.buffer, [])
                    writers[tap.view.buffer] = list(dict.fromkeys(earlier + parents))
                    continue
                passes[number] += 1
                if (tensor := tensors.get((number, passes[number]))) is None:
                    tensor = tensors[number, passes[number]] = self._add(number, step)
                _link(tensor, parents)
                shape = self._shapes[number]
                if tap.has_values:
                    tensor.values[replica] = flat[own].reshape(shape)
                    tensor.size, tensor.noise = max(tensor.size, size), max(tensor.noise, noise)
                    tensor.error = max(tensor.error, error)
                if tensor.seeds is not None:
                    tensor.seeds[replica] = seeds
                if tensor.kind is Kind.OUTPUT:
                    tensor.nudged[replica], tensor.native[replica] = (
                        run[own].reshape(shape).copy() for run in others
                    )
                    continue
                keeps_rest = not (tap.view.is_whole or tap.view.buffer not in writers)
                writers[tap.view.buffer] = [
                    tensor,
                    *(writers[tap.view.buffer] if keeps_rest else ()),
                ]
                for pair in _pairs(tap.step, replica):
                    if pair[0] == replica:
                        sent[pair].append(parents)
                    else:
                        received.append((pair, tensor))
        for pair, tensor in received:
            _link(tensor, sent[pair].popleft())

    def _add(self, number: int, step: int) -> Captured:
        tensor, op = self._makers[number](step, {}), self._taps[number].step.op
        if op.draws:
            tensor.seeds, tensor.is_dropout = {}, not op.without_dropout().draws
        self._made.append(tensor)
        return tensor

    def _made_by(
        self, view: View, tap: Tap, writers: dict[Buffer, list[Captured]]
    ) -> list[Captured]:
        buffer = view.buffer
        if buffer.data is None:
            return writers.get(buffer, [])
        if buffer not in self._constants:
            values = as_float64(buffer.data)
            site, kind = Site(tap.step.source, "constant"), buffer.spec.dtype
            constant = Captured(Kind.CONSTANT, buffer.name, site, 0, {0: values}, [], kind.name)
            constant.roundoff = roundoff_of(kind)
            self._constants[buffer] = constant
        return [self._constants[buffer]]

    def _aligned(self, numbers: list[int], flat: Array, theirs: list[int], values: Array) -> Array:
        """Another run's values. Where it took other branches, they are taken to be this one's."""
        if numbers == theirs:
            return values
        found: defaultdict[int, deque[Array]] = defaultdict(deque)
        for number, part in zip(
            theirs, np.split(values, np.cumsum(self._lengths[theirs])), strict=False
        ):
            found[number].append(part)
        parts = zip(numbers, np.split(flat, np.cumsum(self._lengths[numbers])), strict=False)
        return np.concatenate([[], *(found[n].popleft() if found[n] else own for n, own in parts)])


def _link(tensor: Captured, parents: Sequence[Captured]) -> None:
    if tensor.parents != parents:
        tensor.parents = [p for p in dict.fromkeys([*tensor.parents, *parents]) if p is not tensor]


def _maker(tap: Tap) -> Callable[[int, Values], Captured]:
    """It holds what is the same each time that the tap is passed."""
    step, spec = tap.step, tap.view.spec
    op, source = step.op, step.source
    kind = Kind.INPUT if op.stream_read else Kind.OUTPUT if op.stream_written else Kind.INTERMEDIATE
    traced = (source.backward, source.stack) if isinstance(source, TracedSource) else ()
    return partial(
        Captured,
        kind,
        op.stream_read or op.stream_written or tap.view.name,
        Site(Source(*source), op.label, *traced),
        dtype=spec.dtype.name,
        roundoff=roundoff_of(spec.dtype),
        settings=repr(op),
        over=step.grouping,
    )


def _pairs(step: Step, replica: int) -> Iterator[tuple[int, int]]:
    """The sources and destinations of a collective between roles that this replica is one of."""
    if not (step.shared and (grouping := step.grouping)):
        return
    group = grouping.groups[grouping.group_of(replica)]
    own = grouping.position_of(replica)
    for position, other in enumerate(group):
        if other != replica and own in step.op.made_from(position).sources:
            yield replica, other
        if other != replica and position in step.op.made_from(own).sources:
            yield other, replica

"""One capture from the traces of all ranks."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from replicasim._analysis.partitions import numbered
from replicasim._compare.capture import Capture, Captured, Kind, Values, Variable, in_order
from replicasim._compare.pytorch.trace import Kept, Trace
from replicasim._ir.grouping import Grouping
from replicasim._support.arrays import Array

Members = tuple[int, ...]


def capture(traces: Sequence[Trace], steps: int) -> Capture:
    """The first steps. Only what leads to a variable's value is kept, so evaluation is not."""
    ranks = len(traces)
    holders = defaultdict[str, dict[int, Kept]](dict)
    for rank, trace in enumerate(traces):
        for name, kept in trace.variables.items():
            del kept.states[steps + 1 :]
            holders[name][rank] = kept
    states = [s for trace in traces for kept in trace.variables.values() for s in kept.states]
    _link(traces, set(states))
    learnt = set(states)
    for tensor in in_order(states):
        if not learnt.isdisjoint(tensor.parents):
            learnt.add(tensor)

    merged = _Merged()
    groupings = {m: _grouping(m, ranks) for trace in traces for m, _ in trace.received.values()}
    for trace in traces:
        # Ranks that hold other weights, or other places in a pipeline, have other roles.
        weights = frozenset(n for n, kept in trace.variables.items() if len(holders[n]) < ranks)
        role = frozenset(trace.neighbours), weights if trace.neighbours else None
        turns = Counter[Hashable]()
        for tensor in filter(learnt.__contains__, trace.tensors):
            if tensor in trace.received:
                tensor.over = groupings[trace.received[tensor][0]]
            for place, parent in enumerate(tensor.parents):
                if parent not in learnt:
                    tensor.parents[place] = merged.add(_given(parent, tensor), role, turns)
            merged.add(tensor, role, turns)
    variables = [merged.add_variable(own) for own in holders.values()]
    merged.link()
    tensors = in_order(sorted(merged.tensors, key=lambda tensor: tensor.step))
    notes = [*dict.fromkeys(note for trace in traces for note in trace.notes)]
    used = dict.fromkeys(tensor.over for tensor in tensors if tensor.over)
    return Capture(ranks, steps, tensors, [v for v in variables if v], [*used], notes=notes)


def _link(traces: Sequence[Trace], states: set[Captured]) -> None:
    """Join the ranks' graphs, and put each weight in the place of what stood in for it."""

    def real(tensor: Captured) -> Captured:
        while tensor.kind is Kind.VARIABLE and tensor not in states and tensor.parents:
            tensor = tensor.parents[0]
        return tensor

    sent = {key: tensors for trace in traces for key, tensors in trace.sent.items()}
    for trace in traces:
        for tensor, (_, keys) in trace.received.items():
            tensor.parents = [parent for key in keys for parent in sent.get(key, ())]
    for tensor in chain(states, *(trace.tensors for trace in traces)):
        tensor.parents = list(map(real, tensor.parents))


def _given(value: Captured, reader: Captured) -> Captured:
    """What no weight affects, at the point where it meets something that one does."""
    is_data = any(array.ndim and array.any() for array in value.values.values())
    given = replace(value, parents=[], over=None, site=reader.site._replace(op="constant"))
    if is_data and not reader.site.backward:
        name = f"data for {reader.site.op} at {reader.site.source}"
        return replace(given, kind=Kind.INPUT, name=name, step=reader.step)
    return replace(given, kind=Kind.CONSTANT, name="constant", step=0)


class _Merged:
    """Tensors with the values of all ranks that make them, at the same turn of the same line."""

    def __init__(self) -> None:
        self._by_key: dict[Hashable, Captured] = {}
        self._of: dict[Captured, Captured] = {}

    @property
    def tensors(self) -> list[Captured]:
        return list(dict.fromkeys(self._of.values()))

    def add(self, own: Captured, role: Hashable, turns: Counter[Hashable]) -> Captured:
        key = role, own.kind, own.name, own.step, own.site
        turns[key] += 1
        if (whole := self._by_key.get((key, turns[key]))) is None:
            whole = self._by_key[key, turns[key]] = replace(own, values={}, parents=[])
        whole.values.update(own.values)
        self._include(own, whole)
        return own

    def add_variable(self, holders: dict[int, Kept]) -> Variable | None:
        states = []
        for own in zip(*(kept.states for kept in holders.values()), strict=True):
            whole = replace(own[0], parents=[])
            whole.values, whole.nudged, whole.native = (
                _assembled(holders, {r: a for s in own for r, a in getattr(s, run).items()})
                for run in ("values", "nudged", "native")
            )
            for state in own:
                self._include(state, whole)
            states.append(whole)
        if not states[0].values:
            return None
        if all(kept.is_replicated or kept.place for kept in holders.values()):
            return Variable(states, dict.fromkeys(states[0].values, 0))
        # Nothing says how it is laid out, so ranks have the same piece if they always agree.
        ranks = states[0].values
        pieces = numbered(b"".join(s.values[r].tobytes() for s in states) for r in ranks)
        return Variable(states, dict(zip(ranks, pieces, strict=True)))

    def link(self) -> None:
        parents = defaultdict[Captured, dict[Captured, None]](dict)
        for own, whole in self._of.items():
            parents[whole].update(dict.fromkeys(self._of[parent] for parent in own.parents))
        for whole, found in parents.items():
            whole.parents = [parent for parent in found if parent is not whole]

    def _include(self, own: Captured, whole: Captured) -> None:
        self._of[own] = whole
        whole.size, whole.noise = max(whole.size, own.size), max(whole.noise, own.noise)
        whole.error = max(whole.error, own.error)


def _assembled(holders: dict[int, Kept], parts: Values) -> Values:
    """A DTensor is whole on each rank: its own elements, and the first holder's of the others."""
    places = {rank: kept.place for rank, kept in holders.items() if kept.place}
    if len(places) < len(holders) or len({shape for shape, _ in places.values()}) > 1:
        return {rank: part for rank, part in parts.items() if part.size}

    def filled(whole: Array, ranks: Iterable[int]) -> Array:
        for rank in ranks:
            np.put(whole, places[rank][1], parts[rank])
        return whole

    common = filled(np.zeros(next(iter(places.values()))[0]), reversed(places))
    return {
        rank: common if (common.take(index) == parts[rank]).all() else filled(common.copy(), [rank])
        for rank, (_, index) in places.items()
    }


def _grouping(members: Members, ranks: int) -> Grouping:
    """A grouping with this group. PyTorch does not say what the other groups are."""
    first, *rest = ordered = sorted(members)
    stride = rest[0] - first if rest else 1
    if ranks % (stride * len(members)) == 0:
        strided = Grouping.strided(ranks, stride, len(members))
        if ordered in strided.groups:
            return strided
    return Grouping.strided(ranks)

"""Find the sharding groups: the sets of shards that meet, and so must agree on element order."""

from collections import defaultdict
from collections.abc import Hashable, Iterator

from replicasim._compiler.layouts import gathers_shards, keeps_positions
from replicasim._compiler.program import Program, Step, walk
from replicasim._compiler.storage import Lifetime, View
from replicasim._ir.op import Op
from replicasim.ops._remote import RemoteTransfer
from replicasim.ops.collectives._gather import ShardSlice
from replicasim.ops.collectives._reduce import ReduceScatter


def makes_shard(op: Op) -> bool:
    return isinstance(op, ShardSlice) or (isinstance(op, ReduceScatter) and op.makes_shard)


def whole_and_shard(step: Step) -> tuple[View, View] | None:
    """The two sides of a step that cuts a tensor into shards or puts one together."""
    if makes_shard(step.op):
        return step.inputs[0], step.outputs[0]
    if gathers_shards(step.op):
        return step.outputs[0], step.inputs[0]
    return None


class ShardTracer:
    """Tells which views hold elements in a shard's order, and which of those orders are one.

    Order outlives `meta_shape`: a mask made by comparing a shard has none, yet it ties that shard
    to whatever it selects from. A plain operand, such as a scalar, ties nothing.
    """

    def __init__(self, program: Program) -> None:
        flows: defaultdict[Hashable, list[Hashable]] = defaultdict(list)
        views = [slot.view for slot in program.variables]
        for step in walk(program.steps):
            views += step.inputs + step.outputs
            for x, out in _order_flows(step):
                flows[_place(x)].append(_place(out))

        self._parents = {_place(view): _place(view) for view in views if view.spec.meta_shape}
        reached = list(self._parents)
        for source in reached:
            for place in flows[source]:
                if place not in self._parents:
                    self._parents[place] = place
                    reached.append(place)
                self._parents[self._root(place)] = self._root(source)

    def group_of(self, view: View) -> Hashable:
        """A value that the views of one sharding group share; None for a view in none."""
        place = _place(view)
        return self._root(place) if place in self._parents else None

    def _root(self, place: Hashable) -> Hashable:
        parents = self._parents
        while parents[place] != place:
            parents[place] = parents[parents[place]]
            place = parents[place]
        return place


def _place(view: View) -> Hashable:
    """All entries of a remote buffer share an order; parts of another buffer need not."""
    if view.buffer.lifetime is Lifetime.REMOTE or not view.path or view.is_whole:
        return view.buffer
    return view.buffer, view.window


def _order_flows(step: Step) -> Iterator[tuple[View, View]]:
    """Each input and result that hold their elements in the same order.

    Call, loop and branch boundaries are copies by now.
    """
    if whole_and_shard(step):
        return
    for out in step.outputs:
        for x in step.inputs:
            if isinstance(step.op, RemoteTransfer):
                yield x, out
            elif out.spec.meta_shape or keeps_positions(step.op):
                same_length = x.spec.nelms == out.spec.nelms and x.spec.rank and out.spec.rank
                if same_length or x.spec.meta_shape == out.spec.meta_shape != ():
                    yield x, out

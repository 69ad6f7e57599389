"""Permute: transfers between pairs of members."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property, reduce
from operator import add

from replicasim._ir.grouping import ReplicaGrouping, grouping_of
from replicasim._ir.lowering import Lowering, Operand
from replicasim._ir.messages import Message
from replicasim._ir.node import apply, check_tensors, derived_name
from replicasim._ir.replica import Mpi
from replicasim._ir.tensor import Tensor
from replicasim._ir.traffic import Pattern, Share
from replicasim._support.arrays import Array
from replicasim.ops.collectives._collective import Collective, Member, checked_position
from replicasim.ops.collectives._mask import KeepOn

# Each is a source and a destination, as positions in the group.
Pairs = tuple[tuple[int, int], ...]


class SendReceive(Message):
    """Pairs in which no member sends twice or receives twice."""

    pairs: Pairs = ()

    def arguments(self, position: int, received: Array, sent: Array) -> tuple[object, ...] | None:
        destination = next((d for s, d in self.pairs if s == position), Mpi.PROC_NULL)
        source = next((s for s, d in self.pairs if d == position), Mpi.PROC_NULL)
        return (
            None
            if destination is source is Mpi.PROC_NULL
            else (sent, destination, 0, received, source)
        )


class Permute(Collective):
    pairs: Pairs
    name = "replicated_permute"
    kind, pattern = "permute", Pattern.POINT_TO_POINT
    moves_data = True

    @cached_property
    def _sources(self) -> dict[int, int]:
        return {destination: source for source, destination in self.pairs}

    @property
    def rounds(self) -> list[Pairs]:
        """One MPI call sends to one member, so a source with several takes a round for each."""
        sent: Counter[int] = Counter()
        rounds: dict[int, list[tuple[int, int]]] = {}
        for pair in self.pairs:
            rounds.setdefault(sent[pair[0]], []).append(pair)
            sent[pair[0]] += 1
        return [tuple(pairs) for pairs in rounds.values()]

    def exchange(
        self, lowering: Lowering, received: Operand, sent: Operand, members: Sequence[Member]
    ) -> None:
        for pairs in self.rounds:
            message = SendReceive("Sendrecv", self.pattern, self.grouping, pairs=pairs)
            message.send(lowering, received, sent)
        if len(self.pairs) < self.grouping.size:
            lowering.run(KeepOn(self.grouping, tuple(self._sources)), [received], [received])

    def made_from(self, position: int) -> Share:
        return Share((self._sources[position],) if position in self._sources else ())

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        backward = (tuple(sorted((d, s) for s, d in pairs)) for pairs in self.rounds or [()])
        return reduce(add, (apply(Permute(self.grouping, pairs), g=g) for pairs in backward))


def replicated_permute(
    t: Tensor, pairs: Iterable[tuple[int, int]], group: ReplicaGrouping | None = None
) -> Tensor:
    """For each `(source, destination)` of `pairs`, the destination gets the source's `t`.

    Over three replicas, `1`, `2` and `3` with `[(0, 1), (1, 2)]` give `0`, `1` and `2`: a member
    that is no destination gets zeros. Only the members that `pairs` names make an MPI call.
    """
    check_tensors(t=t)
    grouping, sources = grouping_of(group), dict[int, int]()
    for pair in pairs:
        if not isinstance(pair, Iterable) or len(ends := tuple(pair)) != 2:
            raise ValueError(f"Each of pairs must be (source, destination), not {pair!r}.")
        source, destination = (checked_position("a member in pairs", end, grouping) for end in ends)
        if destination in sources:
            raise ValueError(
                f"Member {destination} is the destination of both {sources[destination]} and "
                f"{source}, but it can receive only one tensor."
            )
        sources[destination] = source
    op = Permute(grouping, tuple(sorted((s, d) for d, s in sources.items())))
    return apply(op, derived_name(t, "permuted"), t=t)

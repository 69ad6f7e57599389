"""What each value is within a grouping: equal, a piece of one tensor, or a partial sum."""

from functools import cached_property

from replicasim._analysis.equality import Equality
from replicasim._analysis.linearity import Linearity
from replicasim._analysis.partial_sums import PartialSums
from replicasim._analysis.partitions import Partition
from replicasim._analysis.pieces import Pieces
from replicasim._analysis.ssa import SsaValue
from replicasim._analysis.updates import Updates
from replicasim._support.traversal import reached


class Forms:
    """The analyses that findings share. Each is made when it is first needed."""

    def __init__(self, equality: Equality) -> None:
        self.equality, self.ssa, self.partitions = equality, equality.ssa, equality.partitions
        self.linearity, self.updates = Linearity(self.ssa), Updates(self.ssa)
        self._partial_sums: dict[Partition, PartialSums] = {}

    @cached_property
    def pieces(self) -> Pieces:
        return Pieces(self.equality, self.updates)

    def partial_sums(self, groups: Partition) -> PartialSums:
        if groups not in self._partial_sums:
            found = PartialSums(self.equality, self.linearity, self.updates, groups)
            self._partial_sums[groups] = found
        return self._partial_sums[groups]

    @cached_property
    def collectives(self) -> list[SsaValue]:
        """The results of the steps that call MPI."""
        return [value for value in self.ssa.all if value.step and value.step.grouping]

    @cached_property
    def communicated(self) -> set[SsaValue]:
        """Every value that depends on a collective."""
        return reached(self.collectives, lambda value: value.users)

    def groups_of(self, collective: SsaValue) -> Partition:
        assert collective.step and collective.step.op.over
        return self.partitions.of(collective.step.op.over)

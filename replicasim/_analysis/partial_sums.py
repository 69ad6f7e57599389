"""Within one grouping, the values that are partial sums, and those that come from one.

A partial sum starts at a product that contracts a piece of a weight with another piece, as a
row-parallel layer does. It stays one through ops that are linear in it.
"""

from replicasim._analysis.equality import Equality
from replicasim._analysis.linearity import Linearity, routes_of
from replicasim._analysis.partitions import Partition
from replicasim._analysis.ssa import SsaValue
from replicasim._analysis.updates import Updates


class PartialSums:
    """Differences are followed through one run, and not past a collective over these groups."""

    def __init__(
        self, equality: Equality, linearity: Linearity, updates: Updates, groups: Partition
    ) -> None:
        self._equality, self._linearity, self._updates = equality, linearity, updates
        self._groups = groups
        # For a partial sum, the product that started it.
        self.start: dict[SsaValue, SsaValue] = {}
        # For a value that a partial sum went into, linearly or not, the earliest such product.
        self.earliest: dict[SsaValue, SsaValue] = {}
        # What differs because the replicas' data does. A sum and a mean may both be meant for it.
        self._of_data: set[SsaValue] = set()
        self._after_sum: set[SsaValue] = set()
        self._order: dict[SsaValue, int] = {}
        for value in equality.ssa.all:
            self._visit(value)

    def _visit(self, value: SsaValue) -> None:
        step, equality = value.step, self._equality
        meets = (
            step and step.grouping and equality.partitions.of(step.grouping).overlaps(self._groups)
        )
        if (step and meets and step.op.reduces_by == "add") or not self._after_sum.isdisjoint(
            value.inputs
        ):
            self._after_sum.add(value)
        if equality.holds(value, self._groups):
            return
        if self._brings_data(value) or not self._of_data.isdisjoint(value.inputs):
            self._of_data.add(value)
        elif not meets:
            if start := self._carried(value) or (value if self._starts(value) else None):
                self.start[value] = start
                self._order.setdefault(start, len(self._order))
            earlier = [self.earliest[x] for x in value.inputs if x in self.earliest]
            if first := min(earlier, key=self._order.__getitem__, default=start):
                self.earliest[value] = first

    def _brings_data(self, value: SsaValue) -> bool:
        """Whether it is read from a stream, cut from a batch, or sent by a loop or a role."""
        if value.step is None:
            may_be = value.kind == "loop" or value.restricts
        else:
            op = value.step.op
            may_be = bool(op.stream_read or op.rounds) or op.cut_axis is not None
        return may_be and self._updates.variable_behind(value) is None

    def _carried(self, value: SsaValue) -> SsaValue | None:
        if self.start.keys().isdisjoint(value.inputs):
            return None
        if value.step is None:
            return next((self.start[x] for x in value.sides if x in self.start), None)
        for term in self._linearity.terms(value):
            differing = [x for x in term.factors + term.divisors if self._differs(x)]
            if len(differing) == 1 and differing[0] in term.factors and differing[0] in self.start:
                return self.start[differing[0]]
        return None

    def _differs(self, value: SsaValue) -> bool:
        return not self._equality.holds(value, self._groups)

    def _starts(self, value: SsaValue) -> bool:
        if value.step is None or value.step.op.elementwise or len(value.reads) != 2:
            return False
        terms = self._linearity.terms(value)
        if len(terms) != 1 or not all(map(self._differs, value.inputs)):
            return False
        routes = dict(zip(value.inputs, routes_of(value), strict=False))
        slots = [
            self._updates.variable_behind(x) for x in terms[0].factors if None in routes[x].axes
        ]
        # A variable that is never written may hold a replica's data, unless all that is computed
        # from it has met in a sum, or the program only predicts.
        is_model = value in self._after_sum or not self._updates.trained
        return any(slot and (is_model or slot.name in self._updates.trained) for slot in slots)

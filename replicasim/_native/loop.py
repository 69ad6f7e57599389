"""One pass over memory: which steps may share it, and the kernel that they then make."""

from __future__ import annotations

from copy import copy
from itertools import pairwise

from replicasim._ir.formula import Value
from replicasim._native.expression import linearised
from replicasim._native.forms import Access, Form, results_of
from replicasim._native.kernel import LANES, Kernel, Native, Spacing
from replicasim._program.storage import Window
from replicasim._support.arrays import Shape

# Past these, a kernel runs out of registers, and holds many tensors in memory at once.
_MOST_MEMBERS, _MOST_READ = 32, 12
# Past this, a lane's running sum in float32 loses digits that NumPy's pairwise sum keeps.
_LONGEST_FLOAT32_SUM = 2048

# A call, and where each of its results and inputs is in its loop's buffers.
Plan = tuple[Native, list[tuple[int, Window]], list[tuple[int, Window]]]


# A step's form, and the number of each of its buffers among those of the loop.
Member = tuple[Form, tuple[int, ...]]


class Loop:
    """It knows buffers only by number and never changes, so layers that repeat share it."""

    def __init__(self, form: Form, numbers: tuple[int, ...]) -> None:
        self.size, self._row, self._cuts = form.size, form.row, form.cuts
        self._members: tuple[Member, ...] = ()
        self._touched: dict[int, frozenset[Access]] = {}
        # What later members may read of each buffer that has been written.
        self._written: dict[int, frozenset[Access]] = {}
        # The buffers whose earlier contents it reads.
        self.read = frozenset[int]()
        self._add((form, numbers), *self._placed(form, numbers))

    def _add(self, member: Member, stores: list[Access], loads: list[Access]) -> None:
        """It replaces the containers, which a copy shares with its original."""
        touched, written, none = dict(self._touched), dict(self._written), frozenset[Access]()
        self.read |= {load.buffer for load in loads if load.buffer not in written}
        for access in stores + loads:
            touched[access.buffer] = touched.get(access.buffer, none) | {access}
        for store, at_end in zip(stores, member[0].at_end, strict=True):
            readable = written.get(store.buffer, none)
            written[store.buffer] = readable - {store} if at_end else readable | {store}
        self._members, self._touched, self._written = (*self._members, member), touched, written

    def joined(self, form: Form, numbers: tuple[int, ...], shares_tensor: bool) -> Loop | None:
        """The loop with one more member, if that is right and saves a pass."""
        saves = shares_tensor or not self._written.keys().isdisjoint(numbers)
        # A step on scalars, such as an optimiser's count, would otherwise cut the chain in two.
        if not (saves or form.size == 1 < self.size):
            return None
        if len(self._members) == _MOST_MEMBERS or len(self.read) >= _MOST_READ:
            return None
        if (cuts := self._cuts_with(form)) is None:
            return None
        stores, loads = self._placed(form, numbers)
        # An element that is written must be met in the same turn of the loop by every member.
        if any(load not in self._written.get(load.buffer, [load]) for load in loads):
            return None
        for store in stores:
            if self._touched.get(store.buffer, {store}) != {store}:
                return None
            if store not in self._written.get(store.buffer, [store]):
                return None
        longer = copy(self)
        longer._row, longer._cuts = self._row or form.row, cuts
        longer._add((form, numbers), stores, loads)
        return longer

    def _cuts_with(self, form: Form) -> frozenset[int] | None:
        """Where the loops would be cut, if they can also be this form's."""
        times, rest = divmod(self.size, form.size)
        # A smaller step works on a scalar, or on one number for each row.
        if rest or (times > 1 and (form.row or times not in (self._row, self.size))):
            return None
        row = self._row or form.row
        own = {cut * times for cut in form.cuts}
        cuts = self._cuts | own
        shortest = min(cuts, default=self.size)
        if form.row not in (0, row) or shortest < row:
            return None
        # Short rows would leave most lanes idle for members that had no such rows.
        alone = max(min(side, default=self.size) for side in (self._cuts, own))
        if shortest < LANES and shortest < alone and times == 1 and self.size > LANES**2:
            return None
        return None if any(b % a for a, b in pairwise(sorted(cuts))) else cuts

    def _placed(self, form: Form, numbers: tuple[int, ...]) -> tuple[list[Access], list[Access]]:
        """The form's stores and loads, in the loop's buffers and elements."""
        times = self.size // form.size
        stores, loads = (
            [Access(numbers[a.buffer], *a[1:]).repeated(times) for a in accesses]
            for accesses in (form.stores, form.loads)
        )
        return stores, loads

    def plan(self, dropped: frozenset[int]) -> Plan:
        """Its kernel, which does not store the buffers in `dropped`."""
        stored: dict[Access, Value] = {}
        for form, numbers in self._members:
            stores, loads = self._placed(form, numbers)
            inputs = [stored.get(a) or Value("load", detail=a, dtype=a.dtype) for a in loads]
            for store, value in zip(stores, results_of(form.op, stores, inputs), strict=True):
                # Each op rounds its result as if it had stored it. Storing rounds a column sum.
                stored[store] = value if value.kind == "column_sum" else value.rounded(store.dtype)
        stored = {store: value for store, value in stored.items() if store.buffer not in dropped}

        bounds = sorted({self.size, *self._cuts, 1}, reverse=True)
        shape = tuple(a // b for a, b in pairwise(bounds)) or (1,)
        expression = linearised(stored, lambda access: _spacing(access.strides(shape)))
        accesses = [*stored, *expression.loads]
        kernel = Kernel(
            tuple((a.dtype.name, _spacing(a.strides(shape))) for a in accesses),
            expression.nodes,
            expression.results,
            expression.kept,
            outer_loops=len(shape) - 1,
            has_vectors=shape[-1] >= LANES,
            remainder=shape[-1] % LANES,
            long_rows=self._row > _LONGEST_FLOAT32_SUM,
        )
        places = [(access.buffer, _window(access, shape)) for access in accesses]
        op = Native(kernel, shape, expression.numbers, expression.operations)
        return op, places[: len(stored)], places[len(stored) :]


def _spacing(strides: Shape) -> Spacing:
    if strides[-1]:
        return "dense" if strides[-1] == 1 else "strided"
    return "row" if any(strides) else "scalar"


def _window(access: Access, shape: Shape) -> Window:
    strides = access.strides(shape)
    extents = tuple(n if stride else 1 for n, stride in zip(shape, strides, strict=True))
    return Window(extents, strides, access.offset)

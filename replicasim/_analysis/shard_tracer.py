"""Find the sharding groups: the sets of shards that meet, and so must agree on element order."""

from collections.abc import Hashable, Iterator

from replicasim._analysis import element_order
from replicasim._analysis.element_order import Mark, Order, Origin, combined, marks, meet, order_of
from replicasim._analysis.order_flow import OrderFlow, loss_at
from replicasim._analysis.ssa import SsaForm, SsaValue
from replicasim._ir.spec import TensorSpec
from replicasim._program.program import Program, Step, walk
from replicasim._program.storage import Buffer, Lifetime, View
from replicasim._support.source import Source
from replicasim.errors import ProgramError


def whole_and_shard(step: Step) -> tuple[View, View] | None:
    """The two sides of a step that cuts a tensor into shards or puts one together."""
    if step.op.cuts_shard:
        return step.inputs[0], step.outputs[0]
    if step.op.joins_shards:
        return step.outputs[0], step.inputs[0]
    return None


class ShardTracer(OrderFlow):
    """Tells which views hold elements in a shard's order, and which of those orders are one.

    Order outlives `meta_shape`: a bucket of shards has none, yet what is cut from it again must
    line up with the shards that it then meets.
    """

    def __init__(self, program: Program) -> None:
        self._origins: dict[Hashable, Origin] = {}
        for slot in program.variables:
            self._declare(slot.view, slot.name, slot.source)
        for step in walk(program.steps):
            for view in step.inputs + step.outputs:
                self._declare(view, view.name, step.source)
            if step.op.joins_shards and _place(step.inputs[0]) not in self._origins:
                raise ProgramError.at(
                    f"{step.op.label} needs one shard, but '{step.inputs[0].name}' is "
                    f"{step.inputs[0].spec}.",
                    step.source,
                )
            self._join_operands(step)
        super().__init__(SsaForm(program))

        # The kinds of shard that a collective takes for ordinary tensors, in two ways.
        self.exchanged_as_shards: set[Hashable] = set()
        self.exchanged_without_meta_shape: set[Hashable] = set()
        # The steps of the second way, with the shards that each is given.
        self.plain_exchanges: list[tuple[Origin, Step]] = []
        self.faults: list[ProgramError] = []
        self._copies: dict[Hashable, Origin | None] = {}
        for value in self.ssa.all:
            if value.step and value.view:
                self._settle(value, value.step, value.view)
                self._follow_single_elements(value)

    def group_of(self, view: View) -> Origin | None:
        """A value that the views of one sharding group share; None for a view in none."""
        origin = self._origins.get(_place(view)) or self._copies.get(_place(view))
        return origin and origin.root

    def group(self, shard: View) -> Origin:
        """As `group_of`, for a view that has a `meta_shape`."""
        return self._origins[_place(shard)].root

    def read(self, view: View, value: SsaValue, step: Step) -> Order:
        if origin := self._origins.get(view.buffer):
            if view.spec.nelms == 1:
                return ()
            return element_order.viewed(order_of(origin), view.window, loss_at(step))
        if origin := self._origins.get(_place(view)):
            return order_of(origin)
        return super().read(view, value, step)

    def stored(self, value: SsaValue) -> Order:
        declared = value.view and value.view.buffer in self._origins
        return () if declared else super().stored(value)

    def _declare(self, view: View, name: str, source: Source) -> None:
        for place, spec in ((view.buffer, view.buffer.spec), (_place(view), view.spec)):
            if place not in self._origins and _is_shard(spec, view.buffer):
                length = spec.shape[-1] if spec.shape else 1
                self._origins[place] = Origin(name, source, spec.meta_shape, length)

    def _join_operands(self, step: Step) -> None:
        """Join the shards that an op pairs even if their kinds differ, which is then reported."""
        if whole_and_shard(step):
            return
        for out in step.outputs:
            for x in step.inputs:
                if (given := self._origins.get(_place(x))) is None:
                    continue
                if out.buffer.lifetime is Lifetime.REMOTE:
                    self._origins.setdefault(out.buffer, given)
                if (made := self._origins.get(_place(out))) and _pairs(step, x, out):
                    given.join(made)

    def _settle(self, value: SsaValue, step: Step, out: View) -> None:
        for view, given in value.operands:
            if (place := _place(view)) is not view.buffer and place in self._origins:
                # A part of a larger tensor, taken for a shard.
                whole = self._origins.get(view.buffer)
                found = (
                    element_order.viewed(order_of(whole), view.window, loss_at(step))
                    if whole
                    else super().read(view, given, step)
                )
                self._expect(found, order_of(self._origins[place]), step)
        for view, order, route in self.operands(value):
            if route.others == "exchanged" and not step.op.joins_shards:
                direct = view.spec.meta_shape and not step.op.cuts_shard
                kinds = self.exchanged_as_shards if direct else self.exchanged_without_meta_shape
                origins = [origin for mark in marks(order) for origin in mark.origins]
                kinds.update(origin.kind for origin in origins)
                if not direct:
                    self.plain_exchanges += ((origin, step) for origin in origins)

        order = self.computed(value)
        if out.buffer in self._origins or _place(out) in self._origins:
            self._expect(order, self.read(out, value, step), step)
        else:
            origin = next((mark.origins[0] for mark in marks(order)), None)
            is_copy = origin and order == order_of(origin) and out.spec.nelms == origin.length
            self._copies.setdefault(_place(out), origin if is_copy else None)

    def _follow_single_elements(self, start: SsaValue) -> None:
        """Find the plain collectives that shards of one element reach. They leave no order."""
        origins = (self._origins.get(_place(view)) for view in start.reads)
        singles = [origin for origin in origins if origin and origin.length == 1]
        pending, seen = [start] if singles else [], {start}
        while pending:
            value = pending.pop()
            if (step := value.step) and value.view:
                specs, out = [view.spec for view in step.inputs], value.view.spec
                if out.meta_shape or step.op.joins_shards:
                    continue
                routes = step.op.routes(out, specs, [None] * len(specs))
                if any(route.others == "exchanged" for route in routes):
                    self.plain_exchanges += ((origin, step) for origin in singles)
                    continue
                # Broadcast over a larger tensor, it is just a number.
                spreads = value is start and out.nelms > 1
                if not step.op.moves_data and (spreads or not step.op.elementwise):
                    continue
            pending += (user for user in value.users if user not in seen)
            seen.update(value.users)

    def _expect(self, found: Order, wanted: Order, step: Step) -> None:
        """Join the shards that `found` comes from to the one that it is taken for."""
        if found and wanted:
            both = combined(found, wanted, meet, loss_at(step))
            if lost := next((mark for mark in marks(both) if mark.loss), None):
                self.faults.append(_fault(step, next(marks(wanted)).origins[0], lost))


def _is_shard(spec: TensorSpec, buffer: Buffer) -> bool:
    """False for a stack of tensors that has a `meta_shape` only from a shard broadcast over it."""
    stacked = any(extent != 1 for extent in spec.shape[:-1])
    return bool(spec.meta_shape) and (not stacked or buffer.lifetime is Lifetime.REMOTE)


def _pairs(step: Step, x: View, out: View) -> bool:
    return (
        Lifetime.REMOTE in (x.buffer.lifetime, out.buffer.lifetime)
        or x.spec.meta_shape == out.spec.meta_shape != ()
        or (step.op.elementwise and x.spec.nelms == out.spec.nelms)
    )


def _place(view: View) -> Hashable:
    """All entries of a remote buffer share an order; parts of another buffer need not."""
    if view.buffer.lifetime is Lifetime.REMOTE or not view.path or view.is_whole:
        return view.buffer
    return view.buffer, view.window


def _fault(step: Step, shard: Origin, lost: Mark) -> ProgramError:
    assert lost.loss
    return ProgramError.at("\n  ".join(_explanation(step, shard, lost)), step.source)


def _explanation(step: Step, shard: Origin, lost: Mark) -> Iterator[str]:
    assert lost.loss
    strangers = [origin for origin in lost.origins if origin.kind != shard.kind]
    other = (strangers or [o for o in lost.origins if o is not shard] or lost.origins)[0]
    yield (
        f"{step.op.label} needs its elements in the order of a shard of {shard.meta_shape}, but "
        f"they come from the shard '{other.name}' ({other.source})"
        + (f", which is cut from {other.meta_shape}." if strangers else " in another order.")
    )
    if lost.loss != loss_at(step):
        yield f"The order cannot be followed through {lost.loss.label} ({lost.loss.source})."
    yield (
        "A shard holds some elements from every tile, so each must keep its place in it. "
        "To rearrange a tensor, all-gather it first."
    )

"""Follow element orders through a program, to a fixed point over its loops and runs."""

from collections.abc import Iterator, Sequence

from replicasim._analysis import element_order
from replicasim._analysis.element_order import Loss, Order, combined, either, meet
from replicasim._analysis.linearity import routes_of
from replicasim._analysis.ssa import SsaForm, SsaValue
from replicasim._ir.routes import Route
from replicasim._program.program import Step
from replicasim._program.storage import Lifetime, View, Window
from replicasim._support.source import Source
from replicasim._support.traversal import settle

# A join picks one of its inputs, so it never loses an order.
_NO_LOSS = Loss("", Source("", 0))


class OrderFlow:
    """The order of each value. A subclass says where orders start."""

    def __init__(self, ssa: SsaForm) -> None:
        self.ssa = ssa
        # Of all the storage, but for a step's result of just the view that it writes.
        self._orders: dict[SsaValue, Order] = {}
        settle(ssa.all, self._update)

    def _update(self, value: SsaValue) -> Sequence[SsaValue]:
        if (order := self.stored(value)) == self._orders.get(value, ()):
            return ()
        self._orders[value] = order
        return value.users

    def stored(self, value: SsaValue) -> Order:
        """The order that a value's readers find."""
        order = self.computed(value)
        view = value.view
        if order and value.step and view and _replaces_out_of_order(view):
            size, parts = view.buffer.spec.nelms, [(view.window, order)]
            return element_order.overwritten((), size, parts, loss_at(value.step))
        return order

    def read(self, view: View, value: SsaValue, step: Step) -> Order:
        """The order of an operand. A single element has none."""
        order = self._orders.get(value, ())
        if not order or view.spec.nelms == 1:
            return ()
        return element_order.viewed(order, view.window, loss_at(step))

    def operands(self, value: SsaValue) -> Iterator[tuple[View, Order, Route]]:
        """Each operand of a step's result that has an order, with its route to that result."""
        step, out = value.step, value.view
        assert step and out
        orders = [self.read(*pair, step) for pair in value.operands]
        if any(orders):
            found = zip(value.reads, orders, routes_of(value), strict=True)
            yield from (operand for operand in found if operand[1] or operand[2].filled)

    def computed(self, value: SsaValue) -> Order:
        """The order that follows from a value's inputs."""
        step, out = value.step, value.view
        if step is None or out is None:
            return self._joined(value)
        if not (operands := list(self.operands(value))):
            return ()
        loss, whole = loss_at(step), Window.dense(out.spec.shape)
        # Unless it is a shard, a tensor may get parts of unrelated shards from such an op.
        picks = any(route.others == "opaque" for *_, route in operands) and not out.spec.meta_shape
        order: Order = ()
        parts = []
        for view, given, route in operands:
            window = whole.sliced(route.filled) if route.filled else whole
            if route.others != "exchanged" and 0 not in window.shape:
                given = element_order.routed(given, view.spec.shape, route, window.shape, loss)
                if route.filled:
                    parts.append((window, given))
                else:
                    order = combined(order, given, either if picks else meet, loss)
        if parts:
            order = element_order.overwritten(order, out.spec.nelms, parts, loss)
        return order if out.spec.nelms > 1 else ()

    def _joined(self, value: SsaValue) -> Order:
        orders = [self._orders.get(source, ()) for source in value.inputs]
        if not any(orders):
            return ()
        new = value.inputs[0]
        if (
            value.patches
            and new.step
            and new.view
            and new.view.buffer.lifetime is not Lifetime.REMOTE
        ):
            size, parts = new.view.buffer.spec.nelms, [(new.view.window, orders[0])]
            return element_order.overwritten(orders[1], size, parts, loss_at(new.step))
        # Starting from its last order, it can only grow vaguer, and so settles.
        order = self._orders.get(value, ())
        for other in orders:
            order = combined(order, other, either, _NO_LOSS)
        return order


def loss_at(step: Step) -> Loss:
    return Loss(step.op.label, step.source)


def _replaces_out_of_order(view: View) -> bool:
    return view.covers_buffer and not view.window.is_dense

"""Plain slices that meet shards, whose elements are in another order."""

from collections.abc import Iterator

from replicasim._analysis.element_order import Order, Origin, marks, order_of
from replicasim._analysis.findings.finding import Finding, finding
from replicasim._analysis.order_flow import OrderFlow
from replicasim._analysis.ssa import SsaForm, SsaValue
from replicasim._program.program import walk


class _PlainSlices(OrderFlow):
    """Where the members' plain slices of tensors get to, before they meet a shard."""

    def __init__(self, ssa: SsaForm, cuts: dict[SsaValue, Origin]) -> None:
        self._cuts = cuts
        super().__init__(ssa)

    def stored(self, value: SsaValue) -> Order:
        if value in self._cuts:
            return order_of(self._cuts[value])
        return () if value.view and value.view.spec.meta_shape else super().stored(value)


def mixed_orders(ssa: SsaForm) -> Iterator[Finding]:
    cuts = {
        v: Origin(v.view.name, v.step.source, (), v.view.spec.nelms)
        for v in ssa.all
        if v.step and v.view and _is_plain_cut(v)
    }
    views = (view for step in walk(ssa.program.steps) for view in step.inputs + step.outputs)
    if not cuts or not any(view.spec.meta_shape for view in views):
        return
    plain = _PlainSlices(ssa, cuts)
    steps = {origin: value.step for value, origin in cuts.items()}
    for value in ssa.all:
        step = value.step
        if step is None or value.view is None:
            continue
        # An op that only moves data, such as concat, pairs no elements unless it writes a shard.
        operands = step.outputs if step.op.moves_data else step.inputs + step.outputs
        if not (step.op.elementwise or step.op.remote_buffer):
            operands = () if step.op.moves_data else step.inputs
        shards = {view.spec.nelms: view for view in reversed(operands) if view.spec.meta_shape}
        for view, given in value.operands:
            if (length := view.spec.nelms) not in shards or view.spec.meta_shape:
                continue
            if mark := next((m for m in marks(plain.read(view, given, step)) if not m.loss), None):
                cut = steps[mark.origins[0]]
                assert cut
                remedy = (
                    "Cut it with ops.collectives.replica_sharded_slice instead."
                    if not cut.op.traffic
                    else "Give it configure_output_for_replicated_tensor_sharding=True."
                )
                yield finding(
                    "mixed-shard-order",
                    view.name,
                    step.source,
                    f"{step.op.label} pairs the shard '{shards[length].name}' with '{view.name}', "
                    "a plain slice, but they hold different elements of their tensors.",
                    f"The slice is cut by {cut.op.label} ({cut.source}) as one run, while a shard "
                    "takes some elements from every tile.",
                    remedy,
                )


def _is_plain_cut(value: SsaValue) -> bool:
    op = value.step.op if value.step else None
    return bool(op and op.cuts and not op.cuts_shard and op.over and op.over.size > 1)

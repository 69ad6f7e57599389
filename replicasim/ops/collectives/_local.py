"""All-reduce between the IPUs of one replica, which needs no MPI."""

from collections.abc import Iterable, Iterator, Sequence

from replicasim._ir.locations import Placement
from replicasim._ir.node import add_node, numbered
from replicasim._ir.op import Op, bind_copy
from replicasim._ir.replica import Replica
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._support.arrays import Array, Call
from replicasim.errors import ProgramError, UndefinedValue
from replicasim.ops.collectives._reduce import reduction_of
from replicasim.ops.collectives._reduction import CollectiveOps, Reduction, wire_for


class LocalAllReduce(Op):
    reduction: Reduction
    ipus: tuple[int, ...]
    # Whether the op, and whether its gradient, reduces; if not, each tensor passes unchanged.
    forward: bool
    backward: bool
    name = "all_reduce"
    elementwise = strided = True
    widens_half = False

    def infer(self, *inputs: TensorSpec) -> Sequence[TensorSpec]:
        if len(set(inputs)) != 1:
            raise ProgramError("the tensors must have one shape and dtype.")
        return inputs

    def bind(self, replica: Replica, *operands: Array) -> Iterator[Call]:
        outputs, inputs = operands[: len(self.ipus)], operands[len(self.ipus) :]
        if not self.forward:
            yield from map(bind_copy, outputs, inputs)
            return
        wire = wire_for(self.reduction, inputs[0].dtype, False)
        rows = replica.scratch((len(inputs), *inputs[0].shape), wire.dtype)
        parts = [rows[index, ...] for index in range(len(inputs))]
        yield from map(bind_copy, parts, inputs)
        yield from wire.encode(rows)
        yield from wire.combine(parts[0], parts)
        yield from wire.decode(replica, parts[0], len(parts))
        yield from (bind_copy(out, parts[0]) for out in outputs)

    def grad(self, *operands: Tensor) -> Sequence[Tensor] | None:
        if self.reduction is not Reduction.ADD:
            return None
        mirror = LocalAllReduce(self.reduction, self.ipus, self.backward, self.forward)
        return mirror.apply_to(operands[: len(self.ipus)])

    def apply_to(self, ts: Sequence[Tensor]) -> list[Tensor]:
        node = add_node(self, numbered("ts", ts), spans_ipus=True)
        for t, output, ipu in zip(ts, node.outputs, self.ipus, strict=True):
            output._placement = Placement(ipu, node.placement.tile_set)
            t._placement = t._placement or output._placement
        return list(node.outputs)


def _all_reduce(
    ts: Iterable[Tensor],
    ipus: Iterable[int] | None,
    op: CollectiveOps,
    forward: bool,
    backward: bool,
) -> list[Tensor]:
    ts = list(ts)
    if not ts:
        raise ValueError("all_reduce needs at least one tensor.")
    (reduction,) = {reduction_of(t, op) for t in ts}
    try:
        ipus = tuple(t.ipu for t in ts) if ipus is None else tuple(ipus)
    except UndefinedValue as cause:
        raise ValueError(f"{cause} Please specify `ipus`.") from None
    if len(ipus) != len(ts):
        raise ValueError(f"There are {len(ts)} tensors, but {len(ipus)} IPUs.")
    return LocalAllReduce(reduction, ipus, forward, backward).apply_to(ts)


def all_reduce(
    ts: Iterable[Tensor], ipus: Iterable[int] | None = None, op: CollectiveOps = "add"
) -> list[Tensor]:
    """The reduction of `ts`, once on each of `ipus`: by default, where each tensor lies."""
    return _all_reduce(ts, ipus, op, forward=True, backward=True)


def all_reduce_identical_inputs(
    ts: Iterable[Tensor], ipus: Iterable[int] | None = None, op: CollectiveOps = "add"
) -> list[Tensor]:
    """The tensors unchanged, with `all_reduce` as their gradient."""
    return _all_reduce(ts, ipus, op, forward=False, backward=True)


def all_reduce_identical_grad_inputs(
    ts: Iterable[Tensor], ipus: Iterable[int] | None = None, op: CollectiveOps = "add"
) -> list[Tensor]:
    """As `all_reduce`, with gradients that pass unchanged."""
    return _all_reduce(ts, ipus, op, forward=True, backward=False)

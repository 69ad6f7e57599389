"""The ops of a recorded program. They have no kernels, and only answer what analyses ask."""

from collections.abc import Hashable, Sequence

from replicasim._ir import cost
from replicasim._ir.cost import Cost
from replicasim._ir.logical_work import KernelKind, LogicalWork
from replicasim._ir.op import Op
from replicasim._ir.spec import TensorSpec
from replicasim._ir.terms import Numbers, Term
from replicasim._ir.traffic import Pattern, Share, Traffic
from replicasim.ops._transfers.host import HostLoad
from replicasim.ops.collectives import _all_to_all, _broadcast, _gather, _permute, _reduce


class TorchOp(Op):
    """Any of PyTorch's ops. Its random numbers come from one of its inputs."""

    called: str
    # Its arguments that are not tensors.
    settings: Hashable = ()
    logical: LogicalWork = LogicalWork(KernelKind.REDUCTION)
    linear: tuple[Term, ...] = ()
    # One of its numbers came out of a tensor, by way of Python.
    takes_item: bool = False
    strided = True
    widens_half = False

    @property
    def label(self) -> str:
        return self.called

    def work(self, outputs: Sequence[TensorSpec], inputs: Sequence[TensorSpec]) -> LogicalWork:
        return self.logical

    def cost(self, *operands: TensorSpec) -> Cost:
        if self.logical.flops:
            return Cost(calls=1.5, flops=self.logical.flops, packed=sum(x.nbytes for x in operands))
        if self.logical.nbytes is not None:
            return Cost(calls=1, streamed=self.logical.nbytes)
        return cost.sweep(*operands) if self.elementwise else sum(map(cost.sweep, operands), Cost())

    def terms(self, inputs: Sequence[TensorSpec], numbers: Numbers) -> Sequence[Term]:
        return super().terms(inputs, numbers) if self.moves_data else self.linear


class Pointwise(TorchOp):
    elementwise = True


class Copy(Pointwise):
    moves_data = True


class Pack(TorchOp):
    moves_data = packs = True


class Decision(TorchOp):
    """Python compares its inputs or branches on them. With `settings`, it only reads them."""

    decides = True

    @property
    def effect(self) -> Hashable:
        return "decision"


COPY = Copy("copy_", logical=LogicalWork(KernelKind.POINTWISE))


class Load(HostLoad):
    name = "input"

    def work(self, outputs: Sequence[TensorSpec], inputs: Sequence[TensorSpec]) -> LogicalWork:
        return LogicalWork(KernelKind.ADDRESSING)


class AllReduce(_reduce.AllReduce):
    name = "all_reduce"


class Reduce(_reduce.AllReduce):
    """Only the root reads its result."""

    name, pattern = "reduce", Pattern.TREE

    @property
    def traffic(self) -> Traffic:
        return Traffic("reduce", self.pattern)


# PyTorch's buffers are flat, so the axes of these say nothing of how a tensor is cut.
class ReduceScatter(_reduce.ReduceScatter):
    name = "reduce_scatter"
    cut_axis = None  # type: ignore[assignment]


class AllGather(_gather.AllGather):
    name = "all_gather"
    gathered_axis = None


class Gather(AllGather):
    """Only the root reads its result."""

    @property
    def traffic(self) -> Traffic:
        return Traffic("gather", self.pattern)


class AllToAll(_all_to_all.AllToAll):
    name = "all_to_all"
    cut_axis = gathered_axis = None  # type: ignore[assignment]


class Broadcast(_broadcast.Broadcast):
    name = "broadcast"


class Scatter(_broadcast.Broadcast):
    """Each member reads its own part of the root's tensor."""

    def made_from(self, position: int) -> Share:
        return Share((self.root,), position)

    @property
    def traffic(self) -> Traffic:
        return Traffic("scatter", self.pattern)


class Transfer(_permute.Permute):
    name = "send_recv"

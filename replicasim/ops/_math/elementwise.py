"""What elementwise ops share: broadcasting, and its gradient."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np

from replicasim._ir import cost
from replicasim._ir.cost import Cost
from replicasim._ir.formula import Domain, Value
from replicasim._ir.node import apply
from replicasim._ir.op import Op, bind_copy
from replicasim._ir.replica import Replica
from replicasim._ir.routes import Route, aligned
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._ir.terms import linear_in_first
from replicasim._kernels.blocked import BLOCK
from replicasim._kernels.rows import bind_sum, sum_domain
from replicasim._support.arrays import Array, Call, Shape
from replicasim.errors import ProgramError


def broadcast_shape(*shapes: Shape) -> Shape:
    if len(set(shapes)) == 1:
        return shapes[0]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ProgramError("the shapes do not broadcast together.") from None


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(own in (1, extent) for own, extent in pairs)


def require_one_dtype(*specs: TensorSpec) -> None:
    if len({spec.dtype for spec in specs}) > 1:
        raise ProgramError("the dtypes differ, and none is promoted. Convert one with ops.cast.")


def shared_meta_shape(*specs: TensorSpec) -> Shape:
    """The meta shape of those inputs that are shards."""
    meta_shapes = {spec.meta_shape for spec in specs} - {()}
    if len(meta_shapes) > 1:
        raise ProgramError("these are shards of tensors of different shapes.")
    return meta_shapes.pop() if meta_shapes else ()


class Elementwise(Op):
    """Inputs of one dtype that broadcast together. For most, `ufunc` is the whole kernel."""

    elementwise = strided = True
    ufunc: ClassVar[np.ufunc]
    # For estimates: the kernel's calls after the first that read one array, and two; and the time
    # of its arithmetic, as a multiple of that of `exp`.
    further_passes: ClassVar[tuple[int, int]] = (0, 0)
    exponentials: ClassVar[float] = 0
    # The arrays of one block each that the kernel works in.
    spare_blocks: ClassVar[float] = 0

    def infer(self, *inputs: Any, **_: Any) -> TensorSpec:
        first: TensorSpec = inputs[0]
        if all(spec == first for spec in inputs[1:]):
            return first
        require_one_dtype(*inputs)
        shape = broadcast_shape(*(spec.shape for spec in inputs))
        return TensorSpec(shape, first.dtype, shared_meta_shape(*inputs))

    def bind(self, replica: Replica, *operands: Any, **_: Any) -> Iterable[Call]:
        yield partial(self.ufunc, *operands[1:], out=operands[0])

    def cost(self, *operands: Any, **_: Any) -> Cost:
        unary, binary = self.further_passes
        out = operands[0]
        work = cost.passes(out, unary, binary) + cost.exponentials(out, self.exponentials)
        block = min(out.nelms, BLOCK) * out.dtype.as_numpy().itemsize
        return super().cost(*operands) + work + Cost(scratch=self.spare_blocks * block)


class Numeric(Elementwise):
    """Arithmetic that has no meaning for bool."""

    def check(self, *inputs: TensorSpec) -> None:
        if inputs[0].dtype.name == "bool":
            raise ProgramError("it needs numbers, not bool.")


class Real(Numeric):
    """Arithmetic that has no meaning for bool or complex numbers."""

    def check(self, *inputs: TensorSpec) -> None:
        super().check(*inputs)
        if inputs[0].dtype.is_complex:
            raise ProgramError("it needs real numbers.")


class BroadcastTo(Op):
    shape: Shape
    elementwise = strided = moves_data = True

    def infer(self, x: TensorSpec) -> TensorSpec:
        return TensorSpec(self.shape, x.dtype)

    def bind(self, replica: Replica, out: Array, x: Array) -> Iterable[Call]:
        yield bind_copy(out, x)

    def formula(self, x: Value) -> Value:
        return x

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return sum_to(g, x.shape)


class SumTo(Op):
    """The sum over the axes along which `shape` was broadcast."""

    shape: Shape
    strided = True

    def infer(self, x: TensorSpec) -> TensorSpec:
        return TensorSpec(self.shape, x.dtype)

    def bind(self, replica: Replica, out: Array, x: Array) -> Iterable[Call]:
        kept = out[(None,) * (x.ndim - out.ndim) + (...,)]
        axes = tuple(axis for axis in range(x.ndim) if kept.shape[axis] != x.shape[axis])
        yield bind_sum(kept, x, axes)

    def domain(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> Domain | None:
        (out,), (x,) = outputs, inputs
        kept = (1,) * (x.spec.rank - len(self.shape)) + self.shape
        return sum_domain(out, x, [axis for axis, extent in enumerate(kept) if extent == 1])

    def formula(self, x: Value) -> Value:
        return x.sum()

    def cost(self, out: TensorSpec, x: TensorSpec) -> Cost:
        return cost.reduction(out, x, along_rows=out.shape[-1:] != x.shape[-1:])

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return broadcast_to(g, x.shape)

    def routes(
        self, out: TensorSpec, inputs: Sequence[TensorSpec], constants: Sequence[Array | None]
    ) -> Sequence[Route]:
        summed = [axis for axis, extent in enumerate(self.shape) if extent == 1]
        return [aligned(out, inputs[0], summed, "reduced")]

    terms = linear_in_first


def broadcast_to(t: Tensor, shape: Shape) -> Tensor:
    return t if t.shape == shape else apply(BroadcastTo(shape), t=t)


def sum_to(g: Tensor, shape: Shape) -> Tensor:
    """The gradient of an operand of this shape that was broadcast to `g`'s."""
    return g if g.shape == shape else apply(SumTo(shape), g=g)

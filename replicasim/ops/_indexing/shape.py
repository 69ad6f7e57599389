"""Ops that rearrange or select elements. The forms that end in an underscore give views."""

import math
import operator
from collections.abc import Iterable

from replicasim._ir.node import add_node, apply, check_tensors, derived_name
from replicasim._ir.op import V, ViewOp
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._support.arrays import Shape
from replicasim.errors import ProgramError


class Reshape(ViewOp):
    shape: Shape

    def infer(self, x: TensorSpec) -> TensorSpec:
        if min(self.shape, default=0) < 0 or math.prod(self.shape) != x.nelms:
            raise ProgramError(f"its {x.nelms} elements do not fill the shape {self.shape}.")
        return TensorSpec(self.shape, x.dtype)

    def view(self, x: V) -> V | None:
        return x.reshape(self.shape)

    def undo(self, y: V, shape: Shape) -> V | None:
        return y.reshape(shape)

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return reshaped(g, x.shape)


class Transpose(ViewOp):
    permutation: Shape

    def infer(self, x: TensorSpec) -> TensorSpec:
        if sorted(self.permutation) != list(range(x.rank)):
            raise ProgramError(f"{self.permutation} is not a permutation of its {x.rank} axes.")
        return TensorSpec((x.shape[axis] for axis in self.permutation), x.dtype)

    @property
    def inverse(self) -> Shape:
        return tuple(map(self.permutation.index, range(len(self.permutation))))

    def view(self, x: V) -> V | None:
        return x.transpose(self.permutation)

    def undo(self, y: V, shape: Shape) -> V | None:
        return y.transpose(self.inverse)

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return transpose(g, self.inverse)


def reshaped(t: Tensor, shape: Iterable[int]) -> Tensor:
    """`reshape` for other ops' use: extents may be 0, and the same shape adds no op."""
    shape = tuple(shape)
    return t if t.shape == shape else apply(Reshape(shape), derived_name(t, "reshaped"), t=t)


def _reshape(t: Tensor, shape: Iterable[int], in_place: bool) -> Tensor:
    check_tensors(t=t)
    extents = [operator.index(extent) for extent in shape]
    if any(extent == 0 or extent < -1 for extent in extents):
        raise ValueError(f"Invalid shape value in {shape}: each must be positive or -1.")
    if extents.count(-1) > 1:
        raise ValueError(f"A shape can have at most one '-1', but this is {shape}.")
    if -1 in extents and t.nelms % math.prod(extents) == 0:
        extents[extents.index(-1)] = t.nelms // -math.prod(extents)
    return _view(Reshape(tuple(extents)), t, "reshaped", in_place)


def _transpose(t: Tensor, permutation: Iterable[int] | None, in_place: bool) -> Tensor:
    check_tensors(t=t)
    axes = range(t.rank)[::-1] if permutation is None else [*map(operator.index, permutation)]
    if too_large := tuple(axis for axis in axes if axis >= t.rank):
        raise ValueError(f"A permutation's entries must be less than rank {t.rank}: {too_large}.")
    return _view(Transpose(tuple(a + t.rank if a < 0 else a for a in axes)), t, "T", in_place)


def _view(op: ViewOp, t: Tensor, suffix: str, in_place: bool) -> Tensor:
    return add_node(op, {"t": t}, [derived_name(t, suffix)], in_place=in_place).outputs[0]


def reshape(t: Tensor, shape: Iterable[int]) -> Tensor:
    """A copy of `t` in another shape, in row-major order. One extent may be -1."""
    return _reshape(t, shape, in_place=False)


def reshape_(t: Tensor, shape: Iterable[int]) -> Tensor:
    """As `reshape`, but a view of `t`."""
    return _reshape(t, shape, in_place=True)


def flatten(t: Tensor) -> Tensor:
    """A copy of `t` with one axis."""
    check_tensors(t=t)
    return _view(Reshape((t.nelms,)), t, "reshaped", in_place=False)


def flatten_(t: Tensor) -> Tensor:
    """As `flatten`, but a view of `t`."""
    check_tensors(t=t)
    return _view(Reshape((t.nelms,)), t, "reshaped", in_place=True)


def transpose(t: Tensor, permutation: Iterable[int] | None = None) -> Tensor:
    """A copy of `t` with its axes permuted, by default reversed."""
    return _transpose(t, permutation, in_place=False)


def transpose_(t: Tensor, permutation: Iterable[int] | None = None) -> Tensor:
    """As `transpose`, but a view of `t`."""
    return _transpose(t, permutation, in_place=True)


def squeeze(t: Tensor, axes: Iterable[int] | None = None) -> Tensor:
    """A copy of `t` without the listed axes of extent 1, or without all such axes."""
    check_tensors(t=t)
    listed = [a for a, extent in enumerate(t.shape) if extent == 1] if axes is None else [*axes]
    for axis in listed:
        if not -t.rank <= axis < t.rank or t.shape[axis] != 1:
            raise ValueError(f"The shape {t.shape} has no axis {axis} of extent 1 to squeeze.")
    dropped = {axis % t.rank for axis in listed}
    if len(dropped) != len(listed):
        raise ValueError(f"The axes to squeeze hold a duplicate: {listed}.")
    shape = tuple(extent for axis, extent in enumerate(t.shape) if axis not in dropped)
    return _view(Reshape(shape), t, "reshaped", in_place=False)

"""Ops that send each element to the position that its index names along one axis."""

import operator
from collections.abc import Sequence
from typing import Any, Literal, get_args

import numpy as np

from replicasim._ir.node import add_node, apply, check_tensors, numbered
from replicasim._ir.op import Op
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._support.arrays import Array, Shape
from replicasim._support.choices import check_choice
from replicasim.errors import ProgramError
from replicasim.ops._axes import checked_axis
from replicasim.ops._indexing.indices import require_integers
from replicasim.ops._math.elementwise import require_one_dtype
from replicasim.ops._nn.fused import FusedGradient

ScatterReduction = Literal["sum", "min", "max", "none"]
_COMBINE: dict[str, np.ufunc] = {"sum": np.add, "min": np.minimum, "max": np.maximum}
_Index = tuple[Array, ...]


def _with_extent(shape: Shape, axis: int, extent: int) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


class ScatterReduce(Op):
    """Its inputs are the data, the indices and, if there is no `extent`, the initial values."""

    reduction: str
    axis: int
    extent: int | None
    # The indices stand for all of the data, and may be one vector. Otherwise, for a corner of it.
    broadcasts: bool
    strided = True

    def infer(
        self, data: TensorSpec, indices: TensorSpec, *initial: TensorSpec, **_: Any
    ) -> TensorSpec:
        if self.broadcasts:
            length = data.shape[self.axis]
            vectors = (length,), _with_extent((1,) * data.rank, self.axis, length)
            if indices.shape not in (data.shape, *vectors):
                raise ProgramError(
                    f"the indices must have the data's shape, or be one vector of {length} "
                    f"along axis {self.axis}."
                )
        elif indices.rank > data.rank or any(map(operator.gt, indices.shape, data.shape)):
            raise ProgramError("the indices must not exceed the values, in rank or on any axis.")
        if self.extent is None:
            return TensorSpec(initial[0].shape, initial[0].dtype)
        sent = data.shape if self.broadcasts else indices.shape + data.shape[indices.rank :]
        return TensorSpec(_with_extent(sent, self.axis, self.extent), data.dtype)

    def check(self, data: TensorSpec, indices: TensorSpec, *initial: TensorSpec, **_: Any) -> None:
        require_integers("indices", indices)
        require_one_dtype(data, *initial)
        sent = data.shape if self.broadcasts else indices.shape
        result = self.infer(data, indices, *initial)
        if not len(sent) == data.rank == result.rank:
            raise ProgramError("its operands must have one rank.")
        if any(map(operator.gt, _with_extent(sent, self.axis, 0), result.shape)):
            raise ProgramError(f"the indices exceed the result on an axis other than {self.axis}.")

    def destinations(self, data: Array, indices: Array, result: Array) -> tuple[_Index, _Index]:
        """Where the elements with an index in range come from and go to, as NumPy indices."""
        if self.broadcasts and indices.shape != data.shape:
            along_axis = indices.reshape(_with_extent((1,) * data.ndim, self.axis, indices.size))
            indices = np.broadcast_to(along_axis, data.shape)
        sources = np.nonzero((indices >= 0) & (indices < result.shape[self.axis]))
        targets = (*sources[: self.axis], indices[sources], *sources[self.axis + 1 :])
        return sources, targets

    def compute(self, data: Array, indices: Array, *initial: Array, **_: Any) -> Array:
        if self.extent is None:
            result = initial[0].copy()
        else:
            sent = data.shape if self.broadcasts else indices.shape
            result = np.zeros(_with_extent(sent, self.axis, self.extent), data.dtype)
        sources, targets = self.destinations(data, indices, result)
        if not len(sources[0]):
            return result
        flat, values = result.reshape(-1), data[sources]
        positions = np.ravel_multi_index(targets, result.shape)
        # A minimum or maximum with no initial values starts from one of its own elements.
        if self.reduction == "none" or (self.reduction != "sum" and not initial):
            flat[positions] = values
        if self.reduction != "none":
            _COMBINE[self.reduction].at(flat, positions, values)
        return result

    def grad(
        self, g: Tensor, y: Tensor, data: Tensor, indices: Tensor, *initial: Tensor, **_: Any
    ) -> Sequence[Tensor | None]:
        inputs = {"g": g, "indices": indices}
        if self.reduction in ("min", "max"):
            inputs |= {"result": y, "data": data} | numbered("initial_values", initial)
        of_data, of_initial = add_node(ScatterReduceGrad(self, data.shape), inputs).outputs
        return [of_data, None, of_initial] if initial else [of_data, None]


class Scatter(ScatterReduce):
    moves_data = True


class ScatterReduceGrad(FusedGradient):
    """The gradients of the data and of the initial values."""

    forward: ScatterReduce
    shape: Shape
    strided = True
    results = 2

    def infer(self, g: TensorSpec, *others: TensorSpec, **_: Any) -> Sequence[TensorSpec]:
        return TensorSpec(self.shape, g.dtype), g

    def compute(self, g: Array, indices: Array, *compared: Array, **_: Any) -> tuple[Array, Array]:
        of_data, of_initial = np.zeros(self.shape, g.dtype), g.copy()
        sources, targets = self.forward.destinations(of_data, indices, g)
        arriving = g[targets]
        if self.forward.reduction == "none":
            of_initial[targets] = 0
        elif compared:
            result, data, *initial = compared
            arriving[data[sources] != result[targets]] = 0
            if initial:
                of_initial[initial[0] != result] = 0
        of_data[sources] = arriving
        return of_data, of_initial


def scatter(
    t: Tensor,
    indices: Tensor,
    values: Tensor,
    axis: int = 0,
    available_memory_proportion: float | None = None,
) -> Tensor:
    """A copy of `t` with `values` written at `indices` along `axis`, as by `torch.scatter`.

    An index out of range, or negative, writes nothing. Of repeated indices, the last wins.
    """
    check_tensors(t=t, indices=indices, values=values)
    op = Scatter("none", checked_axis("scatter", t, axis), extent=None, broadcasts=False)
    return apply(op, values=values, indices=indices, t=t)


def scatter_reduce(
    data: Tensor,
    indices: Tensor,
    reduction: ScatterReduction,
    initial_values: Tensor | None = None,
    axis: int = 0,
    axis_size: int | None = None,
    enable_index_broadcast: bool = True,
    available_memory_proportion: float | None = None,
) -> Tensor:
    """`data` sent to `indices` along `axis`, and combined there with `initial_values`, if any.

    Without those the axis has `axis_size` entries, and any that receives nothing is 0. With
    `enable_index_broadcast`, `indices` has `data`'s shape or is one vector that moves whole
    slices; otherwise its shape is as for `scatter`. The reduction `"none"` overwrites.
    """
    inputs = {"data": data, "indices": indices}
    if initial_values is not None:
        inputs["initial_values"], axis_size = initial_values, None
    elif axis_size is None or (axis_size := operator.index(axis_size)) < 0:
        raise ValueError(f"Give initial_values, or an axis_size of 0 or more, not {axis_size}.")
    check_tensors(**inputs)
    check_choice("reduction", reduction, get_args(ScatterReduction))
    axis = checked_axis("scatter_reduce", data, axis)
    return apply(ScatterReduce(reduction, axis, axis_size, bool(enable_index_broadcast)), **inputs)

"""Pools. A window is a box, so each reduces along one spatial axis after another."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import product
from typing import Any, get_args

import numpy as np

from replicasim._ir.cost import Cost
from replicasim._ir.formula import Domain, Value
from replicasim._ir.lowering import Operand
from replicasim._ir.node import apply, check_tensors, op_error
from replicasim._ir.op import Op
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._support.arrays import Array
from replicasim._support.choices import check_choice
from replicasim.errors import ProgramError
from replicasim.ops._nn.windows import PadType, Slide, fitted, integers, slides, spatial_extents

# A native kernel reads every tap at once. Larger windows gain from taking the axes in turn.
_MOST_TAPS = 9


class Pool(Op):
    axes: tuple[Slide, ...]
    float_only = strided = True

    def infer(self, x: TensorSpec) -> TensorSpec:
        return TensorSpec((*x.shape[:2], *(slide.outputs for slide in self.axes)), x.dtype)

    def domain(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> Domain | None:
        taps = _taps(inputs[0], self.axes)
        return Domain(outputs[0].spec.shape, outputs, taps) if taps else None

    def cost(self, *operands: TensorSpec) -> Cost:
        """A strided pass for each kernel position on each axis."""
        taps = sum(slide.kernel for slide in self.axes)
        return Cost(calls=6, elements=min(spec.nelms for spec in operands)) * taps


class PoolGrad(Pool):
    def infer(self, g: TensorSpec, *_: Any) -> TensorSpec:
        return TensorSpec((*g.shape[:2], *(slide.extent for slide in self.axes)), g.dtype)


class AveragePool(Pool):
    def compute(self, x: Array) -> Array:
        for axis, slide in enumerate(self.axes, 2):
            x = _reduce(np.add, 0, x, axis, slide)
        x /= _divisors(self.axes)
        return x

    def formula(self, *taps: Value) -> Value:
        return reduce(Value.__add__, taps) / len(taps)

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return apply(AveragePoolGrad(self.axes), g=g)


class AveragePoolGrad(PoolGrad):
    def compute(self, g: Array) -> Array:
        g = np.divide(g, _divisors(self.axes), dtype=g.dtype)
        for axis, slide in enumerate(self.axes, 2):
            spread = _filled(g, axis, slide.extent, 0)
            for _, windows, elements in slide.taps():
                spread[_along(axis, elements)] += g[_along(axis, windows)]
            g = spread
        return g

    def domain(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> Domain | None:
        taps = _taps(outputs[0], self.axes, disjoint=True)
        return Domain(inputs[0].spec.shape, taps, inputs) if taps else None

    def formula(self, g: Value) -> Sequence[Value]:
        count = math.prod(slide.kernel for slide in self.axes)
        return [g / count] * count

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return apply(AveragePool(self.axes), g=g)


class MaxPool(Pool):
    def compute(self, x: Array) -> Array:
        return _maxima(x, self.axes)[-1]

    def formula(self, *taps: Value) -> Value:
        return reduce(Value.maximum, taps)

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return apply(MaxPoolGrad(self.axes), g=g, t=x)


class MaxPoolGrad(PoolGrad):
    def compute(self, g: Array, x: Array) -> Array:
        stages = _maxima(x, self.axes)
        for axis, slide in reversed(list(enumerate(self.axes, 2))):
            maxima, before = stages.pop(), stages[-1]
            spread = np.zeros_like(before)
            for _, windows, elements in slide.taps():
                source, target = _along(axis, windows), _along(axis, elements)
                spread[target] += np.where(before[target] == maxima[source], g[source], 0)
            g = spread
        return g

    def domain(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> Domain | None:
        g, x = inputs
        spread, taps = (_taps(t, self.axes, disjoint=True) for t in (outputs[0], x))
        return Domain(g.spec.shape, spread, [g, *taps]) if taps else None

    def formula(self, g: Value, *taps: Value) -> Sequence[Value]:
        largest = reduce(Value.maximum, taps)
        return [tap.equals(largest).choose(g, 0) for tap in taps]

    def grad(self, *_: Any) -> None:
        raise ProgramError("max_pool can be differentiated only once.")


def _taps(x: Operand, axes: Sequence[Slide], disjoint: bool = False) -> list[Operand]:
    """Each kernel position's elements, or none if windows reach into padding.

    With `disjoint`, there are none unless each element is in exactly one window.
    """
    if math.prod(slide.kernel for slide in axes) > _MOST_TAPS:
        return []
    keys = []
    for slide in axes:
        keys.append([key for _, windows, key in slide.taps() if windows == slice(0, slide.outputs)])
        tiles = (slide.stride, slide.dilation) == (slide.kernel, 1)
        covers = tiles and slide.kernel * slide.outputs == slide.extent
        if len(keys[-1]) < slide.kernel or (disjoint and not covers):
            return []
    return [x[slice(None), slice(None), *key] for key in product(*keys)]


def _along(axis: int, index: slice | Array) -> tuple[slice | Array, ...]:
    return (slice(None),) * axis + (index,)


def _filled(like: Array, axis: int, extent: int, value: float) -> Array:
    return np.full((*like.shape[:axis], extent, *like.shape[axis + 1 :]), value, like.dtype)


def _reduce(ufunc: np.ufunc, identity: float, x: Array, axis: int, slide: Slide) -> Array:
    result = _filled(x, axis, slide.outputs, identity)
    for _, windows, elements in slide.taps():
        reached = result[_along(axis, windows)]
        ufunc(reached, x[_along(axis, elements)], out=reached)
    return result


def _maxima(x: Array, axes: Sequence[Slide]) -> list[Array]:
    """`x`, then what it is after pooling along each axis."""
    stages = [x]
    for axis, slide in enumerate(axes, 2):
        stages.append(_reduce(np.maximum, -np.inf, stages[-1], axis, slide))
        stages[-1][_along(axis, _sizes(slide) == 0)] = 0
    return stages


def _sizes(slide: Slide) -> Array:
    """How many real elements each window holds."""
    return _reduce(np.add, 0, np.ones(slide.extent, np.float32), 0, slide)


def _divisors(axes: Sequence[Slide]) -> Array:
    return np.maximum(reduce(np.multiply.outer, map(_sizes, axes)), 1)


def _pool(
    kind: type[Pool],
    t: Tensor,
    auto_pad: PadType,
    ceil_mode: bool,
    **arguments: Sequence[int] | None,
) -> Tensor:
    check_tensors(t=t)
    check_choice("auto_pad", auto_pad, get_args(PadType), KeyError)
    given = {name: integers(name, values) for name, values in arguments.items()}

    def per_axis(name: str, length: int, neutral: int) -> tuple[int, ...]:
        if set(given[name][length:]) - {neutral}:
            raise ProgramError(f"{name} is {given[name]}, but takes at most {length} entries here.")
        return fitted(given[name], length, neutral)

    try:
        extents, kernel = spatial_extents(t.shape), given["kernel_size"]
        rank = len(extents)
        if len(kernel) != rank:
            raise ProgramError(f"kernel_size is {kernel}, but the data is {rank}-D.")
        if any(given["out_pads"]) or set(given["in_dilations"]) - {1}:
            raise ProgramError(
                "out_pads other than 0 and in_dilations other than 1 are not supported."
            )
        stride, dilation = per_axis("stride", rank, 1), per_axis("dilation", rank, 1)
        padding = per_axis("padding", 2 * rank, 0)
        axes = slides(extents, kernel, stride, padding, dilation, auto_pad, ceil_mode)
    except ProgramError as cause:
        raise op_error(kind.name, cause, [t]) from None
    return apply(kind(axes), t=t)


def average_pool(
    t: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] | None = None,
    padding: Sequence[int] | None = None,
    out_pads: Sequence[int] | None = None,
    dilation: Sequence[int] | None = None,
    in_dilations: Sequence[int] | None = None,
    auto_pad: PadType = "not_set",
    ceil_mode: bool = False,
) -> Tensor:
    """The mean of each window of `t`, of shape `(N, C, *spatial)`. The default stride is 1.

    `padding` is ordered as for `conv`, and takes no part in the mean: a window of nothing else
    gives 0. `ceil_mode` keeps a last window that overhangs the end. `out_pads` and `in_dilations`
    must be absent or neutral.
    """
    return _pool(
        AveragePool,
        t,
        auto_pad,
        ceil_mode,
        kernel_size=kernel_size,
        stride=stride,
        padding=padding,
        out_pads=out_pads,
        dilation=dilation,
        in_dilations=in_dilations,
    )


def max_pool(
    t: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] | None = None,
    padding: Sequence[int] | None = None,
    out_pads: Sequence[int] | None = None,
    dilation: Sequence[int] | None = None,
    in_dilations: Sequence[int] | None = None,
    auto_pad: PadType = "not_set",
    ceil_mode: bool = False,
    storage_order: str = "row",
) -> Tensor:
    """The maximum of each window of `t`, with the windows of `average_pool`.

    Every element that equals its window's maximum gets all of that window's gradient.
    """
    check_tensors(t=t)
    if storage_order == "column":
        raise op_error(MaxPool.name, "storage_order 'column' is not supported.", [t])
    if storage_order != "row":
        raise KeyError(f"storage_order must be 'row', not {storage_order!r}.")
    return _pool(
        MaxPool,
        t,
        auto_pad,
        ceil_mode,
        kernel_size=kernel_size,
        stride=stride,
        padding=padding,
        out_pads=out_pads,
        dilation=dilation,
        in_dilations=in_dilations,
    )

"""Convolution and its two transposes, as matrix products with the data's windows.

The three are the derivatives of one form, `sum(conv(data, weight) * responses)`, so each one's
gradients are the other two.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from replicasim._ir import cost
from replicasim._ir.cost import Cost
from replicasim._ir.logical_work import LogicalWork, Product, matrix_product
from replicasim._ir.node import apply, check_tensors, op_error
from replicasim._ir.op import Op, bind_copy
from replicasim._ir.replica import Replica
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._ir.terms import PRODUCT, Numbers, Term
from replicasim._kernels.rows import multiplier
from replicasim._support.arrays import Array, Call
from replicasim.errors import ProgramError
from replicasim.ops._math.elementwise import require_one_dtype
from replicasim.ops._nn.conv_geometry import Geometry, Settings

# Windows overlap, so unfolding a whole batch could take many times its memory. Samples are
# unfolded in runs of about this many elements.
_UNFOLDED_ELEMENTS = 2**19


class Unfolding(NamedTuple):
    """Some samples' windows, as the columns of a matrix for each sample and group."""

    samples: slice
    matrices: Array
    # For each kernel position, its part of the matrices and the data that belongs there.
    pairs: list[tuple[Array, Array]]
    # The parts of the matrices that stand for padding. Those in `pairs` may overlap them.
    gaps: list[Array]

    def unfold(self) -> Iterator[Call]:
        yield from (bind_copy(part, data) for part, data in self.pairs)
        yield from (partial(gap.fill, 0) for gap in self.gaps)

    def fold(self) -> Iterator[Call]:
        """Add the windows onto the data."""
        yield from (partial(gap.fill, 0) for gap in self.gaps)
        yield from (partial(np.add, data, part, out=data) for part, data in self.pairs)


class Convolution(Op):
    geometry: Geometry
    float_only = multiplies = True

    def check(self, *inputs: Any, **_: Any) -> None:
        require_one_dtype(*inputs)

    def grouped(self, array: Array, axis: int) -> Array:
        """`array` with its channels, on `axis`, split into groups and what follows flattened."""
        shape = array.shape
        rows, columns = shape[axis] // self.geometry.groups, math.prod(shape[axis + 1 :])
        return array.reshape(*shape[:axis], self.geometry.groups, rows, columns)

    def unfoldings(self, replica: Replica, data: Array) -> Iterator[Unfolding]:
        """The batch in runs of samples, which take turns in one scratch array."""
        axes, (batch, channels) = self.geometry.axes, data.shape[:2]
        kernel, counts = [a.kernel for a in axes], [a.outputs for a in axes]
        sample = (channels, *kernel, *counts)
        run = _samples_at_once(batch, math.prod(sample))
        scratch = replica.scratch((run, *sample), data.dtype)
        taps = [tuple(zip(*tap, strict=True)) for tap in product(*(a.taps() for a in axes))]
        if is_flat := self._only_shifts():
            data = data.reshape(batch, channels, math.prod(data.shape[2:]))
            taps = [(tap, *(_through(cut, counts) for cut in cuts)) for tap, *cuts in taps]
        rows = channels // self.geometry.groups * math.prod(kernel)
        for start in range(0, batch, run):
            samples = slice(start, start + run)
            windows = scratch[: batch - start]
            parts = windows.reshape(*windows.shape[: -len(axes)], math.prod(counts))
            pairs = [
                ((parts if is_flat else windows)[..., *tap, *reached], data[samples, :, *elements])
                for tap, reached, elements in taps
            ]
            matrices = windows.reshape(len(windows), self.geometry.groups, rows, math.prod(counts))
            yield Unfolding(samples, matrices, pairs, list(self._gaps(windows)))

    def _only_shifts(self) -> bool:
        """Whether each kernel position meets a channel's elements in one run, apart from padding.

        NumPy takes a long run several times faster than the same elements in short rows.
        """
        first, *others = self.geometry.axes
        return first.stride == 1 and all(a.stride == 1 and a.outputs == a.extent for a in others)

    def _gaps(self, windows: Array) -> Iterator[Array]:
        rank = len(self.geometry.axes)
        for number, axis in enumerate(self.geometry.axes):
            reached = {tap: cut for tap, cut, _ in axis.taps()}
            by_tap = np.moveaxis(windows, (2 + number, 2 + rank + number), (0, 1))
            for tap, own in enumerate(by_tap):
                cut = reached.get(tap, slice(0, 0))
                yield from (gap for gap in (own[: cut.start], own[cut.stop :]) if gap.size)

    def unfolded_cost(self, data: TensorSpec, responses: TensorSpec) -> Cost:
        """A copy for each kernel position, and a product for each sample and group."""
        axes, groups, (batch, channels) = self.geometry.axes, self.geometry.groups, data.shape[:2]
        taps, windows = math.prod(a.kernel for a in axes), math.prod(a.outputs for a in axes)
        size, itemsize = batch * channels * taps * windows, data.dtype.as_numpy().itemsize
        calls = 2 * taps * math.ceil(size / _UNFOLDED_ELEMENTS)
        row = windows if self._only_shifts() else axes[-1].outputs
        copies = Cost(calls, 3 * size * itemsize, rows=size / max(1, row))
        sample = channels * taps * windows
        copies.scratch = _samples_at_once(batch, sample) * sample * itemsize
        filters, inner = responses.shape[1] // groups, channels // groups * taps
        itemsize = min(itemsize, responses.dtype.as_numpy().itemsize)
        return copies + cost.products(batch * groups, filters, inner, windows, itemsize)

    def unfolded_work(self, data: TensorSpec, responses: TensorSpec) -> LogicalWork:
        """A product for each group, whose kernel finds the windows as it goes."""
        axes, groups, (batch, channels) = self.geometry.axes, self.geometry.groups, data.shape[:2]
        rows = batch * math.prod(a.outputs for a in axes)
        inner = channels // groups * math.prod(a.kernel for a in axes)
        return matrix_product(
            Product(groups, rows, inner, responses.shape[1] // groups), data.dtype
        )

    def terms(self, inputs: Sequence[TensorSpec], numbers: Numbers) -> Sequence[Term]:
        return PRODUCT


class Conv(Convolution):
    def infer(self, x: TensorSpec, weight: TensorSpec) -> TensorSpec:
        counts = (axis.outputs for axis in self.geometry.axes)
        return TensorSpec((x.shape[0], weight.shape[0], *counts), x.dtype)

    def bind(self, replica: Replica, out: Array, x: Array, weight: Array) -> Iterable[Call]:
        filters, responses = self.grouped(weight, 0), self.grouped(out, 1)
        multiply = multiplier(replica, x)
        for run in self.unfoldings(replica, x):
            yield from run.unfold()
            yield from multiply(responses[run.samples], filters, run.matrices)

    def cost(self, out: TensorSpec, x: TensorSpec, weight: TensorSpec) -> Cost:
        return self.unfolded_cost(x, out)

    def work(self, outputs: Sequence[TensorSpec], inputs: Sequence[TensorSpec]) -> LogicalWork:
        return self.unfolded_work(inputs[0], outputs[0])

    def grad(self, g: Tensor, y: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        return (
            apply(ConvTranspose(self.geometry), g=g, weight=weight),
            apply(ConvWeightGrad(self.geometry), t=x, g=g),
        )


class ConvTranspose(Convolution):
    def infer(self, x: TensorSpec, weight: TensorSpec) -> TensorSpec:
        extents = (axis.extent for axis in self.geometry.axes)
        return TensorSpec((x.shape[0], weight.shape[1] * self.geometry.groups, *extents), x.dtype)

    def bind(self, replica: Replica, out: Array, x: Array, weight: Array) -> Iterable[Call]:
        filters, responses = self.grouped(weight, 0), self.grouped(x, 1)
        multiply = multiplier(replica, x)
        yield partial(out.fill, 0)
        for run in self.unfoldings(replica, out):
            yield from multiply(run.matrices, filters.mT, responses[run.samples])
            yield from run.fold()

    def cost(self, out: TensorSpec, x: TensorSpec, weight: TensorSpec) -> Cost:
        return self.unfolded_cost(out, x)

    def work(self, outputs: Sequence[TensorSpec], inputs: Sequence[TensorSpec]) -> LogicalWork:
        return self.unfolded_work(outputs[0], inputs[0])

    def grad(self, g: Tensor, y: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        return (
            apply(Conv(self.geometry), g=g, weight=weight),
            apply(ConvWeightGrad(self.geometry), g=g, t=x),
        )


class ConvWeightGrad(Convolution):
    def infer(self, x: TensorSpec, responses: TensorSpec) -> TensorSpec:
        kernel = (axis.kernel for axis in self.geometry.axes)
        channels = x.shape[1] // self.geometry.groups
        return TensorSpec((responses.shape[1], channels, *kernel), x.dtype)

    def bind(self, replica: Replica, out: Array, x: Array, responses: Array) -> Iterable[Call]:
        filters, responses = self.grouped(out, 0), self.grouped(responses, 1)
        # The windows usually have more rows than there are filters, and BLAS prefers them first.
        term, multiply = replica.scratch(filters.mT.shape, out.dtype), multiplier(replica, x)
        yield partial(out.fill, 0)
        for run in self.unfoldings(replica, x):
            yield from run.unfold()
            # One product a sample, since all at once would hold a copy of the weight for each.
            for left, right in zip(run.matrices, responses[run.samples].mT, strict=True):
                yield from multiply(term, left, right)
                yield partial(np.add, filters, term.mT, filters)

    def cost(self, out: TensorSpec, x: TensorSpec, responses: TensorSpec) -> Cost:
        return self.unfolded_cost(x, responses) + Cost(scratch=out.nbytes)

    def work(self, outputs: Sequence[TensorSpec], inputs: Sequence[TensorSpec]) -> LogicalWork:
        return self.unfolded_work(*inputs)

    def grad(self, g: Tensor, y: Tensor, x: Tensor, responses: Tensor) -> tuple[Tensor, Tensor]:
        return (
            apply(ConvTranspose(self.geometry), responses=responses, g=g),
            apply(Conv(self.geometry), t=x, g=g),
        )


def _samples_at_once(batch: int, elements: int) -> int:
    return max(1, min(batch, _UNFOLDED_ELEMENTS // max(1, elements)))


def _through(cuts: Sequence[slice], shape: Sequence[int]) -> tuple[slice]:
    """In a flattened array, from the first element that these slices take to the last."""
    first = last = 0
    for cut, extent in zip(cuts, shape, strict=True):
        first, last = first * extent + cut.start, last * extent + cut.stop - 1
    return (slice(first, last + 1),)


def plan(
    kind: type[Conv | ConvTranspose],
    t: Tensor,
    weight: Tensor,
    settings: Settings,
    suffix: str = "",
) -> Op:
    """The op of this kind for these tensors. Errors add `suffix` to its name."""
    check_tensors(t=t, weight=weight)
    geometry_of = Geometry.of_conv if kind is Conv else Geometry.of_conv_transpose
    try:
        return kind(geometry_of(t.shape, weight.shape, settings))
    except ProgramError as cause:
        raise op_error(kind.name + suffix, cause, [t, weight]) from None

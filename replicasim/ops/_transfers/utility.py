"""Fresh tensors, copies between places, and printing."""

import operator
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from replicasim import dtypes
from replicasim._ir import float8
from replicasim._ir.context import context
from replicasim._ir.locations import Placement
from replicasim._ir.logical_work import KernelKind, LogicalWork
from replicasim._ir.node import add_node, apply, apply_in_place, check_tensors, derived_name
from replicasim._ir.op import Op, ViewOp, bind_copy
from replicasim._ir.replica import Replica
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._support.arrays import Array, Call
from replicasim._support.choices import check_choice

# How each float_format writes a number with so many digits. None leaves the choice to NumPy.
_FLOAT_FORMATS: dict[str, Callable[[Any, int], str] | None] = {
    "auto": None,
    "fixed": lambda x, digits: f"{x:.{digits}f}",
    "scientific": lambda x, digits: f"{x:.{digits}e}",
    "none": lambda x, digits: str(x),
}


class Init(Op):
    spec: TensorSpec
    strided = moves_data = True

    def infer(self) -> TensorSpec:
        return self.spec

    def bind(self, replica: Replica, out: Array) -> Iterable[Call]:
        yield bind_copy(out, np.zeros((), out.dtype))

    def work(self, outputs: Sequence[TensorSpec], inputs: Sequence[TensorSpec]) -> LogicalWork:
        return LogicalWork(KernelKind.POINTWISE)


class Identity(ViewOp):
    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return g


class Detach(ViewOp):
    zero_gradient_inputs = (0,)


class Relocation(ViewOp):
    relocates = True

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return _relocate(self, g, "back", x._placement or context._placement)


class IpuCopy(Relocation):
    pass


class IoTileCopy(Relocation):
    pass


class PrintTensor(Op):
    title: str
    print_self: bool
    print_gradient: bool
    threshold: int
    edge_items: int
    line_width: int
    digits: int
    float_format: str
    separator: str
    brackets: str
    elementwise = strided = moves_data = True

    @property
    def effect(self) -> Hashable:
        return "print" if self.print_self else None

    def repeated(self) -> Op:
        return replace(self, print_self=False)

    def text(self, x: Array) -> str:
        if x.dtype.kind == "V":
            # NumPy prints neither float8 nor bfloat16 as floats.
            x = float8.decode(x) if x.dtype.names else x.astype(np.float32)
        write = _FLOAT_FORMATS[self.float_format]
        values = np.array2string(
            x,
            max_line_width=self.line_width or sys.maxsize,
            precision=self.digits,
            separator=self.separator,
            formatter={"float_kind": lambda v: write(v, self.digits)} if write else {},
            threshold=self.threshold or sys.maxsize,
            edgeitems=self.edge_items,
        ).translate(str.maketrans("[]", self.brackets))
        gap = "\n" if "\n" in values else " "
        return f"{self.title}:{gap}{values}"

    def bind(self, replica: Replica, out: Array, x: Array) -> Iterable[Call]:
        yield bind_copy(out, x)
        if self.print_self:
            yield lambda: replica.print(self.text(x))

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        if not self.print_gradient:
            return g
        title = f"{self.title}_gradient"
        return apply(replace(self, title=title, print_self=True, print_gradient=False), g=g)


def init(
    shape: Iterable[int],
    dtype: dtypes.dtype,
    name: str | None = None,
    init_type: Literal["zero", "undef"] = "zero",
    meta_shape: Iterable[int] | None = None,
) -> Tensor:
    """A writable tensor that is set to zeros each time this op runs, for either `init_type`."""
    if init_type not in ("zero", "undef"):
        raise ValueError(f"init_type must be 'zero' or 'undef', not {init_type!r}.")
    whole = () if meta_shape is None else tuple(meta_shape)
    return apply(Init(TensorSpec(shape, dtype, whole)), name)


def identity(t: Tensor, output_name: str | None = None) -> Tensor:
    """A copy of `t`, named `output_name` if that is given."""
    check_tensors(t=t)
    return apply(Identity(), output_name or f"identity_{t.name}", t=t)


rename = identity


def detach(t: Tensor) -> Tensor:
    """A copy of `t` through which no gradient passes."""
    return apply(Detach(), t=t)


def detach_(t: Tensor) -> Tensor:
    """As `detach`, but a view of `t`."""
    return apply_in_place(Detach(), t=t)


def _relocate(op: ViewOp, t: Tensor, suffix: str, placement: Placement) -> Tensor:
    names = [derived_name(t, suffix)]
    return add_node(op, {"t": t}, names, placement=placement, spans_ipus=True).outputs[0]


def ipu_copy(t: Tensor, destination: int, source: int | None = None) -> Tensor:
    """A copy of `t` on another of the replica's IPUs.

    `source` is needed if nothing has placed `t` yet.
    """
    check_tensors(t=t)
    here = context._placement
    if t._placement is None:
        if source is None:
            raise ValueError(f"Could not infer the ipu of '{t.id}'. Please specify `source`.")
        t._placement = here._replace(ipu=operator.index(source))
    there = here._replace(ipu=operator.index(destination))
    return _relocate(IpuCopy(), t, f"c{destination}", there)


def io_tile_copy(t: Tensor) -> Tensor:
    """A copy of `t` on its IPU's other tile set: compute to IO, or back.

    If nothing has placed `t` yet, the copy goes to the current tile set.
    """
    check_tensors(t=t)
    there = context._placement
    if t._placement:
        there = Placement(t.ipu, "io" if t.tile_set == "compute" else "compute")
    return _relocate(IoTileCopy(), t, "iotilecopy", there)


def print_tensor(
    t: Tensor,
    title: str | None = None,
    print_self: bool = True,
    print_gradient: bool = False,
    summarise_threshold: int = 1000,
    edge_items: int = 3,
    max_line_width: int = 75,
    digits: int = 8,
    float_format: Literal["auto", "fixed", "scientific", "none"] = "auto",
    separator: str = " ",
    open_bracket: str = "[",
    close_bracket: str = "]",
) -> Tensor:
    """A copy of `t`. Each time it runs, the title and the values go to the host's standard error.

    With `print_gradient` the backward graph prints the gradient too. Above `summarise_threshold`
    elements, each axis shows `edge_items` at either end. A threshold or width of 0 sets no limit.
    """
    check_tensors(t=t)
    marks = {"separator": separator, "open_bracket": open_bracket, "close_bracket": close_bracket}
    for name, mark in marks.items():
        if len(mark) != 1:
            raise ValueError(f"{name} must be a single character, not {mark!r}.")
    check_choice("float_format", float_format, _FLOAT_FORMATS, KeyError)
    sizes = summarise_threshold, edge_items, max_line_width, digits
    if min(map(operator.index, sizes)) < 0:
        raise ValueError(
            f"The threshold, edge items, width and digits cannot be negative: {sizes}."
        )
    title = f"print_{t.name}" if title is None else title
    style = float_format, separator, open_bracket + close_bracket
    return apply(PrintTensor(title, print_self, print_gradient, *sizes, *style), t=t)

"""A generated kernel as plain data, and the op that calls one."""

import ctypes
from collections.abc import Hashable, Iterable
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from replicasim._ir.cost import Cost
from replicasim._ir.op import Op
from replicasim._ir.replica import Replica
from replicasim._ir.spec import TensorSpec
from replicasim._native.processor import powf_address
from replicasim._native.products import ProductKernel
from replicasim._support.arrays import Array, Call, Shape

# The same on every CPU, so that sums are taken in one order and all CPUs give the same bits.
LANES = 16

# Along a row, an operand is the same everywhere, the same in that row, contiguous, or spread out.
Spacing = Literal["scalar", "row", "dense", "strided"]


class Node(NamedTuple):
    """One operation. Its arguments are the positions of earlier nodes."""

    kind: str
    arguments: tuple[int, ...] = ()
    # The position of an operand or a number, or the name of a dtype.
    detail: Hashable = None


class Kernel(NamedTuple):
    """Loops over rows, and in each row over vectors. Programs of any size can share it.

    Its one argument is a table of 64-bit words:
    - the length of a row, the address of its scratch, and that of C's `powf`;
    - the extent of each outer loop;
    - for each operand its address, then its strides in bytes, with that along a row last;
    - the numbers, each a float32 in the low half of a word.
    """

    # The dtype and spacing of each result, then of each input.
    operands: tuple[tuple[str, Spacing], ...]
    nodes: tuple[Node, ...]
    # The node that each result takes.
    results: tuple[int, ...]
    # The nodes that have a row of scratch each: column sums, and values too costly to work out
    # again in a later pass over the row.
    kept: tuple[int, ...]
    outer_loops: int
    # Whether a row has any whole vectors, and how many elements follow them.
    has_vectors: bool
    remainder: int
    # Whether a row is so long that its sums are kept in float64.
    long_rows: bool

    def scratch_shape(self, length: int) -> Shape:
        """After the kept rows, each column sum has two more, which hold its total in float64."""
        sums = sum(node.kind == "column_sum" for node in self.nodes)
        return len(self.kept) + 2 * sums, -(length // -LANES) * LANES


AnyKernel = Kernel | ProductKernel


class Native(Op):
    """Calls a kernel. Its operands have an axis for each loop, one long where they broadcast."""

    kernel: Kernel
    shape: Shape
    numbers: tuple[float, ...]
    # Vector instructions for each element, for estimates.
    operations: float
    strided = True
    widens_half = False

    def bind(self, replica: Replica, *operands: Array) -> Iterable[Call]:
        *extents, length = self.shape
        scratch = replica.scratch(self.kernel.scratch_shape(length), np.float32)
        words = [length, scratch.ctypes.data, powf_address(), *extents]
        for x in operands:
            words.append(x.ctypes.data)
            words += (stride * (n > 1) for n, stride in zip(x.shape, x.strides, strict=True))
        with np.errstate(over="ignore"):
            words += np.array(self.numbers, np.float32).view(np.uint32).tolist()
        table = (ctypes.c_int64 * len(words))(*words)
        # The table has only addresses, so it must keep their owners alive.
        vars(table)["arrays"] = scratch, operands
        yield partial(replica.native(self.kernel), table)

    def cost(self, *operands: TensorSpec) -> Cost:
        rows, length = int(np.prod(self.shape[:-1])), self.shape[-1]
        count, padded = self.kernel.scratch_shape(length)
        spread = sum(spacing == "strided" for _, spacing in self.kernel.operands)
        reductions = sum(node.kind in ("row_sum", "row_max") for node in self.kernel.nodes)
        return Cost(
            calls=0.5,
            streamed=sum(spec.nbytes for spec in operands),
            rows=rows * (0.25 + reductions),
            elements=rows * length * spread / 2,
            operations=rows * padded * self.operations,
            scratch=4 * count * padded,
        )

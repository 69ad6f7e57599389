"""What a kernel does, in quantities that a description of a machine can price."""

from __future__ import annotations

import math
from dataclasses import dataclass

from replicasim._ir.spec import TensorSpec

# NumPy takes about this many plain calls' time to set up a broadcast, or a reduction.
BROADCAST_CALLS = 2
REDUCTION_CALLS = 2.5
# The bfloat16 product kernel takes the factors in square blocks of this side.
PRODUCT_BLOCK = 32
# So much of the right factor is packed at once, to stay in the second level of cache.
_PANEL_BYTES = 2**20


@dataclass(slots=True)
class Cost:
    """Costs add, and multiply by a count."""

    # NumPy calls, whatever their size.
    calls: float = 0
    # Bytes that vectorised loops read and write, once for each pass.
    streamed: float = 0
    # Restarts of such a loop, as at each row of a broadcast.
    rows: float = 0
    # Elements handled one at a time, as in a transpose or a scatter.
    elements: float = 0
    # Elements of `exp`. A slower function counts as several.
    exponentials: float = 0
    # Elements converted to or from float16, or as much other conversion.
    conversions: float = 0
    # Of matrix products in float32, and the bytes of their operands, which BLAS repacks.
    flops: float = 0
    packed: float = 0
    # Bytes of working memory. It is reused, so repeating a cost needs no more.
    scratch: float = 0
    # Operations on one element each in native kernels. A slower one counts as several.
    operations: float = 0
    # Of products of bfloat16 matrices, on a CPU with instructions for them.
    bfloat16_flops: float = 0

    def __add__(self, other: Cost) -> Cost:
        return Cost(
            self.calls + other.calls,
            self.streamed + other.streamed,
            self.rows + other.rows,
            self.elements + other.elements,
            self.exponentials + other.exponentials,
            self.conversions + other.conversions,
            self.flops + other.flops,
            self.packed + other.packed,
            self.scratch + other.scratch,
            self.operations + other.operations,
            self.bfloat16_flops + other.bfloat16_flops,
        )

    def __mul__(self, times: float) -> Cost:
        return Cost(
            self.calls * times,
            self.streamed * times,
            self.rows * times,
            self.elements * times,
            self.exponentials * times,
            self.conversions * times,
            self.flops * times,
            self.packed * times,
            self.scratch if times else 0,
            self.operations * times,
            self.bfloat16_flops * times,
        )


def sweep(*operands: TensorSpec) -> Cost:
    """One elementwise call over these operands, of which some may be broadcast."""
    sizes = [spec.nelms for spec in operands]
    size = max(sizes, default=0)
    partial = [spec for spec, own in zip(operands, sizes, strict=True) if 1 < own < size]
    if not partial:
        return Cost(calls=1, streamed=sum(spec.nbytes for spec in operands))
    whole = operands[sizes.index(size)]
    rows = size / min(_row_length(whole, spec) for spec in partial)
    return Cost(BROADCAST_CALLS, len(operands) * whole.nbytes, rows)


def passes(x: TensorSpec, unary: float = 0, binary: float = 0) -> Cost:
    """Elementwise calls on arrays like `x`, which read one of them or two."""
    # Most write where they, or the call before, have just read.
    return Cost(calls=unary + binary, streamed=(1.5 * unary + 2.5 * binary) * x.nbytes)


def row_passes(x: TensorSpec, rows: int, count: float) -> Cost:
    """Calls that combine the rows of `x` with a number for each, or all with one vector."""
    return Cost(BROADCAST_CALLS, 3 * x.nbytes, rows) * count


def reduction(out: TensorSpec, x: TensorSpec, along_rows: bool) -> Cost:
    """One reduction of `x`: of each row to a number, or else of rows onto each other."""
    if along_rows or out.nelms <= 1:
        return Cost(REDUCTION_CALLS, 3 * x.nbytes, 3 * out.nelms)
    return Cost(REDUCTION_CALLS, 3 * x.nbytes, x.nelms / max(1, x.shape[-1]))


def exponentials(x: TensorSpec, each: float = 1) -> Cost:
    """The arithmetic of a function that takes `each` times as long as `exp`."""
    return Cost(exponentials=each * x.nbytes / 4)


# The time to convert an element, against that for float16.
_CONVERSIONS = {"float16": 1, "bfloat16": 0.4}


def copy(out: TensorSpec, x: TensorSpec) -> Cost:
    """One copy, which may convert the dtype."""
    halves = sum(_CONVERSIONS.get(s.dtype.name, 0) for s in (out, x) if out.dtype is not x.dtype)
    return Cost(calls=0.5, streamed=out.nbytes + x.nbytes, conversions=out.nelms * halves)


def products(count: int, rows: int, inner: int, columns: int, itemsize: int) -> Cost:
    """One call for `count` products of a `rows` by `inner` and an `inner` by `columns` matrix."""
    if itemsize == 2:
        panel, scratch = product_panel(inner, columns)
        rows, inner, columns = map(_in_blocks, (rows, inner, columns))
        # The left factor is packed again for each panel, and the result is in float32.
        elements = rows * inner * math.ceil(columns / panel) + inner * columns + 2 * rows * columns
        flops = count * 2 * rows * inner * columns
        return Cost(calls=1, packed=count * elements, scratch=scratch, bfloat16_flops=flops)
    return Cost(
        calls=1.5,
        rows=10 * count,
        flops=count * 2 * rows * inner * columns * itemsize / 4,
        packed=count * (rows * inner + inner * columns + rows * columns) * itemsize,
    )


def product_panel(inner: int, columns: int) -> tuple[int, int]:
    """The columns that a bfloat16 product packs at once, and the bytes that it needs."""
    line = 2 * _in_blocks(inner)
    panel = _in_blocks(min(columns, max(1, _PANEL_BYTES // line)))
    return panel, (panel + PRODUCT_BLOCK) * line


def _in_blocks(extent: int) -> int:
    return -(extent // -PRODUCT_BLOCK) * PRODUCT_BLOCK


def _row_length(whole: TensorSpec, part: TensorSpec) -> int:
    """How many elements of `whole` in a row `part` is either all broadcast over, or not at all."""
    padded = (1,) * (whole.rank - part.rank) + part.shape
    axes = [(a, a == b) for a, b in zip(whole.shape[::-1], padded[::-1], strict=False) if a > 1]
    end = next((i for i, (_, kept) in enumerate(axes) if kept != axes[0][1]), len(axes))
    return math.prod(extent for extent, _ in axes[:end])

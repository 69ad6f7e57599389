"""The product kernel in LLVM's text: its loops, and the packing of its factors.

A tile is 16 rows of 16 words, and a word is two neighbours along the inner axis. In a tile of the
left factor each row is a row of the matrix. In one of the right factor each column is a column of
the matrix. Both factors are first packed into such tiles, with zeros past their edges.
"""

from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from replicasim._ir.cost import PRODUCT_BLOCK as BLOCK
from replicasim._native.llvm import FLOATS, WORDS, Function, vector
from replicasim._native.processor import InstructionSet
from replicasim._native.product_blocks import ROW_BYTES, SIDE, DotProducts, Tiles
from replicasim._native.products import HEADER_BYTES

Number = str | int


class _Factor(NamedTuple):
    is_right: bool
    # Its rows if it is on the left, or else its columns.
    extent: str
    along_inner: str
    stride: str


def llvm_text(instructions: InstructionSet) -> str:
    return _Writer(Tiles if instructions is InstructionSet.AMX else DotProducts).function.text()


class _Writer:
    def __init__(self, unit: type[Tiles | DotProducts]) -> None:
        self.function = f = Function()
        words = count()

        def word(kind: str = "i64") -> str:
            return f.let(f"load {kind}, ptr {f.advanced('%table', next(words), 8)}")

        products, addresses = word(), word("ptr")
        rows, self.inner, columns, self.panel_columns = (word() for _ in range(4))
        scratch, self.stride = word("ptr"), word()
        self.left = _Factor(False, rows, word(), word())
        self.right = _Factor(True, columns, word(), word())
        # The bytes that each row or column takes when it is packed.
        self.line = self.integer("mul", self.rounded_up(self.inner), 2)
        self.block, self.unit = scratch, unit(f)
        self.strip = f.advanced(scratch, HEADER_BYTES, 1)
        self.panel = f.advanced(self.strip, BLOCK, self.line)

        def product(index: str, _: list[str]) -> None:
            own = f.advanced(addresses, index, 3 * 8)
            self.product(*(f.let(f"load ptr, ptr {f.advanced(own, i, 8)}") for i in range(3)))

        with self.unit.prepared(scratch):
            f.loop(products, 1, product)

    def product(self, out: str, left: str, right: str) -> None:
        """A panel of the right factor stays in the cache while each strip of the left passes."""
        f = self.function

        def panel(first: str, _: list[str]) -> None:
            rest = self.integer("sub", self.right.extent, first)
            width = self.least(rest, self.panel_columns)
            self.pack(self.right, right, first, self.rounded_up(width), self.panel)

            def strip(row: str, _: list[str]) -> None:
                self.pack(self.left, left, row, str(BLOCK), self.strip)
                start = f.advanced(f.advanced(out, row, self.stride), first, 4)
                height = self.integer("sub", self.left.extent, row)

                def block(column: str, _: list[str]) -> None:
                    packed = f.advanced(self.panel, column, self.line)
                    corner = f.advanced(start, column, 4)
                    self.multiply(packed, corner, height, self.integer("sub", rest, column))

                f.loop(width, BLOCK, block)

            f.loop(self.left.extent, BLOCK, strip)

        f.loop(self.right.extent, self.panel_columns, panel)

    def multiply(self, right: str, corner: str, height: str, width: str) -> None:
        """A block of the result, of which only this much may be inside it."""
        f = self.function

        def row(index: str, _: list[str]) -> None:
            starts = (
                f.advanced(self.block, index, 4 * BLOCK),
                f.advanced(corner, index, self.stride),
            )
            for half in range(2):
                source, target = (f.advanced(start, half, ROW_BYTES) for start in starts)
                mask = self.mask(self.integer("sub", width, half * SIDE), SIDE)
                f.do(
                    f"call void @llvm.masked.store.v{SIDE}f32.p0({FLOATS} "
                    f"{f.let(f'load {FLOATS}, ptr {source}, align 1')}, ptr {target}, i32 1, "
                    f"{vector('i1', SIDE)} {mask})"
                )

        is_whole = f.let(f"icmp sge i64 {self.least(height, width)}, {BLOCK}")
        target = f.let(f"select i1 {is_whole}, ptr {corner}, ptr {self.block}")
        stride = f.let(f"select i1 {is_whole}, i64 {self.stride}, i64 {4 * BLOCK}")
        height = self.least(height, BLOCK)
        self.unit.multiply(target, stride, self.strip, right, height, self.inner)
        f.branch(is_whole, lambda: None, lambda: f.loop(height, 1, row))

    def pack(self, factor: _Factor, matrix: str, first: str, length: str, packed: str) -> None:
        """Tiles for `length` of the factor's rows or columns. The loops follow its memory."""
        f = self.function

        def tile(along_inner: bool, at: str, k: str) -> None:
            outer = self.integer("add", first, at)
            rest = self.integer("sub", factor.extent, outer), self.integer("sub", self.inner, k)
            if along_inner:
                start = f.advanced(f.advanced(matrix, outer, factor.stride), k, 2)
                lines = self.lines(start, factor.stride, rest, SIDE, BLOCK)
                rows = [f.let(f"bitcast {vector('i16', BLOCK)} {x} to {WORDS}") for x in lines]
            else:
                start = f.advanced(f.advanced(matrix, k, factor.stride), outer, 2)
                lines = self.lines(start, factor.stride, rest[::-1], BLOCK, SIDE)
                rows = [self.paired(*pair) for pair in zip(lines[::2], lines[1::2], strict=True)]
            if along_inner == factor.is_right:
                rows = self.transposed(rows)
            target = f.advanced(packed, self.integer("and", at, -BLOCK), self.line)
            position = self.integer("add", k, self.integer("and", at, SIDE))
            target = f.advanced(target, position, ROW_BYTES)
            for index, row in enumerate(rows):
                f.do(f"store {WORDS} {row}, ptr {f.advanced(target, index, ROW_BYTES)}, align 1")

        def along(at: str, _: list[str]) -> None:
            f.loop(self.inner, BLOCK, lambda k, _: tile(True, at, k))

        def across(k: str, _: list[str]) -> None:
            f.loop(length, SIDE, lambda at, _: tile(False, at, k))

        f.branch(
            f.let(f"icmp ne i64 {factor.along_inner}, 0"),
            lambda: f.loop(length, SIDE, along),
            lambda: f.loop(self.inner, BLOCK, across),
        )

    def lines(
        self, start: str, stride: str, rest: Sequence[str], number: int, lanes: int
    ) -> list[str]:
        """Vectors of bfloat16's bits. `rest` has the lines and lanes before the matrix's edges."""
        f, kind, flags = self.function, vector("i16", lanes), vector("i1", lanes)
        inside, found = self.mask(rest[1], lanes), []
        for index in range(number):
            is_line = f.let(f"icmp sgt i64 {rest[0]}, {index}")
            mask = f.let(f"select i1 {is_line}, {flags} {inside}, {flags} zeroinitializer")
            arguments = f"ptr {start}, i32 1, {flags} {mask}, {kind} zeroinitializer"
            found.append(f.let(f"call {kind} @llvm.masked.load.v{lanes}i16.p0({arguments})"))
            start = f.advanced(start, 1, stride)
        return found

    def paired(self, low: str, high: str) -> str:
        f = self.function
        low, high = (f.let(f"zext {vector('i16', SIDE)} {x} to {WORDS}") for x in (low, high))
        return f.let(f"or {WORDS} {low}, {f.let(f'shl {WORDS} {high}, splat (i32 16)')}")

    def transposed(self, rows: list[str]) -> list[str]:
        """Each round swaps one bit of the row's number with that bit of the column's."""
        for bit in (1, 2, 4, 8):
            rows = [
                self.function.shuffled(
                    WORDS,
                    rows[i & ~bit],
                    (SIDE * bool(j & bit) + (j & ~bit | i & bit) for j in range(SIDE)),
                    rows[i | bit],
                )
                for i in range(SIDE)
            ]
        return rows

    def mask(self, number: str, lanes: int) -> str:
        """True in the first `number` lanes. The number may be negative, or too large."""
        f = self.function
        clipped = f.let(f"call i64 @llvm.smax.i64(i64 {self.least(number, lanes)}, i64 0)")
        bits = self.integer("sub", self.integer("shl", 1, clipped), 1)
        return f.let(f"bitcast i{lanes} {f.let(f'trunc i64 {bits} to i{lanes}')} to <{lanes} x i1>")

    def integer(self, instruction: str, a: Number, b: Number) -> str:
        return self.function.let(f"{instruction} i64 {a}, {b}")

    def least(self, a: Number, b: Number) -> str:
        return self.function.let(f"call i64 @llvm.smin.i64(i64 {a}, i64 {b})")

    def rounded_up(self, number: str) -> str:
        return self.integer("and", self.integer("add", number, BLOCK - 1), -BLOCK)

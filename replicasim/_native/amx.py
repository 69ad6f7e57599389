"""The product kernel in LLVM's text, for Intel's AMX.

A tile is 16 rows of 16 words, and a word is two neighbours along the inner axis. In a tile of the
left factor each row is a row of the matrix. In one of the right factor each column is a column of
the matrix. Both factors are first packed into such tiles, with zeros past their edges.
"""

from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from replicasim._ir.cost import PRODUCT_BLOCK as BLOCK
from replicasim._native.llvm import FLOATS, WORDS, Function, vector
from replicasim._native.products import HEADER_BYTES

_SIDE, _ROW_BYTES = 16, 64
# Tiles 0 to 3 hold a block of the result, 4 and 5 the left factor, and 6 and 7 the right.
_SUMS = {2 * i + j: (i, j) for i in range(2) for j in range(2)}
_LEFT, _RIGHT = 4, 6
# Palette 1, then the bytes in a row of each of the eight tiles, then their rows.
_CONFIGURATION = [1, *[0] * 15, *[_ROW_BYTES, 0] * 8, *[0] * 16, *[_SIDE] * 8, *[0] * 8]

Number = str | int


class _Factor(NamedTuple):
    is_right: bool
    # Its rows if it is on the left, or else its columns.
    extent: str
    along_inner: str
    stride: str


def llvm_text() -> str:
    return _Writer().function.text()


class _Writer:
    def __init__(self) -> None:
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
        self.block = f.advanced(scratch, len(_CONFIGURATION), 1)
        self.strip = f.advanced(scratch, HEADER_BYTES, 1)
        self.panel = f.advanced(self.strip, BLOCK, self.line)

        configuration = ", ".join(f"i8 {byte}" for byte in _CONFIGURATION)
        f.do(f"store {vector('i8', len(_CONFIGURATION))} <{configuration}>, ptr {scratch}, align 1")
        self.tiles("ldtilecfg", f"ptr {scratch}")

        def product(index: str, _: list[str]) -> None:
            own = f.advanced(addresses, index, 3 * 8)
            self.product(*(f.let(f"load ptr, ptr {f.advanced(own, i, 8)}") for i in range(3)))

        f.loop(products, 1, product)
        self.tiles("tilerelease")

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
                    self.multiply(f.advanced(self.panel, column, self.line))
                    corner = f.advanced(start, column, 4)
                    self.store(corner, height, self.integer("sub", rest, column))

                f.loop(width, BLOCK, block)

            f.loop(self.left.extent, BLOCK, strip)

        f.loop(self.right.extent, self.panel_columns, panel)

    def multiply(self, right: str) -> None:
        f = self.function
        for tile in _SUMS:
            self.tiles("tilezero", f"i8 {tile}")

        def step(k: str, _: list[str]) -> None:
            for half in range(2):
                for tile, packed in ((_LEFT, self.strip), (_RIGHT, right)):
                    address = f.advanced(f.advanced(packed, k, _ROW_BYTES), half, 1024)
                    self.move("tileloadd64", tile + half, address, _ROW_BYTES)
            for tile, (i, j) in _SUMS.items():
                self.tiles("tdpbf16ps", f"i8 {tile}", f"i8 {_LEFT + i}", f"i8 {_RIGHT + j}")

        f.loop(self.inner, BLOCK, step)

    def store(self, corner: str, height: str, width: str) -> None:
        """The block of sums, of which only this much may be inside the result."""
        f = self.function

        def to(start: str, stride: Number) -> None:
            for tile, (i, j) in _SUMS.items():
                address = f.advanced(f.advanced(start, i * _SIDE, stride), j, _ROW_BYTES)
                self.move("tilestored64", tile, address, stride)

        def row(index: str, _: list[str]) -> None:
            starts = (
                f.advanced(self.block, index, 4 * BLOCK),
                f.advanced(corner, index, self.stride),
            )
            for half in range(2):
                source, target = (f.advanced(start, half, _ROW_BYTES) for start in starts)
                mask = self.mask(self.integer("sub", width, half * _SIDE), _SIDE)
                f.do(
                    f"call void @llvm.masked.store.v{_SIDE}f32.p0({FLOATS} "
                    f"{f.let(f'load {FLOATS}, ptr {source}, align 1')}, ptr {target}, i32 1, "
                    f"{vector('i1', _SIDE)} {mask})"
                )

        def at_edge() -> None:
            to(self.block, 4 * BLOCK)
            f.loop(self.least(height, BLOCK), 1, row)

        is_whole = f.let(f"icmp sge i64 {self.least(height, width)}, {BLOCK}")
        f.branch(is_whole, lambda: to(corner, self.stride), at_edge)

    def pack(self, factor: _Factor, matrix: str, first: str, length: str, packed: str) -> None:
        """Tiles for `length` of the factor's rows or columns. The loops follow its memory."""
        f = self.function

        def tile(along_inner: bool, at: str, k: str) -> None:
            outer = self.integer("add", first, at)
            rest = self.integer("sub", factor.extent, outer), self.integer("sub", self.inner, k)
            if along_inner:
                start = f.advanced(f.advanced(matrix, outer, factor.stride), k, 2)
                lines = self.lines(start, factor.stride, rest, _SIDE, BLOCK)
                rows = [f.let(f"bitcast {vector('i16', BLOCK)} {x} to {WORDS}") for x in lines]
            else:
                start = f.advanced(f.advanced(matrix, k, factor.stride), outer, 2)
                lines = self.lines(start, factor.stride, rest[::-1], BLOCK, _SIDE)
                rows = [self.paired(*pair) for pair in zip(lines[::2], lines[1::2], strict=True)]
            if along_inner == factor.is_right:
                rows = self.transposed(rows)
            target = f.advanced(packed, self.integer("and", at, -BLOCK), self.line)
            position = self.integer("add", k, self.integer("and", at, _SIDE))
            target = f.advanced(target, position, _ROW_BYTES)
            for index, row in enumerate(rows):
                f.do(f"store {WORDS} {row}, ptr {f.advanced(target, index, _ROW_BYTES)}, align 1")

        def along(at: str, _: list[str]) -> None:
            f.loop(self.inner, BLOCK, lambda k, _: tile(True, at, k))

        def across(k: str, _: list[str]) -> None:
            f.loop(length, _SIDE, lambda at, _: tile(False, at, k))

        f.branch(
            f.let(f"icmp ne i64 {factor.along_inner}, 0"),
            lambda: f.loop(length, _SIDE, along),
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
        low, high = (f.let(f"zext {vector('i16', _SIDE)} {x} to {WORDS}") for x in (low, high))
        return f.let(f"or {WORDS} {low}, {f.let(f'shl {WORDS} {high}, splat (i32 16)')}")

    def transposed(self, rows: list[str]) -> list[str]:
        """Each round swaps one bit of the row's number with that bit of the column's."""
        for bit in (1, 2, 4, 8):
            rows = [
                self.function.shuffled(
                    WORDS,
                    rows[i & ~bit],
                    (_SIDE * bool(j & bit) + (j & ~bit | i & bit) for j in range(_SIDE)),
                    rows[i | bit],
                )
                for i in range(_SIDE)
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

    def move(self, instruction: str, tile: int, address: str, stride: Number) -> None:
        self.tiles(instruction, f"i8 {tile}", f"ptr {address}", f"i64 {stride}")

    def tiles(self, instruction: str, *arguments: str) -> None:
        self.function.do(f"call void @llvm.x86.{instruction}({', '.join(arguments)})")

"""One block of a product of packed bfloat16 factors, for each kind of instruction that can do it.

For each 32 steps along the inner axis, a packed factor has two tiles: one for each half of the
block's rows, or of its columns.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from replicasim._ir.cost import PRODUCT_BLOCK as BLOCK
from replicasim._native.llvm import FLOATS, WORDS, Function, vector

SIDE, ROW_BYTES = 16, 64
_TILE_BYTES = SIDE * ROW_BYTES


class Tiles:
    """Intel's AMX, whose registers are whole tiles."""

    # Tiles 0 to 3 hold a block of the result, 4 and 5 the left factor, and 6 and 7 the right.
    _SUMS = tuple(enumerate((i, j) for i in range(2) for j in range(2)))
    _LEFT, _RIGHT = 4, 6
    # Palette 1, then the bytes in a row of each of the eight tiles, then their rows.
    _CONFIGURATION = 1, *[0] * 15, *[ROW_BYTES, 0] * 8, *[0] * 16, *[SIDE] * 8, *[0] * 8

    def __init__(self, function: Function) -> None:
        self._function = function

    @contextmanager
    def prepared(self, scratch: str) -> Iterator[None]:
        """The scratch is free again once the configuration is loaded."""
        kind = vector("i8", len(self._CONFIGURATION))
        configuration = ", ".join(f"i8 {byte}" for byte in self._CONFIGURATION)
        self._function.do(f"store {kind} <{configuration}>, ptr {scratch}, align 1")
        self._call("ldtilecfg", f"ptr {scratch}")
        yield
        self._call("tilerelease")

    def multiply(self, out: str, stride: str, left: str, right: str, rows: str, inner: str) -> None:
        f = self._function
        for tile, _ in self._SUMS:
            self._call("tilezero", f"i8 {tile}")

        def step(k: str, _: list[str]) -> None:
            for half in range(2):
                for tile, packed in ((self._LEFT, left), (self._RIGHT, right)):
                    address = f.advanced(f.advanced(packed, k, ROW_BYTES), half, _TILE_BYTES)
                    self._move("tileloadd64", tile + half, address, ROW_BYTES)
            for tile, (i, j) in self._SUMS:
                self._call(
                    "tdpbf16ps", *(f"i8 {x}" for x in (tile, self._LEFT + i, self._RIGHT + j))
                )

        f.loop(inner, BLOCK, step)
        for tile, (i, j) in self._SUMS:
            address = f.advanced(f.advanced(out, i * SIDE, stride), j, ROW_BYTES)
            self._move("tilestored64", tile, address, stride)

    def _move(self, instruction: str, tile: int, address: str, stride: str | int) -> None:
        self._call(instruction, f"i8 {tile}", f"ptr {address}", f"i64 {stride}")

    def _call(self, instruction: str, *arguments: str) -> None:
        self._function.do(f"call void @llvm.x86.{instruction}({', '.join(arguments)})")


class DotProducts:
    """AVX-512's dot products of pairs. The sums of a few rows at a time fit in its registers."""

    _ROWS = 8

    def __init__(self, function: Function) -> None:
        self._function = function

    @contextmanager
    def prepared(self, scratch: str) -> Iterator[None]:
        yield

    def multiply(self, out: str, stride: str, left: str, right: str, rows: str, inner: str) -> None:
        f = self._function
        places = [(row, half) for row in range(self._ROWS) for half in range(2)]

        def some_rows(first: str, _: list[str]) -> None:
            # The second tile follows the first, so the block's rows are evenly spaced.
            own = f.advanced(left, first, ROW_BYTES)

            def tiles(k: str, sums: list[str]) -> list[str]:
                a, b = (f.advanced(packed, k, ROW_BYTES) for packed in (own, right))

                def pair(index: str, sums: list[str]) -> list[str]:
                    lefts, rights = f.advanced(a, index, 4), f.advanced(b, index, ROW_BYTES)
                    xs = [
                        f.splat("i32", f.read("i32", f.advanced(lefts, row, ROW_BYTES)))
                        for row in range(self._ROWS)
                    ]
                    ys = [f.read(WORDS, f.advanced(rights, half, _TILE_BYTES)) for half in range(2)]
                    return [
                        self._added(total, xs[row], ys[half])
                        for total, (row, half) in zip(sums, places, strict=True)
                    ]

                return f.loop(str(SIDE), 1, pair, [(FLOATS, total) for total in sums])

            sums = f.loop(inner, BLOCK, tiles, [(FLOATS, "zeroinitializer")] * len(places))
            start = f.advanced(out, first, stride)
            for total, (row, half) in zip(sums, places, strict=True):
                address = f.advanced(f.advanced(start, row, stride), half, ROW_BYTES)
                f.store(total, address, "float32", SIDE)

        f.loop(rows, self._ROWS, some_rows)

    def _added(self, total: str, *factors: str) -> str:
        f, pairs = self._function, vector("bfloat", 2 * SIDE)
        x, y = (f"{pairs} {f.let(f'bitcast {WORDS} {words} to {pairs}')}" for words in factors)
        return f.let(f"call {FLOATS} @llvm.x86.avx512bf16.dpbf16ps.512({FLOATS} {total}, {x}, {y})")

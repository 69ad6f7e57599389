"""A kernel's loops, in LLVM's text. Every value is a vector, even one that all lanes share."""

from collections import ChainMap
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from itertools import count
from typing import cast

from replicasim._native.expression import Level, levels, needed, row_passes
from replicasim._native.kernel import LANES, Kernel
from replicasim._native.llvm import FLOATS, Function, size_of, vector

# The name of each node that has been worked out.
Values = MutableMapping[int, str]
# Takes the position in the row, the lanes in use and the running values, and gives the next ones.
Body = Callable[[str, int, list[str]], Sequence[str] | None]

_DOUBLES = vector("double")
_MINUS_INFINITY = "splat (float 0xFFF0000000000000)"
# A column's running sum in float32 would lose digits, so after this many rows it moves to float64.
_ROWS_IN_FLOAT32 = 128


def llvm_text(kernel: Kernel) -> str:
    return _Writer(kernel).function.text()


class _Writer:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.nodes = kernel, kernel.nodes
        self.function = f = Function()
        self.level = levels(kernel.nodes, [spacing for _, spacing in kernel.operands])
        self.column_sums = [p for p in kernel.kept if self.nodes[p].kind == "column_sum"]

        words = count()

        def word(kind: str) -> str:
            return f.let(f"load {kind}, ptr {f.advanced('%table', next(words), 8)}")

        self.length, scratch, self.powf = word("i64"), word("ptr"), word("ptr")
        self.extents = [word("i64") for _ in range(kernel.outer_loops)]
        starts, self.strides = [], []
        for _ in kernel.operands:
            starts.append(word("ptr"))
            self.strides.append([word("i64") for _ in range(kernel.outer_loops + 1)])
        self.numbers = [word("float") for node in self.nodes if node.kind == "number"]
        self.whole = f.let(f"and i64 {self.length}, {-LANES}")
        padded = f.let(f"add i64 {self.whole}, {LANES * bool(kernel.remainder)}")
        self.rows = {p: f.advanced(scratch, padded, 4 * i) for i, p in enumerate(kernel.kept)}
        self.totals = {
            p: f.advanced(scratch, padded, 4 * len(kernel.kept) + 8 * i)
            for i, p in enumerate(self.column_sums)
        }
        # The nodes that an earlier pass over the row has left in scratch.
        self.in_scratch: set[int] = set()

        self.addresses = starts
        self.values: Values = {}
        self.work_out((p for p, level in enumerate(self.level) if level is Level.ONCE), self.values)
        if self.column_sums:
            # One count for all the outer loops, so that the order of a sum does not depend on them.
            self.rows_done = f.let("alloca i64")
            f.do(f"store i64 0, ptr {self.rows_done}")
            self.along_row(self.clear_column_sums)
        self.over_rows(0, starts)
        if self.column_sums:
            self.addresses = starts
            self.along_row(self.store_column_sums)

    def over_rows(self, axis: int, addresses: list[str]) -> None:
        if axis == self.kernel.outer_loops:
            self.addresses = addresses
            self.one_row()
            if self.column_sums:
                self.count_row()
            return

        def body(index: str, _: list[str]) -> None:
            moves = zip(addresses, self.strides, strict=True)
            self.over_rows(axis + 1, [self.function.advanced(a, index, s[axis]) for a, s in moves])

        self.function.loop(self.extents[axis], 1, body)

    def along_row(self, body: Body, carried: Sequence[tuple[str, str]] = ()) -> Sequence[str]:
        values: Sequence[str] = [start for _, start in carried]
        if self.kernel.has_vectors:
            values = self.function.loop(
                self.whole, LANES, lambda at, v: body(at, LANES, v), carried
            )
        if self.kernel.remainder:
            values = body(self.whole, self.kernel.remainder, list(values)) or ()
        return values

    def one_row(self) -> None:
        for reductions in row_passes(self.nodes):
            self.reduce(reductions)
        results = dict(enumerate(self.kernel.results))
        direct = {i: p for i, p in results.items() if p not in self.column_sums}
        spread = {i: p for i, p in direct.items() if self.is_spread(i)}
        roots = [*spread.values(), *(self.nodes[p].arguments[0] for p in self.column_sums)]
        # Everything is read before anything is written, since results may be inputs too.
        self.hoist([*direct.values(), *roots])

        def body(at: str, lanes: int, _: list[str]) -> None:
            values = self.elements(roots, at, lanes)
            for position in self.column_sums:
                term, total = values[self.nodes[position].arguments[0]], self.recall(position, at)
                self.keep(position, at, self.function.operate("add", total, term))
            for operand, position in spread.items():
                self.store(operand, values[position], at, lanes)

        if roots:
            self.along_row(body)
        for operand in sorted(direct.keys() - spread.keys()):
            self.store(operand, self.values[direct[operand]], "0", 1)

    def reduce(self, reductions: list[int]) -> None:
        """One pass over the row, which gives these nodes."""
        f, roots = self.function, [self.nodes[p].arguments[0] for p in reductions]
        is_sum = [self.nodes[p].kind == "row_sum" for p in reductions]
        sums = _DOUBLES if self.kernel.long_rows else FLOATS
        starts = [(sums, "zeroinitializer") if s else (FLOATS, _MINUS_INFINITY) for s in is_sum]
        kept: set[int] = set()

        def combined(index: int, a: str, b: str) -> str:
            return f.let(f"fadd {sums} {a}, {b}") if is_sum[index] else f.operate("maximum", a, b)

        def body(at: str, lanes: int, totals: list[str]) -> list[str]:
            values = self.elements(roots, at, lanes)
            for position in self.rows:
                if position in values and position not in self.in_scratch:
                    self.keep(position, at, values[position])
                    kept.add(position)
            for index, (root, (kind, start)) in enumerate(zip(roots, starts, strict=True)):
                x = values[root]
                x = x if kind == FLOATS else f.let(f"fpext {FLOATS} {x} to {kind}")
                picks = (lane + LANES * (lane >= lanes) for lane in range(LANES))
                totals[index] = combined(index, totals[index], f.shuffled(kind, x, picks, start))
            return totals

        self.hoist(roots)
        totals = self.along_row(lambda at, lanes, running: body(at, lanes, list(running)), starts)
        self.in_scratch |= kept
        for index, (x, (kind, _)) in enumerate(zip(totals, starts, strict=True)):
            for distance in (LANES >> shift for shift in range(1, LANES.bit_length())):
                x = combined(index, x, f.shuffled(kind, x, (i ^ distance for i in range(LANES))))
            x = x if kind == FLOATS else f.let(f"fptrunc {kind} {x} to {FLOATS}")
            self.values[reductions[index]] = x

    # Column sums.

    def clear_column_sums(self, at: str, lanes: int, _: list[str]) -> None:
        for position in self.column_sums:
            self.restart(position, at, "zeroinitializer")

    def count_row(self) -> None:
        f = self.function
        done = f.let(f"add i64 {f.let(f'load i64, ptr {self.rows_done}')}, 1")
        f.do(f"store i64 {done}, ptr {self.rows_done}")

        def carry(at: str, lanes: int, _: list[str]) -> None:
            for position in self.column_sums:
                self.restart(position, at, self.total(position, at))

        is_due = f.let(f"icmp eq i64 {f.let(f'urem i64 {done}, {_ROWS_IN_FLOAT32}')}, 0")
        f.branch(is_due, lambda: self.along_row(carry), lambda: None)

    def restart(self, position: int, at: str, total: str) -> None:
        f = self.function
        f.do(f"store {_DOUBLES} {total}, ptr {f.advanced(self.totals[position], at, 8)}, align 1")
        self.keep(position, at, "zeroinitializer")

    def total(self, position: int, at: str) -> str:
        """Of all the rows so far, in float64."""
        f = self.function
        earlier = f.let(f"load {_DOUBLES}, ptr {f.advanced(self.totals[position], at, 8)}, align 1")
        recent = f.let(f"fpext {FLOATS} {self.recall(position, at)} to {_DOUBLES}")
        return f.let(f"fadd {_DOUBLES} {earlier}, {recent}")

    def store_column_sums(self, at: str, lanes: int, _: list[str]) -> None:
        f = self.function
        for operand, position in enumerate(self.kernel.results):
            if position in self.column_sums:
                total = f.let(f"fptrunc {_DOUBLES} {self.total(position, at)} to {FLOATS}")
                dtype = self.kernel.operands[operand][0]
                total = total if dtype == "float32" else f.rounded(total, dtype)
                self.store(operand, total, at, lanes)

    # Nodes.

    def hoist(self, roots: Iterable[int]) -> None:
        """Work out, before a pass, what is the same all along the row."""
        missing = needed(self.nodes, roots, self.values.__contains__)
        self.work_out((p for p in missing if self.level[p] < Level.ELEMENT), self.values)

    def elements(self, roots: Iterable[int], at: str, lanes: int) -> Values:
        values: Values = ChainMap({}, self.values)

        def is_known(position: int) -> bool:
            if position in self.in_scratch and position not in values:
                values[position] = self.recall(position, at)
            return position in values

        self.work_out(needed(self.nodes, roots, is_known), values, at, lanes)
        return values

    def work_out(
        self, positions: Iterable[int], values: Values, at: str = "0", lanes: int = 1
    ) -> None:
        f = self.function
        for position in positions:
            kind, taken, detail = self.nodes[position]
            arguments = [values[argument] for argument in taken]
            if kind == "load":
                address, dtype, stride = self.place(cast(int, detail), at)
                value = f.load(address, dtype, lanes, stride)
            elif kind == "number":
                value = f.splat("float", self.numbers[cast(int, detail)])
            elif kind == "row_length":
                value = f.splat("float", f.let(f"sitofp i64 {self.length} to float"))
            elif kind == "round":
                value = f.rounded(arguments[0], str(detail))
            elif kind == "power":
                x, y = (f.let(f"extractelement {FLOATS} {a}, i32 0") for a in arguments)
                value = f.splat("float", f.let(f"call float {self.powf}(float {x}, float {y})"))
            else:
                value = f.operate(kind, *arguments)
            values[position] = value

    # Memory.

    def is_spread(self, operand: int) -> bool:
        return self.kernel.operands[operand][1] in ("dense", "strided")

    def place(self, operand: int, at: str) -> tuple[str, str, str | None]:
        """An element's address and dtype, and the stride to the next if they are not neighbours."""
        dtype, spacing = self.kernel.operands[operand]
        stride = self.strides[operand][-1] if spacing == "strided" else None
        address = self.function.advanced(self.addresses[operand], at, stride or size_of(dtype))
        return address, dtype, stride

    def store(self, operand: int, value: str, at: str, lanes: int) -> None:
        address, dtype, stride = self.place(operand, at)
        self.function.store(value, address, dtype, lanes, stride)

    def keep(self, position: int, at: str, value: str) -> None:
        address = self.function.advanced(self.rows[position], at, 4)
        self.function.store(value, address, "float32", LANES)

    def recall(self, position: int, at: str) -> str:
        address = self.function.advanced(self.rows[position], at, 4)
        return self.function.load(address, "float32", LANES)

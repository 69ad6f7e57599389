"""LLVM's text for vectors of float32: their arithmetic, conversions, loads and stores."""

from collections.abc import Callable, Iterable, Sequence
from itertools import count

from replicasim._native.kernel import LANES


def vector(element: str, lanes: int = LANES) -> str:
    return f"<{lanes} x {element}>"


FLOATS, WORDS, BOOLS = map(vector, ("float", "i32", "i1"))

# The LLVM type and the size of a dtype's elements in memory.
_STORED = {
    "float32": ("float", 4),
    "float16": ("half", 2),
    "bfloat16": ("i16", 2),
    "bool": ("i8", 1),
    "int32": ("i32", 4),
    "uint32": ("i32", 4),
}
_INSTRUCTIONS = {
    **{kind: f"f{kind} {FLOATS} {{}}, {{}}" for kind in ("add", "sub", "mul", "div")},
    **{kind: f"{kind} {BOOLS} {{}}, {{}}" for kind in ("and", "or")},
    **{
        kind: f"call {FLOATS} @llvm.{name}.v{LANES}f32({FLOATS} {{}})"
        for kind, name in {"abs": "fabs", "sqrt": "sqrt", "floor": "floor", "ceil": "ceil"}.items()
    },
    "fma": f"call {FLOATS} @llvm.fma.v{LANES}f32({FLOATS} {{}}, {FLOATS} {{}}, {FLOATS} {{}})",
    "neg": f"fneg {FLOATS} {{}}",
    "not": f"xor {BOOLS} {{}}, splat (i1 true)",
    "less": f"fcmp olt {FLOATS} {{}}, {{}}",
    "equal": f"fcmp oeq {FLOATS} {{}}, {{}}",
    "truth": f"fcmp une {FLOATS} {{}}, zeroinitializer",
    "indicator": f"select {BOOLS} {{}}, {FLOATS} splat (float 1.0), {FLOATS} zeroinitializer",
    "select": f"select {BOOLS} {{}}, {FLOATS} {{}}, {FLOATS} {{}}",
}


def size_of(dtype: str) -> int:
    return _STORED[dtype][1]


class Function:
    """The body of a function, written one instruction at a time. Values are their names."""

    def __init__(self) -> None:
        self._lines, self._block, self._numbers = ["entry:"], "entry", count()

    def text(self) -> str:
        body = "\n".join(self._lines)
        return f"define void @kernel(ptr %table) nounwind {{\n{body}\nret void\n}}"

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def let(self, instruction: str) -> str:
        self.do(f"{(name := f'%v{next(self._numbers)}')} = {instruction}")
        return name

    def loop(
        self,
        stop: str,
        step: str | int,
        body: Callable[[str, list[str]], Sequence[str] | None],
        carried: Sequence[tuple[str, str]] = (),
    ) -> list[str]:
        """It runs at least once. `carried` has the type and start of each running value."""
        before, head = self._block, f"loop{next(self._numbers)}"
        self._lines += [f"br label %{head}", f"{head}:"]
        self._block, start = head, len(self._lines)
        index, *values = (f"%v{next(self._numbers)}" for _ in range(1 + len(carried)))
        ends = list(body(index, values) or ())
        following = self.let(f"add i64 {index}, {step}")
        self._lines[start:start] = [
            f"{name} = phi {kind} [{first}, %{before}], [{last}, %{self._block}]"
            for name, (kind, first), last in zip(
                [index, *values], [("i64", "0"), *carried], [following, *ends], strict=True
            )
        ]
        again, self._block = self.let(f"icmp slt i64 {following}, {stop}"), f"after{head}"
        self._lines += [f"br i1 {again}, label %{head}, label %{self._block}", f"{self._block}:"]
        return ends

    def branch(self, condition: str, *sides: Callable[[], object]) -> None:
        """The first side if the condition holds, or else the second. Neither gives a value."""
        name = f"branch{next(self._numbers)}"
        self.do(f"br i1 {condition}, label %{name}side0, label %{name}side1")
        for number, side in enumerate(sides):
            self._block = f"{name}side{number}"
            self.do(f"{self._block}:")
            side()
            self.do(f"br label %after{name}")
        self._block = f"after{name}"
        self.do(f"{self._block}:")

    def advanced(self, address: str, index: str | int, stride: str | int) -> str:
        return self.let(
            f"getelementptr i8, ptr {address}, i64 {self.let(f'mul i64 {index}, {stride}')}"
        )

    def shuffled(self, kind: str, x: str, lanes: Iterable[int], other: str = "poison") -> str:
        picks = [f"i32 {lane}" for lane in lanes]
        mask = f"{vector('i32', len(picks))} <{', '.join(picks)}>"
        return self.let(f"shufflevector {kind} {x}, {kind} {other}, {mask}")

    def splat(self, element: str, x: str) -> str:
        first = self.let(f"insertelement {vector(element)} poison, {element} {x}, i32 0")
        return self.shuffled(vector(element), first, [0] * LANES)

    # Arithmetic.

    def operate(self, kind: str, *arguments: str) -> str:
        if kind in _INSTRUCTIONS:
            return self.let(_INSTRUCTIONS[kind].format(*arguments))
        x = arguments[0]
        if kind in ("maximum", "minimum"):
            y = arguments[1]
            beats = self.operate("less", *((y, x) if kind == "maximum" else (x, y)))
            is_nan = self.let(f"fcmp uno {FLOATS} {x}, {x}")
            return self.operate("select", is_nan, x, self.operate("select", beats, x, y))
        if kind == "ldexp":
            # In two halves, since the power of two itself may not be a normal number.
            n = self.let(f"freeze {WORDS} {self.let(f'fptosi {FLOATS} {arguments[1]} to {WORDS}')}")
            half = self._words("ashr", n, 1)
            for part in (half, self._words("sub", n, half)):
                power = self._words("shl", self._words("add", part, 127), 23)
                x = self.operate("mul", x, self._floats(power))
            return x
        if kind == "mantissa":
            fraction = self._words("and", self._bits(x), 2**23 - 1)
            return self._floats(self._words("or", fraction, 127 << 23))
        assert kind == "exponent", kind
        exponent = self._words("sub", self._words("lshr", self._bits(x), 23), 127)
        return self.let(f"sitofp {WORDS} {exponent} to {FLOATS}")

    def rounded(self, x: str, dtype: str) -> str:
        if dtype == "float16":
            return self._widened(self.let(f"fptrunc {FLOATS} {x} to {vector('half')}"), dtype)
        # To the nearest bfloat16, with ties to even. The carry could turn a NaN into a number.
        bits = self._bits(x)
        odd = self._words("and", self._words("lshr", bits, 16), 1)
        nearest = self._words("add", self._words("add", bits, 0x7FFF), odd)
        is_nan = self.let(f"fcmp uno {FLOATS} {x}, {x}")
        chosen = self.let(
            f"select {BOOLS} {is_nan}, {WORDS} splat (i32 {0x7FC00000}), {WORDS} {nearest}"
        )
        return self._floats(self._words("and", chosen, -(2**16)))

    def _words(self, instruction: str, a: str, b: str | int) -> str:
        return self.let(
            f"{instruction} {WORDS} {a}, {b if isinstance(b, str) else f'splat (i32 {b})'}"
        )

    def _bits(self, x: str) -> str:
        return self.let(f"bitcast {FLOATS} {x} to {WORDS}")

    def _floats(self, bits: str) -> str:
        return self.let(f"bitcast {WORDS} {bits} to {FLOATS}")

    # Memory. A `stride` in bytes is given only if the elements are not contiguous.

    def load(self, address: str, dtype: str, lanes: int, stride: str | None = None) -> str:
        """The first `lanes` elements. The other lanes repeat them, so they hold ordinary values."""
        element = _STORED[dtype][0]
        own = vector(element, lanes)
        if lanes == 1:
            return self._widened(self.splat(element, self.read(element, address)), dtype)
        x = "poison" if stride else self.read(own, address)
        for lane in range(lanes if stride else 0):
            one = self.read(element, self.advanced(address, lane, str(stride)))
            x = self.let(f"insertelement {own} {x}, {element} {one}, i32 {lane}")
        if lanes < LANES:
            x = self.shuffled(own, x, (min(lane, lanes - 1) for lane in range(LANES)))
        return self._widened(x, dtype)

    def store(
        self, x: str, address: str, dtype: str, lanes: int, stride: str | None = None
    ) -> None:
        """The dtype must hold the values exactly."""
        element = _STORED[dtype][0]
        whole, x = vector(element), self._narrowed(x, dtype)
        if lanes > 1 and not stride:
            part = self.shuffled(whole, x, range(lanes))
            self.do(f"store {vector(element, lanes)} {part}, ptr {address}, align 1")
            return
        for lane in range(lanes):
            one = self.let(f"extractelement {whole} {x}, i32 {lane}")
            place = self.advanced(address, lane, stride or 0)
            self.do(f"store {element} {one}, ptr {place}, align 1")

    def read(self, kind: str, address: str) -> str:
        return self.let(f"load {kind}, ptr {address}, align 1")

    def _widened(self, x: str, dtype: str) -> str:
        own = vector(_STORED[dtype][0])
        if dtype == "bfloat16":
            return self._floats(self._words("shl", self.let(f"zext {own} {x} to {WORDS}"), 16))
        if dtype == "bool":
            return self.let(f"icmp ne {own} {x}, zeroinitializer")
        convert = {"float16": "fpext", "int32": "sitofp", "uint32": "uitofp"}.get(dtype)
        return self.let(f"{convert} {own} {x} to {FLOATS}") if convert else x

    def _narrowed(self, x: str, dtype: str) -> str:
        own = vector(_STORED[dtype][0])
        if dtype == "bfloat16":
            return self.let(f"trunc {WORDS} {self._words('lshr', self._bits(x), 16)} to {own}")
        if dtype == "bool":
            return self.let(f"zext {BOOLS} {x} to {own}")
        return self.let(f"fptrunc {FLOATS} {x} to {own}") if dtype == "float16" else x

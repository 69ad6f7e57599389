"""A chain's formulas as one list of nodes, and when each of them is worked out."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple, cast

from replicasim._ir.formula import Value
from replicasim._native.forms import Access
from replicasim._native.kernel import Node, Spacing

REDUCTIONS = ("row_sum", "row_max")
_LOGICAL = ("and", "or", "not", "truth")
_PREDICATES = (*_LOGICAL, "less", "equal")
# Vector instructions, or the time of as many, where that is not one.
_OPERATIONS = {"div": 12, "sqrt": 20, "floor": 2, "ldexp": 8, "maximum": 3, "minimum": 3}
_ROUNDING = {"float16": 4, "bfloat16": 6}
# A value that takes more than this is kept in scratch for a later pass over its row.
_MOST_REPEATED = 12


class Level(IntEnum):
    """How often a node is worked out."""

    ONCE = 0
    ROW = 1
    ELEMENT = 2


class Expression(NamedTuple):
    nodes: tuple[Node, ...]
    results: tuple[int, ...]
    kept: tuple[int, ...]
    loads: tuple[Access, ...]
    numbers: tuple[float, ...]
    operations: float


def linearised(stored: Mapping[Access, Value], spacing: Callable[[Access], Spacing]) -> Expression:
    """Equal values become one node, and floats and bools are converted where they meet."""
    positions: dict[Node, int] = {}
    seen: dict[Value, int] = {}
    bools: set[int] = set()
    loads: dict[Access, int] = {}
    numbers: dict[str, int] = {}

    def add(node: Node, is_bool: bool = False) -> int:
        position = positions.setdefault(node, len(positions))
        if is_bool or node.kind in _PREDICATES:
            bools.add(position)
        return position

    def converted(position: int, to_bool: bool) -> int:
        if (position in bools) == to_bool:
            return position
        return add(Node("truth" if to_bool else "indicator", (position,)))

    def place(value: Value) -> int:
        kind, detail, arguments = value.kind, value.detail, [seen[a] for a in value.arguments]
        if kind == "load":
            operand = len(stored) + loads.setdefault(cast(Access, detail), len(loads))
            return add(Node(kind, (), operand), value.dtype.name == "bool")
        if kind == "number":
            return add(Node(kind, (), numbers.setdefault(str(detail), len(numbers))))
        if kind == "round" and detail not in _ROUNDING:
            return converted(arguments[0], detail == "bool")
        taken = (
            converted(argument, kind in _LOGICAL or (kind, index) == ("select", 0))
            for index, argument in enumerate(arguments)
        )
        return add(Node(kind, tuple(taken), detail))

    # Without recursion, since a chain of polynomials is deep.
    pending = list(stored.values())[::-1]
    while pending:
        if missing := [a for a in pending[-1].arguments if a not in seen]:
            pending += reversed(missing)
        elif (value := pending.pop()) not in seen:
            seen[value] = place(value)

    results = tuple(converted(seen[v], a.dtype.name == "bool") for a, v in stored.items())
    nodes = tuple(positions)
    kept, operations = _kept(nodes, results, [*map(spacing, [*stored, *loads])])
    values = tuple(map(float.fromhex, numbers))
    return Expression(nodes, results, kept, tuple(loads), values, operations)


def levels(nodes: Sequence[Node], spacings: Sequence[Spacing]) -> list[Level]:
    found: list[Level] = []
    for kind, arguments, detail in nodes:
        if kind == "load":
            spacing = spacings[cast(int, detail)]
            found.append({"scalar": Level.ONCE, "row": Level.ROW}.get(spacing, Level.ELEMENT))
        elif kind in REDUCTIONS:
            found.append(Level.ROW)
        elif kind == "column_sum":
            found.append(Level.ELEMENT)
        else:
            found.append(max((found[a] for a in arguments), default=Level.ONCE))
    return found


def row_passes(nodes: Sequence[Node]) -> list[list[int]]:
    """The reductions of each pass over a row. Each needs only those of earlier passes."""
    waits: list[int] = []
    passes: dict[int, list[int]] = {}
    for position, node in enumerate(nodes):
        waits.append(max((waits[a] for a in node.arguments), default=0))
        if node.kind in REDUCTIONS:
            passes.setdefault(waits[-1], []).append(position)
            waits[-1] += 1
    return [passes[number] for number in sorted(passes)]


def needed(nodes: Sequence[Node], roots: Iterable[int], stop: Callable[[int], bool]) -> list[int]:
    """The roots and what they are made from, in order. Nodes where it stops are left out."""
    found: set[int] = set()
    pending = list(roots)
    while pending:
        if (position := pending.pop()) not in found and not stop(position):
            found.add(position)
            pending += nodes[position].arguments
    return sorted(found)


def _kept(
    nodes: Sequence[Node], results: Sequence[int], spacings: Sequence[Spacing]
) -> tuple[tuple[int, ...], float]:
    """The nodes that get a row of scratch, and the operations for each element in all passes."""
    level = levels(nodes, spacings)
    kept: set[int] = set()
    earlier: set[int] = set()

    def work(roots: Iterable[int], stop: Callable[[int], bool]) -> list[int]:
        return needed(nodes, roots, lambda p: level[p] < Level.ELEMENT or stop(p))

    def operations(positions: Iterable[int]) -> float:
        return sum(
            _OPERATIONS.get(nodes[p].kind) or _ROUNDING.get(str(nodes[p].detail), 1)
            for p in positions
        )

    def is_kept(position: int) -> bool:
        repeated = position in earlier and nodes[position].kind not in _PREDICATES
        if repeated and operations(work([position], kept.__contains__)) > _MOST_REPEATED:
            kept.add(position)
        return position in kept

    total = float(len(results))
    passes = [[nodes[p].arguments[0] for p in each] for each in row_passes(nodes)]
    for roots in [*passes, list(results)]:
        done = work(roots, is_kept)
        total += operations(done) + len(roots)
        earlier.update(done)
    sums = (position for position, node in enumerate(nodes) if node.kind == "column_sum")
    return tuple(sorted({*kept, *sums})), total

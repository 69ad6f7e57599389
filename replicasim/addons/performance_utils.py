"""A rough count of the arithmetic in a graph. `replicasim estimate` gives times."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from replicasim import Graph, Ir
from replicasim._ir.host_data import table_to_string
from replicasim._ir.node import Node
from replicasim.ops._control.graph_ops import Conditional, Repeat

__all__ = [
    "evaluate_FLOPs",
    "evaluate_ir_FLOPs",
    "format_flops_scientific",
    "print_FLOPs",
    "total_FLOPs",
]

_TOTAL = "TOT"
# PopART's first op has this number.
_FIRST_NUMBER = 100
_TYPES = {
    **{name: name.title() for name in ("add", "sub", "mul", "div")},
    **dict.fromkeys(("matmul", "matmul_pow2scaled"), "MatMul"),
    **dict.fromkeys(("group_norm", "layer_norm"), "GroupNormalization"),
}
_EXPONENTS = {"K": 3, "M": 6, "G": 9, "T": 12}


def _count(kind: str, node: Node) -> int:
    result = node.outputs[0]
    if kind == "MatMul":
        return 2 * node.inputs[0].shape[-1] * result.nelms
    if kind == "GroupNormalization":
        # A mean and a deviation for each group of each sample.
        return 4 * result.nelms + 2 * result.shape[0] * getattr(node.op, "groups", 1)
    return result.nelms


def _evaluate(graph: Graph, times: int) -> dict[str, Any]:
    breakdown: dict[str, Any] = {}
    total = 0
    for node in graph._nodes:
        op, number = node.op, _FIRST_NUMBER + node.number
        if kind := _TYPES.get(op.label):
            breakdown.setdefault(kind, {})[number] = count = times * _count(kind, node)
            total += count
        elif op.graphs:
            runs = times * (op.count if isinstance(op, Repeat) else 1)
            # Only one branch runs, so take the dearer.
            inner = max((_evaluate(g, runs) for g in op.graphs), key=lambda found: found[_TOTAL])
            site = {Repeat: "Loop", Conditional: "If"}.get(type(op), "Call")
            breakdown[f"{site}_{number}"] = inner
            total += inner[_TOTAL]
    return breakdown | {_TOTAL: total}


def evaluate_FLOPs(graph: Graph) -> dict[str, Any]:
    """The total under `"TOT"`, each op type's counts by op number, and each call site's own."""
    return _evaluate(graph, 1)


def evaluate_ir_FLOPs(ir: Ir) -> dict[str, Any]:
    """`evaluate_FLOPs` of the main graph, over all replicas."""
    return _evaluate(ir.main_graph, ir.replication_factor)


def total_FLOPs(ir: Ir) -> int:
    """The floating-point operations of one run, over all replicas."""
    return int(evaluate_ir_FLOPs(ir)[_TOTAL])


def _ops(breakdown: Mapping[str, Any]) -> Iterator[tuple[str, int, int]]:
    """The type, number and count of each op, at any depth."""
    for key, inner in breakdown.items():
        if key == _TOTAL:
            continue
        if _TOTAL in inner:
            yield from _ops(inner)
        else:
            yield from ((key, number, count) for number, count in inner.items())


def print_FLOPs(
    flops_breakdown: Mapping[str, Any], mode: str = "type", numerical_format: str = "nearest3"
) -> None:
    """Print the counts, largest first, with a row for each op type, or for each op if `"flat"`."""
    if mode not in ("type", "flat"):
        raise ValueError(f"mode must be 'type' or 'flat', not {mode!r}.")
    counts: Counter[str] = Counter()
    for kind, number, count in _ops(flops_breakdown):
        counts[kind if mode == "type" else f"{kind} {number}"] += count
    total = flops_breakdown[_TOTAL]
    rows = [
        (name, format_flops_scientific(count, numerical_format), f"{count / (total or 1):.1%}")
        for name, count in [(_TOTAL, total), *counts.most_common()]
    ]
    print(table_to_string([("Op", "FLOPs", "Share"), *rows]))


def format_flops_scientific(val: float, format: str = "nearest3") -> str:
    """A count such as `9.072E+03`, whose exponent is a multiple of 3 or that of K, M, G or T."""
    if format not in (choices := ("nearest3", *_EXPONENTS)):
        raise ValueError(f"format must be one of {choices}, not {format!r}.")
    exponent = _EXPONENTS.get(format) or 3 * math.floor(math.log10(abs(val) or 1) / 3)
    return f"{val / 10**exponent:.3f}E{exponent:+03d}"

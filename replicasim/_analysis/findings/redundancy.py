"""All-reduces of values that are equal already."""

from collections.abc import Iterator

from replicasim._analysis.equality import Equality
from replicasim._analysis.findings.finding import Finding, finding
from replicasim._analysis.findings.wording import described
from replicasim._ir.op import Op
from replicasim._support.source import Source


def redundant_collectives(equality: Equality) -> Iterator[Finding]:
    # An all-reduce in a graph with several callers is needed if any of them needs it.
    redundant: dict[tuple[str, Source], Op] = {}
    needed = set()
    for value in equality.ssa.all:
        if (step := value.step) and step.op.all_reduces and step.grouping:
            key = step.inputs[0].name, step.source
            if equality.holds(value.inputs[0], equality.partitions.of(step.grouping)):
                redundant[key] = step.op
            else:
                needed.add(key)
    for (name, source), op in redundant.items():
        if (name, source) not in needed and op.over and op.reduces_by:
            advice = {
                "add": f"Multiply it by {op.over.size} instead, if that is meant.",
                "mean": "Use it as it is.",
                "min": "Use it as it is.",
                "max": "Use it as it is.",
            }.get(op.reduces_by, "Each replica can work out the result alone.")
            yield finding(
                "redundant-collective",
                name,
                source,
                f"'{name}' is already equal within each group ({described(op.over)}), "
                f"so {op.label} need not send it.",
                advice,
            )

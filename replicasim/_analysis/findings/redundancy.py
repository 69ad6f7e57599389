"""All-reduces of values that are equal already."""

from collections.abc import Iterator

from replicasim._analysis.equality import Equality
from replicasim._analysis.findings.finding import Finding, finding
from replicasim._analysis.findings.wording import described
from replicasim._support.source import Source
from replicasim.ops.collectives._reduce import AllReduce
from replicasim.ops.collectives._reduction import Reduction


def redundant_collectives(equality: Equality) -> Iterator[Finding]:
    # An all-reduce in a graph with several callers is needed if any of them needs it.
    redundant: dict[tuple[str, Source], AllReduce] = {}
    needed = set()
    for version in equality.versions.all:
        if (step := version.step) and isinstance(step.op, AllReduce) and step.grouping:
            key = step.inputs[0].name, step.source
            if equality[version.inputs[0]] >= equality.partitions.of(step.grouping):
                redundant[key] = step.op
            else:
                needed.add(key)
    for (name, source), op in redundant.items():
        if (name, source) not in needed:
            advice = {
                Reduction.ADD: f"Multiply it by {op.grouping.size} instead, if that is meant.",
                Reduction.MEAN: "Use it as it is.",
                Reduction.MIN: "Use it as it is.",
                Reduction.MAX: "Use it as it is.",
            }.get(op.reduction, "Each replica can work out the result alone.")
            yield finding(
                "redundant-collective",
                name,
                source,
                f"'{name}' is already equal within each group ({described(op.grouping)}), "
                f"so {op.label} need not send it.",
                advice,
            )

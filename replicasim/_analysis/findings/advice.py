"""Where a difference between replicas starts, and how to remove it without hiding the fault."""

from collections.abc import Iterator

from replicasim._analysis.equality import Equality
from replicasim._analysis.findings.provenance import Provenance, last_stretch
from replicasim._analysis.findings.wording import (
    described,
    group_argument,
    groups_named,
    some_replicas,
)
from replicasim._analysis.forms import Forms
from replicasim._analysis.partitions import Partition
from replicasim._analysis.ssa import SsaValue
from replicasim._support.traversal import nearest_first


def explanation(
    forms: Forms,
    provenance: Provenance,
    start: SsaValue,
    lacking: Partition,
    remedy: str,
    alternative: str | None,
) -> Iterator[str]:
    """`lacking` are the groups over which nothing reduces, and `remedy` the plainest way to."""
    survived = provenance.survived.step if provenance.survived else None
    if not (start.step or start.variable):
        yield from _between_roles(start)
        return
    stretch, earliest = list(last_stretch(provenance)), forms.partial_sums(lacking).earliest
    if product := next((earliest[link.value] for link in stretch if link.value in earliest), None):
        yield from _sum_it(product, lacking)
        return
    origin, cure = _origin(start, forms.equality)
    if survived and survived.op.over:
        yield (
            f"The difference starts at {origin}, and {survived.op.label} ({survived.source}) over "
            f"{described(survived.op.over)} does not remove it: "
            f"nothing reduces over {groups_named(lacking)}."
        )
    else:
        yield f"The difference starts at {origin} and no all-reduce removes it."

    branch = next((link.value.branch for link in stretch if link.enters_by_condition), None)
    on_stretch = any(link.value.step is survived for link in stretch)
    if branch:
        yield (
            f"It decides the branch at {branch.source}. Make the condition equal first: "
            'ops.collectives.replicated_all_reduce(condition, "or").'
        )
    elif survived and on_stretch and start.variable:
        yield f"All-reduce the partial results that are computed from '{start.variable.name}'."
    elif survived and on_stretch and survived.op.all_reduces:
        yield f"Give the reduction at {survived.source} groups that hold those replicas together."
    elif survived and on_stretch:
        yield (
            "All-reduce the scattered parts between the groups, or scatter over all the replicas. "
            "Then all-gather them, unless a shard is wanted."
        )
    elif cure and _is_setting(start) and stretch[-1].value is start:
        cure += " If not, all-reduce it."
    else:
        yield remedy
    if advice := cure or alternative:
        yield advice


def _sum_it(product: SsaValue, lacking: Partition) -> Iterator[str]:
    # Reducing the gradient instead would make the replicas agree, and leave them wrong.
    assert product.step
    group = group_argument(lacking.grouping)
    yield (
        f"{product.step.op.label} ({product.step.source}) leaves each replica a partial sum, "
        f"and nothing adds those up over {groups_named(lacking)}."
    )
    yield (
        f'Sum its result there: ops.collectives.replicated_all_reduce(t, "add"{group}). '
        "If autodiff made it as that line's gradient, pass the line's equal input through "
        f'replicated_all_reduce_identical_inputs(t, "add"{group}).'
    )


def _between_roles(meeting: SsaValue) -> Iterator[str]:
    ways = (
        f"{_last_line(part)} on {some_replicas(sorted(part.members or ()))}"
        for part in meeting.inputs[:2]
    )
    yield f"Roles come by it in different ways: it is {', and '.join(ways)}."
    yield "All-reduce what they compute it from, then apply the same ops to the result in each."


def _last_line(value: SsaValue) -> str:
    steps = (v.step for v in nearest_first([value], lambda v: v.inputs) if v.step)
    return next((f"computed at {step.source}" for step in steps), "left as it is")


def _is_setting(start: SsaValue) -> bool:
    """Whether it is one float, such as a learning rate, which it would be odd to reduce."""
    view = start.view
    return view is not None and view.spec.nelms == 1 and view.spec.dtype.is_floating_point


def _origin(start: SsaValue, equality: Equality) -> tuple[str, str | None]:
    """Where a difference starts, and what would remove it there, if anything."""
    if slot := start.variable:
        return f"variable '{slot.name}' ({slot.source})", None
    assert start.step
    op = start.step.op
    if op.stream_read:
        stream = next(s for s in equality.ssa.program.inputs if s.name == op.stream_read)
        return f"stream '{stream.name}' ({stream.source})", (
            f"If '{stream.name}' brings these replicas the same data, say so: "
            f"h2d_stream(..., equal_within=grouping), or check --equal-stream {stream.name}."
        )
    place = f"{op.label} ({start.step.source})"
    if not op.deterministic:
        return place, "If equal inputs give that op equal results, declare it deterministic."
    if op.traffic and op.over and op.over.count > 1:
        return place, None
    return place, "That op gives each member its own part; an all-gather puts the parts together."

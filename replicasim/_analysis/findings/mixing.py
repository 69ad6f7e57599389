"""Collectives that add up different pieces of a tensor."""

from collections.abc import Iterator

from replicasim._analysis.findings.finding import Finding, finding
from replicasim._analysis.findings.wording import described, groups_named, some_replicas
from replicasim._analysis.forms import Forms
from replicasim._analysis.linearity import routes_of
from replicasim._analysis.partitions import Partition
from replicasim._analysis.ssa import SsaValue
from replicasim._program.program import VariableSlot
from replicasim._support.traversal import reached


def reduced_pieces(forms: Forms) -> Iterator[Finding]:
    """Reductions of a tensor that is cut, then those whose result updates one that is."""
    reported = set()
    for value in forms.collectives:
        if found := _of_cut_tensor(forms, value):
            reported.add(value)
            yield found
    seen: set[tuple[SsaValue, Partition]] = set()
    for slot in forms.updates.trained.values():
        for value, holders in _reductions_into(forms, slot, seen):
            if value not in reported and (found := _of_cut_variable(forms, value, slot, holders)):
                reported.add(value)
                yield found


def _of_cut_tensor(forms: Forms, value: SsaValue) -> Finding | None:
    step, view = value.step, value.reads[0]
    assert step and step.op.over
    if not step.op.reduces_by:
        return None
    for cut, axis, _ in forms.pieces.read(value.inputs[0], view):
        groups, holders = forms.groups_of(value), forms.partitions.of(cut.grouping).positions
        if holders >= groups or (
            value.users and all(_removes(u, value, axis) for u in value.users)
        ):
            continue
        onward = reached(
            [value], lambda v: (u for u in v.users if u.step and u.step.op.elementwise)
        )
        gathers = (u for v in onward for u in v.users if u.step and u.step.op.gathered_axis == axis)
        is_sure = view.spec.meta_shape or value in forms.updates.gradients or any(gathers)
        return finding(
            "reduced-pieces" if is_sure else "possibly-reduced-pieces",
            view.name,
            step.source,
            f"{step.op.label} combines '{view.name}' over "
            f"{some_replicas(groups.first_split(holders))}, "
            "but they hold different pieces of one tensor.",
            f"It is cut over {described(cut.grouping)} by {cut.label} ({cut.source}).",
            _narrower(groups, holders),
        )
    return None


def _removes(user: SsaValue, value: SsaValue, axis: int) -> bool:
    """Whether it reduces the axis, after which it does not matter which elements were paired."""
    if user.step is None or user.inputs != [value]:
        return False
    (route,) = routes_of(user)
    return route.others == "reduced" and not any(a is not None for a in route.axes[axis : axis + 1])


def _reductions_into(
    forms: Forms, slot: VariableSlot, seen: set[tuple[SsaValue, Partition]]
) -> Iterator[tuple[SsaValue, Partition]]:
    """The reductions that are added to a variable, each with the replicas that have one piece."""
    pending = [(v, forms.equality.promise(slot)) for v in forms.ssa.fetched_by_role[slot.name]]
    while pending:
        value, holders = item = pending.pop()
        if item in seen or holders is forms.partitions.everywhere:
            continue
        seen.add(item)
        step, out = value.step, value.view
        if step is None or out is None:
            pending += ((side, holders) for side in value.sides)
        elif step.op.reduces_by or step.op.cuts_shard:
            if step.op.cuts and not slot.reorder:
                continue
            holders = forms.partitions.of(slot.grouping) if step.op.cuts else holders
            if step.grouping:
                yield value, holders
            pending.append((value.inputs[0], holders))
        elif step.op.elementwise or step.op.remote_buffer:
            large = {x for view, x in value.operands if view.spec.nelms == out.spec.nelms}
            for term in forms.linearity.terms(value):
                if len(own := [x for x in term.factors + term.divisors if x in large]) == 1:
                    pending.append((own[0], holders))


def _of_cut_variable(
    forms: Forms, value: SsaValue, slot: VariableSlot, holders: Partition
) -> Finding | None:
    step, groups = value.step, forms.groups_of(value)
    assert step
    if slot.all_replicas or holders >= groups.among(value.members):
        return None
    if step.op.reduces_by == "mean" and not slot.reorder and _is_average(forms, value, slot):
        return None
    # A variable that each replica has to itself may be a copy, unless they read the same data.
    shares_data = any(
        s.equal_within and s.spec.nelms > 1 and forms.partitions.of(s.equal_within).overlaps(groups)
        for s in forms.ssa.program.inputs
    )
    is_sure = slot.grouping.size > 1 or shares_data
    return finding(
        "reduced-pieces" if is_sure else "possibly-reduced-pieces",
        step.inputs[0].name,
        step.source,
        f"{step.op.label} combines '{step.inputs[0].name}' over "
        f"{some_replicas(groups.among(value.members).first_split(holders))}, "
        f"but they hold different pieces of variable '{slot.name}', which it updates.",
        f"The variable ({slot.source}) is the same only within {groups_named(holders)}.",
        _narrower(groups, holders),
    )


def _is_average(forms: Forms, value: SsaValue, slot: VariableSlot) -> bool:
    """Whether it averages the variable itself, as local SGD does with its copies."""

    def added(v: SsaValue) -> Iterator[SsaValue]:
        if v.step is None:
            yield from v.sides[:1]
        elif v.step.op.elementwise:
            yield from (
                t.factors[0]
                for t in forms.linearity.terms(v)
                if t.factors and t.scale == 1 and not t.factors[1:]
            )

    return any(v.variable is slot for v in reached(value.inputs, added))


def _narrower(groups: Partition, holders: Partition) -> str:
    if not groups.overlaps(holders):
        return "No two of them hold the same piece, so remove this reduction, or change its groups."
    return f"Reduce only among those that hold the same piece: {groups_named(groups & holders)}."

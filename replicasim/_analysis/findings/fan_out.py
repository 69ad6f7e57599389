"""The gradient of a column-parallel layer's input, used before it is summed.

An equal tensor that meets each replica's piece of a weight gets a term of its gradient from each.
If the weights before it are in pieces too, no variable drifts apart for want of that sum.
"""

from collections.abc import Iterator
from typing import NamedTuple

from replicasim._analysis.findings.finding import Finding, finding
from replicasim._analysis.findings.wording import group_argument, groups_named
from replicasim._analysis.forms import Forms
from replicasim._analysis.linearity import may_be_product, routes_of
from replicasim._analysis.partitions import Partition
from replicasim._analysis.ssa import SsaValue
from replicasim._program.program import VariableSlot


class _Layer(NamedTuple):
    """A product of a weight in pieces and another tensor."""

    slot: VariableSlot
    other: SsaValue
    # The stride in the weight of the axis that is summed over, which a transpose does not change.
    contracted: int


def unsummed_gradients(forms: Forms) -> Iterator[Finding]:
    forward: dict[str, tuple[_Layer, SsaValue]] = {}
    seen: set[tuple[SsaValue, Partition]] = set()
    for value in filter(may_be_product, forms.ssa.all):
        if not (layer := _as_layer(forms, value)):
            continue
        name, groups = layer.slot.name, forms.partitions.of(layer.slot.grouping).positions
        if forms.equality.holds(layer.other, groups.among(value.members)):
            # An input that a collective has made equal shows that these are not separate models.
            if layer.other in forms.communicated and layer.other in forms.updates.learned:
                forward[name] = layer, value
            continue
        is_gradient = name in forward and forward[name][0].contracted != layer.contracted
        if is_gradient and (reader := _meets_piece(forms, value, groups, seen)):
            yield _report(layer.slot, forward[name][1], reader, groups)


def _as_layer(forms: Forms, product: SsaValue) -> _Layer | None:
    for index, view in enumerate(product.reads):
        slot = forms.updates.variable_behind(product.inputs[index])
        if slot and slot.grouping.count > 1 and view.spec.rank == 2:
            axes = routes_of(product)[index].axes
            if axes.count(None) == 1 and forms.linearity.terms(product):
                stride = view.window.strides[axes.index(None)]
                return _Layer(slot, product.inputs[1 - index], stride)
    return None


def _meets_piece(
    forms: Forms, start: SsaValue, groups: Partition, seen: set[tuple[SsaValue, Partition]]
) -> SsaValue | None:
    """The first product or lookup in which a partial sum meets a replica's own piece."""
    pending = [start]
    for value in pending:
        for user in value.users:
            if (user, groups) in seen or user not in forms.updates.feeding:
                continue
            if user.step is None:
                # What stays in a variable for the next run is no longer this gradient.
                is_carried = value in user.sides and (user.patches or user.kind == "loop")
            else:
                terms = [t for t in forms.linearity.terms(user) if value in t.factors]
                if user.step.op.over or not terms:
                    continue
                others = [x for t in terms for x in t.factors + t.divisors if x is not value]
                indices = [x for view, x in user.operands if view.spec.dtype.is_int]
                is_carried = all(forms.equality.holds(x, groups) for x in others + indices)
                if not is_carried and not user.step.op.elementwise:
                    return user
            if is_carried:
                seen.add((user, groups))
                pending.append(user)
    return None


def _report(slot: VariableSlot, layer: SsaValue, reader: SsaValue, groups: Partition) -> Finding:
    assert layer.step and reader.step
    return finding(
        "unsummed-gradient",
        slot.name,
        layer.step.source,
        f"{layer.step.op.label} multiplies an equal input by each replica's part of '{slot.name}', "
        f"but nothing sums that input's gradient over {groups_named(groups)}.",
        f"{reader.step.op.label} ({reader.step.source}) takes one replica's term for the whole.",
        "Pass the input through ops.collectives."
        f'replicated_all_reduce_identical_inputs(t, "add"{group_argument(groups.grouping)}).',
    )

"""Join the roles' SSA values where they meet: at the calls that they share, and at variables.

Two values are congruent if they are the same expression of the same things, whichever roles
compute them (global value numbering). Congruent values get the same partition from the equality
analysis, and it holds for their roles together. So at a meeting, replicas that bring congruent
values are compared by that partition, and all others are taken to differ.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence

from replicasim._analysis.matching import Matching
from replicasim._analysis.ssa import SsaForm, SsaValue
from replicasim._ir.op import Op
from replicasim._program.digests import Digests
from replicasim._program.program import Step
from replicasim._program.storage import View
from replicasim._support.traversal import reached

# What a value must share with another to be compared, the value, and the replicas that bring it.
_Brought = tuple[Hashable, SsaValue, Iterable[int]]


def join_roles(ssa: SsaForm) -> None:
    """Make each shared call read what reaches it, and each variable what its holders have."""
    matching = Matching(ssa.program)
    results = {v.step: v for v in ssa.all if v.step in matching.shared}
    inputs = {step: value.inputs[0] for step, value in results.items()}
    inputs |= {step: value for step, value in ssa.conditions.items() if step in matching.shared}
    # Calls of one op that receive in the same iterations are taken as one call.
    calls: dict[Step, Hashable] = {
        step: (
            _hashable(step.op),
            _form(step.inputs[0]),
            matching.block_of[step],
            frozenset(delivery.received_in for delivery in matching.deliveries[step]),
        )
        for step in inputs
    }
    numbers = _numbers(ssa, calls)

    brought: defaultdict[Hashable, list[_Brought]] = defaultdict(list)
    for step, call in calls.items():
        for delivery in matching.deliveries[step]:
            sender, value = delivery.step, inputs[delivery.step]
            depth = _depth(results.get(sender, value), value)
            operand = numbers[value], _form(sender.inputs[0]), depth
            key = operand, delivery.sent_in, delivery.received_in
            brought[call].append((key, value, delivery.cohort.members))
    first_joins = len(ssa.all)
    joins = {call: _joined(ssa, brought[call]) for call in dict.fromkeys(calls.values())}
    for step, value in results.items():
        inputs[step].users.remove(value)
        value.inputs = []
        value.add_input(joins[calls[step]])
    ssa.conditions.update((step, joins[call]) for step, call in calls.items() if step.blocks)
    for name, values in ssa.fetched_by_role.items():
        if len(values) > 1:
            ssa.fetched[name] = _joined(ssa, [(numbers[v], v, v.members or ()) for v in values])
    # Only a join may come before its inputs.
    ssa.all = ssa.all[first_joins:] + ssa.all[:first_joins]


def _joined(ssa: SsaForm, brought: Sequence[_Brought]) -> SsaValue:
    alike: dict[Hashable, tuple[dict[SsaValue, None], set[int]]] = {}
    for key, value, replicas in brought:
        values, members = alike.setdefault(key, ({}, set()))
        values[value] = None
        members.update(replicas)
    parts = [ssa.join([*values], frozenset(members), True) for values, members in alike.values()]
    return ssa.join(parts, frozenset(r for _, members in alike.values() for r in members), False)


def _numbers(ssa: SsaForm, calls: dict[Step, Hashable]) -> dict[SsaValue, SsaValue]:
    """For each value, the first that is congruent with it."""
    numbers = {value: value for value in _private(ssa, calls)}
    digests = Digests()
    forms: dict[Hashable, int] = {}
    pending = [
        (value, forms.setdefault(_expression(value, calls, digests), len(forms)))
        for value in ssa.all
        if value not in numbers
    ]
    # The first round takes whatever comes round a loop to be congruent, and later ones refine that.
    changed = True
    while changed:
        changed, firsts = False, dict[Hashable, SsaValue]()
        for value, form in pending:
            step = value.step
            if step and step.is_copy and value.loops == value.inputs[0].loops:
                number = numbers[value.inputs[0]]
            else:
                operands = () if step in calls else tuple(map(numbers.get, value.inputs))
                key = frozenset(operands) if _commutes(value) else operands
                number = firsts.setdefault((form, key), value)
            changed |= numbers.get(value) is not number
            numbers[value] = number
    return numbers


def _commutes(value: SsaValue) -> bool:
    """Whether the two operands can change places and leave the rest of the expression as it is."""
    if not (value.step and value.step.op.commutes):
        return False
    return len({(_form(view), _depth(value, x)) for view, x in value.operands}) == 1


def _private(ssa: SsaForm, calls: dict[Step, Hashable]) -> set[SsaValue]:
    """What comes from a variable or stream of only one role, which is most of a pipeline."""
    users = Counter(effect for role in ssa.program.roles for effect in role.effects)
    starts = [
        value
        for value in ssa.all
        if (value.variable and len(ssa.fetched_by_role[value.variable.name]) == 1)
        or (value.step and value.step.op.effect and users[value.step.op.effect] == 1)
    ]
    return reached(starts, lambda value: (user for user in value.users if user.step not in calls))


def _expression(value: SsaValue, calls: dict[Step, Hashable], digests: Digests) -> Hashable:
    """All that decides a value, but for its inputs."""
    step, view = value.step, value.view
    if value.variable:
        return value.variable.name
    if step and step in calls:
        return calls[step]
    if view and not step:
        return view.spec, digests.of(view.buffer.data)
    counts = tuple(loop.op for loop in value.loops)
    place = counts, tuple(_depth(value, x) for x in value.inputs)
    if step and view:
        operands = tuple(map(_form, step.outputs + value.reads))
        return _hashable(step.op), operands, step.outputs.index(view), place
    return value.kind, value.patches, value.branch and _form(value.branch.inputs[0]), place


def _form(view: View) -> Hashable:
    return view.window, view.buffer.spec


def _depth(user: SsaValue, value: SsaValue) -> int:
    """The loops that hold both. From any other loop, a value is that of the last iteration."""
    return sum(a is b for a, b in zip(user.loops, value.loops, strict=False))


def _hashable(op: Op) -> Hashable:
    try:
        hash(op)
    except TypeError:
        return id(op)
    return op

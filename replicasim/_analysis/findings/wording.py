"""Groupings and sets of replicas as findings give them: briefly, however many replicas."""

from replicasim._analysis.partitions import Partition
from replicasim._analysis.ssa import SsaValue
from replicasim._ir.grouping import Grouping
from replicasim._program.program import Step
from replicasim._support.words import replica_list

_MOST_LISTED = 8


def described(grouping: Grouping) -> str:
    if len(grouping.table) > 2 * _MOST_LISTED:
        return f"{grouping.count:,} groups of {grouping.size:,}"
    return str(grouping)


def groups_named(groups: Partition) -> str:
    if grouping := groups.grouping:
        return f"all {grouping.size} replicas" if grouping.count == 1 else described(grouping)
    return f"groups such as {some_replicas(max(groups.sets, key=len))}"


def made_by(value: SsaValue) -> str:
    """The variable, stream, constant or op that a value is, or is a copy of."""
    while value.inputs and (value.step is None or _only_moves(value.step)):
        value = value.inputs[0]
    if value.variable:
        return f"variable '{value.variable.name}' ({value.variable.source})"
    if value.step is None:
        return "a constant"
    op = value.step.op
    return f"{f'stream {op.stream_read!r}' if op.stream_read else op.label} ({value.step.source})"


def _only_moves(step: Step) -> bool:
    return step.op.moves_data and not (step.op.over or step.op.stream_read)


def group_argument(grouping: Grouping | None) -> str:
    if grouping and grouping.count == 1:
        return ""
    if grouping is None or grouping.stride is None:
        return ", group=..."
    return f", ir.replica_grouping(stride={grouping.stride}, group_size={grouping.size})"


def some_replicas(members: list[int]) -> str:
    if len(members) <= _MOST_LISTED or members[-1] - members[0] < len(members):
        return replica_list(members)
    return f"{replica_list(members[:_MOST_LISTED])} and {len(members) - _MOST_LISTED:,} more"

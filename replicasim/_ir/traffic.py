"""The terms in which an op says what it does across replicas."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple


class Pattern(Enum):
    """The ways in which bytes cross a group, which a machine can price."""

    ALL_REDUCE = auto()
    REDUCE_SCATTER = auto()
    ALL_GATHER = auto()
    ALL_TO_ALL = auto()
    # The whole buffer passes down, or up, a tree of the members.
    TREE = auto()
    POINT_TO_POINT = auto()

    def share_sent(self, members: int) -> float:
        """The part of its larger buffer that a member sends to the others."""
        if self in (Pattern.TREE, Pattern.POINT_TO_POINT):
            return 1
        return (1 - 1 / members) * (2 if self is Pattern.ALL_REDUCE else 1)


class Traffic(NamedTuple):
    """What a collective is called, and how its tensors would cross an accelerator's network."""

    kind: str
    pattern: Pattern


class Share(NamedTuple):
    """What one member's result is made from.

    Two replicas get equal results if they take the same `part` of equal inputs.
    """

    # The positions, in its group, of the members whose inputs it uses. A range or a tuple.
    sources: Sequence[int]
    part: int = 0

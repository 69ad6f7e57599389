"""Questions about which of a capture's tensors were made from which."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from functools import cached_property

from replicasim._compare.capture import Capture, Captured, Kind
from replicasim._support.traversal import reached


class Graph:
    def __init__(self, capture: Capture) -> None:
        self.capture = capture
        self.order = {tensor: position for position, tensor in enumerate(capture.tensors)}
        self.children: defaultdict[Captured, list[Captured]] = defaultdict(list)
        # The computed tensors of each step, by their line and op, and by their whole site.
        self.at: defaultdict[tuple[int, Hashable], list[Captured]] = defaultdict(list)
        for tensor in capture.tensors:
            for parent in tensor.parents:
                self.children[parent].append(tensor)
        for tensor in capture.tensors:
            if (
                tensor.kind is Kind.INTERMEDIATE
                and tensor.values
                and not self.is_running_sum(tensor)
            ):
                self.at[tensor.step, tensor.site.line].append(tensor)
                self.at[tensor.step, tensor.site].append(tensor)

    def ancestors(self, tensors: Iterable[Captured]) -> set[Captured]:
        return reached(tensors, lambda tensor: tensor.parents)

    def descendants(self, tensors: Iterable[Captured]) -> set[Captured]:
        return reached(tensors, self.children.__getitem__)

    def in_order(self, tensors: Iterable[Captured]) -> list[Captured]:
        return sorted(tensors, key=self.order.__getitem__)

    @cached_property
    def learnt(self) -> set[Captured]:
        """What depends on a float variable that steps write to, as counts and settings do not."""
        written = (v for v in self.capture.variables if v.states[-1].parents != v.states[:1])
        return self.descendants(v.states[0] for v in written if v.states[0].roundoff)

    @cached_property
    def updates(self) -> set[Captured]:
        """The last values that each step gives the variables."""
        states = (state for variable in self.capture.variables for state in variable.states[1:])
        last = {parent for state in states for parent in state.parents if parent.step == state.step}
        # A sharded variable is worked on in one place, and then stored in another.
        return last | {parent for tensor in last if not tensor.values for parent in tensor.parents}

    def is_running_sum(self, tensor: Captured) -> bool:
        """Whether only the same op reads it again, as with all but an accumulator's last value."""
        site, children = tensor.site, self.children[tensor]
        return (
            bool(children)
            and not tensor.over
            and all(
                (child.step, child.site.line, child.site.stack[:1])
                == (tensor.step, site.line, site.stack[:1])
                for child in children
            )
        )

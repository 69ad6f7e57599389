"""What decides whether a collective may overlap compute, and what moves with it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import dataclass

from replicasim._cost.timeline.contents import Content
from replicasim._cost.timeline.tasks import Kind, Task, Values
from replicasim._ir.grouping import Grouping
from replicasim._program.program import Step


@dataclass(frozen=True)
class Freedom:
    """Which collectives may run beside compute."""

    # Those of weights and gradients, and those of activations.
    data: bool
    model: bool
    # Whether a collective that takes memory may start before its place in the program.
    prefetch: bool


class Calls:
    """`shared` are the steps that meet those of other roles, which keep their order."""

    def __init__(
        self, tasks: Sequence[Task], values: Values, freedom: Freedom, shared: Set[Step]
    ) -> None:
        self.freedom, self.shared, self._values = freedom, shared, values
        # For each grouping, the most memory that a call takes ahead of its place.
        self.prefetched: Counter[Grouping | None] = Counter()
        # For each value, the tasks that use it, in order.
        self.users: list[list[Task]] = [[] for _ in values.sizes]
        for task in tasks:
            for value in task.reads + task.writes:
                if not (users := self.users[value]) or users[-1] is not task:
                    users.append(task)

    def moves_weights(self, call: Task) -> bool:
        return self._values.contents[call.reads[0]] is not Content.ACTIVATIONS

    def overlaps(self, call: Task) -> bool:
        return self.freedom.data if self.moves_weights(call) else self.freedom.model

    def beside_compute(self, tasks: Sequence[Task]) -> list[Task]:
        """The collectives of weights and gradients that overlap."""
        calls = (task for task in tasks if task.kind is Kind.CALL)
        return [call for call in calls if self.moves_weights(call) and self.overlaps(call)]

    def moves_work(self, call: Task) -> bool:
        """A pipeline's transfers are its schedule, so the work around them stays where it is."""
        is_transfer = call.step in self.shared and call.step.op.rounds is not None
        return self.overlaps(call) and not is_transfer

    def feeders(self, call: Task) -> set[Task]:
        """The light tasks whose results serve only this call."""
        found, pending = set(), [call]
        while pending:
            for value in (task := pending.pop()).reads:
                maker = (users := self.users[value])[0]
                is_private = len(users) == 2 and users[1] is task and maker.writes == (value,)
                if is_private and maker.kind is Kind.LIGHT and maker not in found:
                    found.add(maker)
                    pending.append(maker)
        return found

    def holds_input(self, call: Task) -> bool:
        """Whether memory is freed when it ends."""
        spent = any(self.users[v][-1] is call and self._values.sizes[v] for v in call.reads)
        return spent and self.growth({call}) <= 0

    def growth(self, job: Set[Task]) -> int:
        """The bytes that these tasks leave in use, less those that they free."""
        used = {value for task in job for value in task.reads + task.writes}
        sizes, users = self._values.sizes, self.users
        return sum(sizes[v] * ((users[v][0] in job) - (users[v][-1] in job)) for v in used)

"""The order in which a pipeline stage works and communicates: Megatron's 1F1B, as data.

A stage's forward passes are numbered from 0 over all its chunks, and so are its backward passes.
The last chunk of the model turns round at once, so its forward pass includes its backward pass.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count

from replicasim.models._plan import Plan


@dataclass(frozen=True)
class Pass:
    """Run the next micro-batch through one of the stage's chunks."""

    chunk: int
    forward: bool


@dataclass(frozen=True)
class Exchange:
    """One transfer with a neighbour: activations go down the pipeline, and gradients up."""

    upstream: int
    downstream: int
    activation: bool
    gradient: bool

    @property
    def pairs(self) -> list[tuple[int, int]]:
        down, up = (self.upstream, self.downstream), (self.downstream, self.upstream)
        return [down] * self.activation + [up] * self.gradient


@dataclass(frozen=True)
class Loop:
    body: tuple["Action", ...]
    count: int


Action = Pass | Exchange | Loop


def chunks_in(actions: Iterable[Action]) -> set[int]:
    found = set()
    for action in actions:
        if isinstance(action, Loop):
            found |= chunks_in(action.body)
        elif isinstance(action, Pass):
            found.add(action.chunk)
    return found


class Schedule:
    """One stage's actions in a step, and where each pass finds its data."""

    def __init__(self, plan: Plan, stage: int) -> None:
        self._stage, self._stages, self._chunks = stage, plan.pp, plan.virtual_stages
        self._passes = plan.micro_batches * plan.virtual_stages
        # For forward and for backward passes, in order: the micro-batch, and its slot in the stash.
        self.tables: dict[bool, list[tuple[int, int]]] = {True: [], False: []}
        self._slots: dict[tuple[int, int], int] = {}
        # The most micro-batches that wait for their backward pass at one time.
        self.in_flight = 0
        self.steps = list(self._plain() if self._chunks == 1 else self._interleaved())
        # A pass in each direction and two exchanges repeat, and so does a round of all chunks.
        self.actions = _rolled(_rolled(self.steps, 4), 24 * self._chunks)

    def _plain(self) -> Iterator[Action]:
        warm_up = self._stages - 1 - self._stage
        for i in range(self._passes + warm_up + 1):
            yield from self._with_previous(i, i - warm_up - 1)
            yield from self._pass(i, True)
            yield from self._with_next(i, i - warm_up)
            yield from self._pass(i - warm_up, False)

    def _interleaved(self) -> Iterator[Action]:
        warm_up = 2 * (self._stages - 1 - self._stage) + (self._chunks - 1) * self._stages
        for i in range(-self._stages, self._passes + warm_up + self._stages):
            yield from self._pass(i, True)
            yield from self._pass(i - warm_up, False)
            exchanges = [
                *self._with_next(i, i - warm_up + 1),
                *self._with_previous(i + 1, i - warm_up),
            ]
            # The stages form a ring, which would deadlock if each began with the same side.
            yield from sorted(exchanges, key=lambda e: (e.upstream % 2, e.upstream))

    def _place(self, number: int, forward: bool) -> tuple[int, int] | None:
        """The micro-batch and the chunk of a pass, if there is such a pass."""
        if not 0 <= number < self._passes:
            return None
        turn, member = divmod(number, self._stages)
        group, chunk = divmod(turn, self._chunks)
        return group * self._stages + member, chunk if forward else self._chunks - 1 - chunk

    def _is_at(self, depth: int, chunk: int) -> bool:
        """Whether a chunk is the model's first (0) or last (-1)."""
        return chunk * self._stages + self._stage == depth % (self._chunks * self._stages)

    def _pass(self, number: int, forward: bool) -> Iterator[Action]:
        if (place := self._place(number, forward)) is None:
            return
        micro_batch, chunk = place
        if self._is_at(-1, chunk):
            if not forward:
                return
            slot = 0
        elif forward:
            taken = set(self._slots.values())
            slot = self._slots[place] = next(free for free in count() if free not in taken)
            self.in_flight = max(self.in_flight, slot + 1)
        else:
            slot = self._slots.pop(place)
        self.tables[forward].append((micro_batch, slot))
        yield Pass(chunk, forward)

    def _with_next(self, sent: int, received: int) -> Iterator[Exchange]:
        return self._exchange(self._stage, -1, sent, received)

    def _with_previous(self, received: int, sent: int) -> Iterator[Exchange]:
        return self._exchange((self._stage - 1) % self._stages, 0, received, sent)

    def _exchange(self, upstream: int, end: int, forward: int, backward: int) -> Iterator[Exchange]:
        places = self._place(forward, True), self._place(backward, False)
        moves = [place is not None and not self._is_at(end, place[1]) for place in places]
        if any(moves):
            yield Exchange(upstream, (upstream + 1) % self._stages, *moves)


def _rolled(actions: Sequence[Action], longest: int) -> list[Action]:
    """The actions, with a loop for each repeated run of up to `longest` of them."""

    def repeats(start: int, length: int) -> int:
        body, times = actions[start : start + length], 1
        while actions[start + times * length : start + (times + 1) * length] == body:
            times += 1
        return times

    rolled: list[Action] = []
    start = 0
    while start < len(actions):
        lengths = range(1, longest + 1)
        length = max(lengths, key=lambda length: length * (repeats(start, length) - 1))
        body, times = tuple(actions[start : start + length]), repeats(start, length)
        rolled += body if times == 1 else [Loop(body, times)]
        start += length * times
    return rolled

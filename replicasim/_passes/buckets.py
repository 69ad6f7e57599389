"""Contiguate and merge as much as the bound on peak memory allows.

Merging gathers early and reduces late, so merging everything can undo what sharding and
recomputation save. The collectives are then cut into buckets, in the order written, and only those
of one bucket move and merge. The memory planner is the only judge of what fits.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import accumulate

from replicasim._analysis.lifetimes import Timeline
from replicasim._ir.op import Op
from replicasim._passes.contiguate import Graphs, contiguate, graphs_of
from replicasim._passes.finish import finish, finished_peak
from replicasim._passes.memory import least_bytes, peak_bytes
from replicasim._passes.merge import merge, merge_class, whole_bytes
from replicasim._program.program import Block, Program, Step, walk
from replicasim._program.storage import Buffer, Lifetime, View

_LEAST_DEFAULT = 2**20
_ATTEMPTS = 4
# A bucket of more collectives is measured in parts of this many, so that no trial takes long.
_MOST_MEASURED = 128


def merge_within_memory(program: Program, measured: dict[Hashable, int]) -> Program:
    """The merged program, planned and lowered. Roles, whose layers are alike, share `measured`."""
    options = program.options
    if not (options.merge or options._contiguates):
        return finish(program)
    bound, graphs = _Bound(program), graphs_of(program) if options._contiguates else []
    for early in (True, False):
        merged = _merged(program, graphs, early)
        # Planning takes longest, so it comes after two lower bounds.
        if not bound.admits(_largest_call(merged)):
            # Both orders make the same calls, unless the merge limit cuts some.
            if (
                sum(whole_bytes(s) for s in walk(program.steps) if s.grouping)
                <= options.merge_limit
            ):
                break
            continue
        timeline = Timeline(merged.steps)
        may_fit = early or bound.admits(least_bytes(timeline))
        if may_fit and bound.admits(peak_bytes(planned := finish(merged, timeline))):
            return planned
    # From here on the option holds the bound in force, for `explain` to quote.
    program = replace(program, options=replace(options, merge_memory=bound.allowed))
    share = bound.allowed
    for attempt in range(_ATTEMPTS):
        planned = finish(_merged(_in_buckets(program, bound.timeline, share, measured), graphs))
        if bound.admits(peak_bytes(planned)):
            return planned
        # Buckets that each fit may not fit together, or may leave gaps in memory.
        share = share * 2 // (3 + attempt**2)
    return finish(_in_buckets(program, bound.timeline, None, measured))


class _Bound:
    """The unmerged peak, and what merging may add. They are exact once it has refused something."""

    def __init__(self, unmerged: Program) -> None:
        self._unmerged, self._given = unmerged, unmerged.options.merge_memory
        self._baseline, self._measures = 0, 0

    @cached_property
    def timeline(self) -> Timeline:
        return Timeline(self._unmerged.steps)

    @property
    def allowed(self) -> int:
        return max(_LEAST_DEFAULT, self._baseline // 4) if self._given is None else self._given

    def admits(self, peak: int) -> bool:
        while peak > self._baseline + self.allowed:
            if self._measures == 2:
                return False
            # Planning the unmerged program takes long, and most programs fit well without.
            self._baseline = (
                finished_peak(self._unmerged, self.timeline)
                if self._measures
                else least_bytes(self.timeline)
            )
            self._measures += 1
        return True


def _largest_call(merged: Program) -> int:
    """The variables and the results of one call, which are in memory together."""

    def held(views: Iterable[View], lifetime: Lifetime) -> int:
        return sum(b.spec.nbytes for b in {v.buffer for v in views} if b.lifetime is lifetime)

    calls = (held(step.outputs, Lifetime.TEMPORARY) for step in walk(merged.steps) if step.merged)
    variables = held((slot.view for slot in merged.variables), Lifetime.PERSISTENT)
    return variables + max(calls, default=0)


def _merged(program: Program, graphs: Graphs, early: bool = False) -> Program:
    if program.options._contiguates:
        program = contiguate(program, early, graphs)
    return merge(program) if program.options.merge else program


class _Boundary(Op):
    """Stands for the steps around a part of a program, to keep their buffers alive. Never runs."""

    name = "boundary"
    moves_data = strided = True


def _in_buckets(
    program: Program, timeline: Timeline, share: int | None, measured: dict[Hashable, int]
) -> Program:
    """Number the buckets, each of which may add `share` bytes. With None, nothing shares one."""

    def growth(part: Block, start: int, end: int) -> int:
        """What merging adds to the peak of the steps from `start` to `end` on the timeline."""
        # Layers repeat. Parts that only look alike do no harm, since the whole is checked.
        numbers: dict[Buffer, int] = {}
        steps = list(walk(part))
        uses = [
            numbers.setdefault(v.buffer, len(numbers)) for s in steps for v in s.inputs + s.outputs
        ]
        held = [buffer for buffer in numbers if buffer.lifetime is Lifetime.TEMPORARY]
        entering = [buffer for buffer in held if timeline.first[buffer] < start]
        leaving = [buffer for buffer in held if timeline.last[buffer] > end]
        outline = (
            *[(step.op.label, step.op.over, len(step.inputs)) for step in steps],
            *[buffer.spec.nbytes for buffer in numbers],
            *[tuple(map(numbers.get, side)) for side in (entering, leaving)],
            *uses,
        )
        if (added := measured.get(outline)) is None:
            before, after = (tuple(map(Buffer.whole, side)) for side in (entering, leaving))
            op, source = _Boundary(), part[0].source
            run = Step(op, (), before, source), *part, Step(op, after, (), source)
            alone = replace(program, push=(), run=run, fetch=(), variables=())
            added = measured[outline] = _growth(alone)
        return added

    def numbered(block: Block) -> Iterator[Step]:
        steps = list(block)
        places = [at for at, step in enumerate(block) if merge_class(step, program.options)]

        @cache
        def added(first: int, stop: int) -> int:
            start, end = places[first], places[stop - 1]
            span = timeline.position[block[start]], timeline.position[block[end]]
            return growth(tuple(steps[start : end + 1]), *span)

        def fits(first: int, count: int) -> bool:
            # Neighbouring parts share a collective, so that what joining them adds is counted.
            stop = first + count
            starts = range(first, stop - 1, _MOST_MEASURED - 1)
            parts = (added(at, min(at + _MOST_MEASURED, stop)) for at in starts)
            return share is not None and all(total <= share for total in accumulate(parts))

        first, count = 0, 1
        while first < len(places):
            count = _most(partial(fits, first), count, len(places) - first)
            for at in places[first : first + count]:
                steps[at] = replace(steps[at], bucket=first)
            first += count
        return iter(steps)

    return program.with_blocks(numbered, inner_first=True)


def _growth(part: Program) -> int:
    merged = _merged(part, graphs_of(part))
    if merged.run == part.run:
        return 0
    # A call's buffer is held from its first member's producer, which may lie before the part.
    sizes = [[*map(whole_bytes, step.merged)] for step in merged.run if step.merged]
    staged = max((sum(members) - min(members) for members in sizes), default=0)
    return max(staged, finished_peak(merged) - finished_peak(part))


def _most(fits: Callable[[int], bool], guess: int, limit: int) -> int:
    """The largest count up to `limit` that fits, to within a quarter. One always does.

    A trial takes time in step with its count. Layers repeat, so a search that gallops from the last
    answer mostly takes two.
    """
    good, bad = 1, 3 * limit
    count, stride = min(max(guess, 2), limit), max(1, guess // 4)
    while good < limit and bad - good > max(1, good // 4):
        good, bad = (count, bad) if fits(count) else (good, count)
        count, stride = min(limit, good + stride, (good + bad) // 2), 2 * stride
    return good

"""Contiguate and merge as much as the bound on peak memory allows.

Merging gathers early and reduces late, so merging everything can undo what sharding and
recomputation save. The collectives are then cut into buckets, in the order written, and only those
of one bucket move and merge. The memory planner is the only judge of what fits.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate

from replicasim._analysis.lifetimes import Timeline
from replicasim._ir.op import Op
from replicasim._passes.contiguate import contiguate
from replicasim._passes.finish import finish
from replicasim._passes.memory import least_bytes, peak_bytes
from replicasim._passes.merge import merge, merge_class, whole_bytes
from replicasim._program.program import Block, Program, Step, walk
from replicasim._program.storage import Lifetime

_LEAST_DEFAULT = 2**20
_ATTEMPTS = 4
# A bucket of more collectives is measured in parts of this many, so that no trial takes long.
_MOST_MEASURED = 128


def merge_within_memory(program: Program, measured: dict[Hashable, int]) -> Program:
    """The merged program, planned and lowered. Roles, whose layers are alike, share `measured`."""
    options = program.options
    planned = finish(_merged(program, early=True))
    allowed = _LEAST_DEFAULT if options.merge_memory is None else options.merge_memory
    if not (options.merge or options._contiguates) or peak_bytes(planned) <= allowed:
        return planned

    # Planning the unmerged program costs as much again, and most programs fit well without.
    for measure in (least_bytes, lambda unmerged: peak_bytes(finish(unmerged))):
        baseline = measure(program)
        if options.merge_memory is None:
            allowed = max(allowed, baseline // 4)
        if peak_bytes(planned) <= baseline + allowed:
            return planned
    limit = baseline + allowed
    late = _merged(program)
    if least_bytes(late) <= limit and peak_bytes(planned := finish(late)) <= limit:
        return planned
    # From here on the option holds the bound in force, for `explain` to quote.
    program = replace(program, options=replace(options, merge_memory=allowed))
    share = allowed
    for attempt in range(_ATTEMPTS):
        planned = finish(_merged(_in_buckets(program, share, measured)))
        if peak_bytes(planned) <= limit:
            return planned
        # Buckets that each fit may not fit together, or may leave gaps in memory.
        share = share * 2 // (3 + attempt**2)
    return finish(_in_buckets(program, None, measured))


def _merged(program: Program, early: bool = False) -> Program:
    if program.options._contiguates:
        program = contiguate(program, early)
    return merge(program) if program.options.merge else program


class _Boundary(Op):
    """Stands for the steps around a part of a program, to keep their buffers alive. Never runs."""

    name = "boundary"
    moves_data = strided = True


def _in_buckets(program: Program, share: int | None, measured: dict[Hashable, int]) -> Program:
    """Number the buckets, each of which may add `share` bytes. With None, nothing shares one."""
    timeline = Timeline(program.steps)

    def growth(part: Block, start: int, end: int) -> int:
        """What merging adds to the peak of the steps from `start` to `end` on the timeline."""
        used = dict.fromkeys(v.buffer for step in walk(part) for v in step.inputs + step.outputs)
        held = [buffer for buffer in used if buffer.lifetime is Lifetime.TEMPORARY]
        entering = tuple(b.whole() for b in held if timeline.first[b] < start)
        leaving = tuple(b.whole() for b in held if timeline.last[b] > end)
        source = part[0].source
        run = Step(_Boundary(), (), entering, source), *part, Step(_Boundary(), leaving, (), source)
        # Layers repeat. Parts that only look alike do no harm, since the whole is checked.
        numbers = {buffer: number for number, buffer in enumerate(used)}
        outline = tuple(
            (step.op.label, step.grouping, numbers[view.buffer], view.buffer.spec.nbytes)
            for step in walk(run)
            for view in step.inputs + step.outputs
        )
        if outline not in measured:
            measured[outline] = _growth(replace(program, push=(), run=run, fetch=(), variables=()))
        return measured[outline]

    def numbered(block: Block) -> Iterator[Step]:
        steps = [step.with_blocks(numbered) for step in block]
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

    return program.with_blocks(numbered)


def _growth(part: Program) -> int:
    merged = _merged(part)
    if merged.run == part.run:
        return 0
    # A call's buffer is held from its first member's producer, which may lie before the part.
    sizes = [[*map(whole_bytes, step.merged)] for step in merged.run if step.merged]
    staged = max((sum(members) - min(members) for members in sizes), default=0)
    return max(staged, peak_bytes(finish(merged)) - peak_bytes(finish(part)))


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

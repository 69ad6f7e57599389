"""The finding for a trail: which line to name, and what to say of it."""

from collections.abc import Iterator, Mapping

from replicasim._compare.capture import Captured, Kind
from replicasim._compare.comparison import Difference
from replicasim._compare.judge.counterparts import Counterpart, Match, finite_values
from replicasim._compare.judge.culprits import culprit, misplacing, partial_sums_behind
from replicasim._compare.judge.layouts import regular_layouts
from replicasim._compare.judge.numbers import rms, size_of
from replicasim._compare.judge.relations import Relations
from replicasim._compare.judge.trail import Trail
from replicasim._compare.judge.wording import (
    REORDERED,
    How,
    difference_at,
    group_name,
    how_differs,
    named,
    percent,
    scaled,
    sums,
)
from replicasim._support.arrays import Array


def explained(
    trail: Trail, relations: Relations, hows: Mapping[Captured, How], *more: str
) -> Difference:
    """`hows` says how the ends differ."""
    first = trail.first
    after = [f"After it, {_changed(t)} is {hows[t].text}." for t in list(hows)[:1]]
    if found := culprit(trail, relations):
        tensor, how = found
        shows = f"It first shows in {named(first)} at {first.site.source}."
        details = [shows] * (tensor.site.source != first.site.source) + after
        return difference_at(tensor, how.code, f"{named(tensor)} is {how.text}.", *details, *more)
    details = list(_context(trail, relations))
    # The op that writes a variable says no more than the variable's change does.
    end = next((end for end in hows if end is first or first in end.parents), None)
    if end and (end.kind is Kind.VARIABLE or end is first):
        how, subject = hows[end], _changed(end)
    else:
        how, subject = _describe(first, relations), named(first)
        details += after
    return difference_at(first, how.code, f"{subject} is {how.text}.", *details, *more)


def _context(trail: Trail, relations: Relations) -> Iterator[str]:
    tensor, graph = trail.first, relations.ours
    partial = [p for p in tensor.parents if relations[p].match is Match.PARTIAL]
    for parent in partial[:1] if not tensor.over else ():
        yield (
            f"It reads {named(parent)} at {parent.site.source}, of which each replica has only a "
            f"part: the reference is the {relations[parent].reduction}."
        )
        made = (*partial_sums_behind(tensor, relations), parent)[0]
        if made.site.source != parent.site.source and not made.over:
            yield f"It has been a partial sum since {named(made)} at {made.site.source}."
    if misplacing(tensor, relations):
        yield "Its operands have the reference's values, so their pieces may not belong together."
    behind = graph.in_order(t for t in relations.behind([tensor]) - {tensor} if t.size)
    unmatched = (t for t in behind if relations[t].match is Match.UNMATCHED and t.roundoff)
    if first := next((t for t in unmatched if not trail.is_harmless(t)), None):
        yield (
            f"It comes from {named(first)} at {first.site.source}, which matches nothing in "
            "the reference."
        )
    earlier = graph.in_order(t for t in graph.ancestors(tensor.parents) if t.over)
    if moved := next((t for t in reversed(earlier) if relations[t].match is Match.REORDERED), None):
        yield f"Before it, {named(moved)} at {moved.site.source} is {REORDERED.text}."


def _changed(end: Captured) -> str:
    return f"the change to {named(end)}" if end.kind is Kind.VARIABLE and end.step else named(end)


def _describe(tensor: Captured, relations: Relations) -> How:
    match, counterpart, factor, reduction = relations[tensor]
    ways = relations.ways(tensor)
    if match is Match.REORDERED:
        return REORDERED
    if match is Match.SCALED:
        how = scaled(factor, ways, tensor.over.size if tensor.over else 0)
        return how._replace(text=f"such that its {reduction} is {how.text}") if reduction else how
    if counterpart is None:
        return How("different", "unlike any tensor of the reference")
    noise = tensor.noise + counterpart.noise
    found = finite_values(tensor)
    closest = {replica: _closest(array, counterpart) for replica, array in found.items()}
    expected = {replica: array for replica, array in closest.items() if array is not None}
    if len(expected) < len(found):
        return How("different", "not made of the reference's values")
    how = how_differs(found, expected, noise, ways)
    if how.text.endswith("away from the reference") or tensor.elements == 1:
        for groups, totals in sums(found, ways):
            if (
                (whole := _closest(totals[0], counterpart)) is not None
                and whole.size == counterpart.own[0].size
                and size_of(whole)
            ):
                total, mean = (
                    percent(rms(totals[0] / d - whole) / size_of(whole))
                    for d in (1, len(groups[0]))
                )
                parts = f"its sum over {group_name(groups)} is {total} away, and its mean {mean}"
                return how._replace(text=f"{how.text}, and is no part of it either: {parts}")
    return how


def _closest(array: Array, counterpart: Counterpart) -> Array | None:
    """Of the reference's tensors and their pieces, the one most like this array."""
    pieces = (
        whole.ravel()[index].reshape(array.shape)
        for whole in counterpart.arrays[:64]
        if whole.size % array.size == 0 and whole.size <= 64 * array.size and whole.size
        for layout in regular_layouts(whole.shape, [array.shape] * (whole.size // array.size))
        for index in layout.indices
    )
    return min(pieces, key=lambda piece: rms(piece - array), default=None)

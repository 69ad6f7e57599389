"""Pieces that are gathered out of order, or paired with other pieces than their own."""

import math
from collections.abc import Iterator, Sequence
from functools import cache

from replicasim._analysis.findings.finding import Finding, finding
from replicasim._analysis.findings.wording import described
from replicasim._analysis.forms import Forms
from replicasim._analysis.pieces import Cut
from replicasim._ir.grouping import Grouping


def mismatched_pieces(forms: Forms) -> Iterator[Finding]:
    disagree = cache(_disagree)
    for value, operands in forms.pieces.meetings.items():
        step, view = value.step, value.view
        assert step and view
        for axis in range(view.spec.rank):
            cuts = (
                [a.cut for a in own if a.axis == axis and not a.cut.is_guess] for own in operands
            )
            first, *others = [own for own in cuts if own] or [[]]
            for other in others:
                if disagree(*(tuple(cut.grouping for cut in own) for own in (first, other))):
                    yield finding(
                        "mismatched-pieces",
                        view.name,
                        step.source,
                        f"{step.op.label} pairs different pieces of axis {axis}.",
                        f"One operand is cut {_history(first)}, and another {_history(other)}.",
                        "Cut both over the same groupings, in the same order.",
                    )


def _disagree(a: Sequence[Grouping], b: Sequence[Grouping]) -> bool:
    """Whether both make as many pieces, and some replica gets another piece from each."""
    if math.prod(cut.size for cut in a) != math.prod(cut.size for cut in b):
        return False
    return any(_piece_of(replica, a) != _piece_of(replica, b) for replica in range(a[0].replicas))


def _piece_of(replica: int, cuts: Sequence[Grouping]) -> int:
    piece = 0
    for cut in cuts:
        piece = piece * cut.size + cut.position_of(replica)
    return piece


def _history(cuts: Sequence[Cut]) -> str:
    return ", then ".join(f"over {described(c.grouping)} by {c.label} ({c.source})" for c in cuts)


def misordered_gathers(forms: Forms) -> Iterator[Finding]:
    order_of = cache(_order)
    for value in forms.collectives:
        step, view = value.step, value.reads[0]
        assert step and step.op.over
        if step.op.gathered_axis is None or not (cuts := forms.pieces.gathered(value)):
            continue
        order = order_of(step.op.over, tuple(along.cut.grouping for along in cuts))
        is_copies = forms.equality.holds(value.inputs[0], forms.groups_of(value))
        is_as_large = step.op.over.size == cuts[-1].cut.grouping.size
        # Members with the same place in different tensors may be joining those, as a batch.
        if order is None or (len(set(order)) == 1 and not (is_copies or is_as_large)):
            continue
        yield finding(
            "gather-order",
            view.name,
            step.source,
            f"{step.op.label} over {described(step.op.over)} puts pieces "
            f"{', '.join(map(str, order[:8]))} of '{view.name}' side by side, "
            "which is not their order in the whole.",
            f"Axis {cuts[0].axis} is cut {_history([along.cut for along in cuts])}.",
            f"Undo the last cut first: gather over {described(cuts[-1].cut.grouping)}.",
        )


def _order(gather: Grouping, cuts: Sequence[Grouping]) -> list[int] | None:
    """The pieces that some group joins, if they do not follow one another."""
    for members in gather.groups:
        pieces = [_piece_of(member, cuts) for member in members]
        # A larger group goes through the pieces of several tensors, one after the other.
        count = math.prod(cut.size for cut in cuts)
        if pieces != [(pieces[0] + k) % count for k in range(len(pieces))]:
            return pieces
    return None

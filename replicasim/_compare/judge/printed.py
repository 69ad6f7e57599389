"""What a script takes an output to be, when the first replica has only a part of it.

The program cannot tell a missing reduction from one that is left to the host. The script can: it
prints either the whole, or the first replica's part where the reference's prints the whole.
"""

import math
import re
from decimal import Decimal
from enum import Enum, auto

from replicasim._compare.judge.sent import Sent

_NUMBER = re.compile(r"-?\d+\.\d*(?:e[-+]?\d+)?")
# The script's own run fuses ops, so in 16 bits its numbers may be this far from those captured.
_NEAR = 0.01


class Shown(Enum):
    WHOLE = auto()
    PART = auto()
    NEITHER = auto()


def shown(ours: Sent, theirs: Sent, whole: float, expected: float) -> Shown:
    """`whole` is the first element that the parts make, and `expected` is the reference's."""
    text, exact = ours.capture.printed, max(1e-5, 4 * ours.tensors[0].roundoff)
    first, *others = (float(own[0].flat[0]) for own in ours.slices.values())
    to_whole, to_first = (max(_distance(text, value) - exact, 0) for value in (whole, first))
    if to_whole <= min(_NEAR, 4 * to_first):
        return Shown.WHOLE
    distinct = [part for part in others if not math.isclose(part, first, rel_tol=exact)]
    lists_parts = distinct and all(_distance(text, part) <= to_first + exact for part in distinct)
    is_in_its_place = max(to_first, _distance(theirs.capture.printed, expected)) <= _NEAR
    return Shown.PART if is_in_its_place and not lists_parts else Shown.NEITHER


def _distance(text: str, value: float) -> float:
    """To the nearest number in the text, beyond that number's last digit, as a part of `value`."""
    gaps = (
        abs(float(word) - value) - float(f"5e{int(Decimal(word).as_tuple().exponent) - 1}")
        for word in _NUMBER.findall(text[:100_000])
    )
    return max(min(gaps, default=math.inf), 0) / (abs(value) or math.ulp(0))

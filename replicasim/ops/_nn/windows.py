"""The geometry of a kernel that slides along an axis, for convolutions and pools."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from replicasim._support.arrays import Shape
from replicasim.errors import ProgramError

PadType = Literal["not_set", "same_upper", "same_lower", "valid"]


class Slide(NamedTuple):
    """`outputs` windows along an axis of `extent` elements; the first starts at `-begin`."""

    extent: int
    outputs: int
    kernel: int
    stride: int
    dilation: int
    begin: int

    def taps(self) -> Iterator[tuple[int, slice, slice]]:
        """Each kernel position, the windows where it meets a real element, and those elements.

        Padding is left out, so no kernel needs a padded copy of its input.
        """
        for tap in range(self.kernel):
            offset = tap * self.dilation - self.begin
            first = max(0, -(offset // self.stride))
            last = min(self.outputs - 1, (self.extent - 1 - offset) // self.stride)
            if first <= last:
                start, end = offset + first * self.stride, offset + last * self.stride
                yield tap, slice(first, last + 1), slice(start, end + 1, self.stride)


def slides(
    extents: Shape,
    kernel: Shape,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    pad_type: PadType,
    ceil_mode: bool = False,
) -> tuple[Slide, ...]:
    """The windows along each spatial axis, by ONNX's rules."""
    require_positive(kernel=kernel, stride=stride, dilation=dilation)
    result = []
    for axis, (extent, k, s, d) in enumerate(zip(extents, kernel, stride, dilation, strict=True)):
        span = d * (k - 1) + 1
        if pad_type == "not_set":
            begin, end = padding[axis :: len(extents)]
            count = (begin + extent + end - span + (s - 1 if ceil_mode else 0)) // s + 1
        elif pad_type == "valid":
            begin, count = 0, (extent - span) // s + 1
        else:
            count = -(extent // -s)
            total = max(0, (count - 1) * s + span - extent)
            begin = (total + (pad_type == "same_lower")) // 2
        if count < 1:
            raise ProgramError(
                f"the kernel spans {span} elements, more than axis {axis + 2} and its padding."
            )
        result.append(Slide(extent, count, k, s, d, begin))
    return tuple(result)


def spatial_extents(shape: Shape) -> Shape:
    if not 3 <= len(shape) <= 5:
        raise ProgramError("the data must be (batch, channels, *spatial), with 1-3 spatial axes.")
    return shape[2:]


def require_positive(**tuples: Sequence[int]) -> None:
    for name, values in tuples.items():
        if any(value < 1 for value in values):
            raise ProgramError(f"every entry of {name} must be at least 1, but it is {values}.")


def integers(name: str, values: Iterable[int] | None) -> Shape:
    try:
        return () if values is None else tuple(map(operator.index, values))
    except TypeError:
        raise TypeError(f"{name} must be a sequence of integers, not {values!r}.") from None


def fitted(values: Shape, length: int, neutral: int) -> Shape:
    """`values` cut to `length`, or filled up to it with `neutral`."""
    return (values + (neutral,) * length)[:length]

"""From a convolution's arguments and shapes to its windows, with the checks on the way."""

import math
from collections.abc import Iterable
from typing import NamedTuple, Self, get_args

import numpy as np

from replicasim._support.arrays import Shape
from replicasim._support.choices import check_choice
from replicasim.errors import ProgramError
from replicasim.ops._nn.windows import (
    PadType,
    Slide,
    fitted,
    integers,
    require_positive,
    slides,
    spatial_extents,
)


class Settings(NamedTuple):
    """A convolution's arguments, as the user gave them."""

    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int
    pad_type: PadType
    output_padding: Shape
    output_shape: Shape

    @classmethod
    def of(
        cls,
        stride: Iterable[int] | None,
        padding: Iterable[int] | None,
        dilation: Iterable[int] | None,
        groups: int,
        pad_type: PadType,
        output_padding: Iterable[int] | None = (),
        output_shape: Iterable[int] | None = (),
    ) -> Self:
        check_choice("pad_type", pad_type, get_args(PadType))
        if not isinstance(groups, int | np.integer):
            raise TypeError(f"groups must be an integer, not {groups!r}.")
        return cls(
            integers("stride", stride),
            integers("padding", padding),
            integers("dilation", dilation),
            int(groups),
            pad_type,
            integers("output_padding", output_padding),
            integers("output_shape", output_shape),
        )


class Geometry(NamedTuple):
    """What relates data `(N, C, *extents)`, a weight, and responses `(N, C_out, *counts)`."""

    axes: tuple[Slide, ...]
    groups: int

    @classmethod
    def of_conv(cls, x: Shape, weight: Shape, settings: Settings) -> Self:
        rank, groups = _spatial_rank(x, weight, settings.groups), settings.groups
        if x[1] != groups * weight[1]:
            raise ProgramError(
                f"the data has {x[1]} channels, but groups={groups} times the weight's second "
                f"extent is {groups * weight[1]}."
            )

        def per_axis(name: str, values: Shape, length: int, neutral: int) -> Shape:
            if len(values) not in (0, length):
                raise ProgramError(
                    f"{name} is {values}, but a {rank}-D convolution needs a length of {length}."
                )
            return fitted(values, length, neutral)

        stride = per_axis("stride", settings.stride, rank, 1)
        padding = per_axis("padding", settings.padding, 2 * rank, 0)
        dilation = per_axis("dilation", settings.dilation, rank, 1)
        return cls(slides(x[2:], weight[2:], stride, padding, dilation, settings.pad_type), groups)

    @classmethod
    def of_conv_transpose(cls, x: Shape, weight: Shape, settings: Settings) -> Self:
        """That of the convolution whose responses are shaped like `x`."""
        rank = _spatial_rank(x, weight, settings.groups)
        if weight[0] != x[1]:
            raise ProgramError(f"the weight's first extent must be the data's {x[1]} channels.")
        if set(settings.dilation[:rank]) - {1}:
            raise ProgramError(f"only a dilation of 1 is supported, not {settings.dilation}.")
        wanted = settings.output_shape[-rank:]
        if wanted and len(wanted) < rank:
            raise ProgramError(f"output_shape is {wanted}, but there are {rank} spatial axes.")
        if wanted and settings.pad_type == "valid":
            raise ProgramError("pad_type 'valid' cannot be combined with output_shape.")
        stride, padding = fitted(settings.stride, rank, 1), fitted(settings.padding, 2 * rank, 0)
        require_positive(kernel=weight[2:], stride=stride)

        axes = []
        for axis, extra in enumerate(fitted(settings.output_padding, rank, 0)):
            count, kernel = x[2 + axis], weight[2 + axis]
            uncropped = stride[axis] * (count - 1) + kernel + extra
            begin, end = padding[axis::rank]
            if wanted:
                # Halved toward zero, so that an odd element is added where one would be cropped.
                crop = uncropped - wanted[axis]
                begin, end = math.trunc(crop / 2), crop - math.trunc(crop / 2)
                if settings.pad_type == "same_upper":
                    begin, end = end, begin
            if begin + end >= uncropped:
                raise ProgramError(f"cropping leaves nothing of axis {axis + 2} of the result.")
            axes.append(Slide(uncropped - begin - end, count, kernel, stride[axis], 1, begin))
        return cls(tuple(axes), settings.groups)


def _spatial_rank(x: Shape, weight: Shape, groups: int) -> int:
    rank = len(spatial_extents(x))
    if len(weight) != len(x):
        raise ProgramError("the data and the weight must have the same rank.")
    if groups < 1:
        raise ProgramError(f"groups must be at least 1, not {groups}.")
    if weight[0] % groups:
        raise ProgramError(f"groups={groups} does not divide the weight's first extent.")
    return rank

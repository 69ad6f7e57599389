"""Convolutions over data of shape `(N, C, *spatial)`, with one to three spatial axes."""

from collections.abc import Sequence

from replicasim._ir.node import apply, op_error
from replicasim._ir.op import Op
from replicasim._ir.tensor import Tensor
from replicasim.ops._nn.conv_geometry import Settings
from replicasim.ops._nn.convolution import Conv, ConvTranspose, plan
from replicasim.ops._nn.windows import PadType

__all__ = ["PadType", "conv", "conv_transpose"]


def conv(
    t: Tensor,
    weight: Tensor,
    stride: Sequence[int] | None = (1, 1),
    padding: Sequence[int] | None = (0, 0, 0, 0),
    dilation: Sequence[int] | None = (1, 1),
    groups: int = 1,
    pad_type: PadType = "not_set",
    available_memory_proportions: Sequence[float] | None = None,
    partials_types: Sequence[str] | None = None,
    enable_conv_dithering: Sequence[int] | None = None,
) -> Tensor:
    """The cross-correlation of `t` with `weight`, of shape `(C_out, C / groups, *kernel)`.

    `stride` and `dilation` have an entry for each spatial axis, or none. `padding` lists the zeros
    before every such axis and then those after; it counts only if `pad_type` is "not_set". The
    last three arguments have no effect.
    """
    settings = Settings.of(stride, padding, dilation, groups, pad_type)
    return _apply(plan(Conv, t, weight, settings), t, weight)


def conv_transpose(
    t: Tensor,
    weight: Tensor,
    stride: Sequence[int] | None = (1, 1),
    padding: Sequence[int] | None = (0, 0, 0, 0),
    dilation: Sequence[int] | None = (1, 1),
    groups: int = 1,
    pad_type: PadType = "not_set",
    output_padding: Sequence[int] | None = (),
    output_shape: Sequence[int] | None = (),
    available_memory_proportions: Sequence[float] | None = None,
    partials_types: Sequence[str] | None = None,
    enable_conv_dithering: Sequence[int] | None = None,
) -> Tensor:
    """The transposed convolution of `t` with `weight`, of shape `(C, C_out / groups, *kernel)`.

    `padding` crops the result and `output_padding` extends its end. If `output_shape` is given,
    its trailing entries are the result's spatial extents, and the crop is split between both ends:
    an odd element goes from the beginning for "same_upper", else from the end. The dilation must
    be 1. The last three arguments have no effect.
    """
    settings = Settings.of(
        stride, padding, dilation, groups, pad_type, output_padding, output_shape
    )
    return _apply(plan(ConvTranspose, t, weight, settings), t, weight)


def _apply(op: Op, t: Tensor, weight: Tensor) -> Tensor:
    if t.dtype._is_float8 or weight.dtype._is_float8:
        raise op_error(op.name, f"it takes no float8. Use ops.{op.name}_pow2scaled.", [t, weight])
    return apply(op, t=t, weight=weight)

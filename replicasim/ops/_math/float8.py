"""Casts and products of float8. Each multiplies its result by `2**log2_scale`, its last input."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import KW_ONLY, replace
from functools import partial
from typing import Any

import numpy as np

from replicasim import dtypes
from replicasim._ir.cost import Cost
from replicasim._ir.float8 import FORMATS, LOG2_SCALES, decode, encode
from replicasim._ir.ir import Ir
from replicasim._ir.logical_work import LogicalWork
from replicasim._ir.node import apply, check_tensors, derived_name
from replicasim._ir.op import Op
from replicasim._ir.replica import Replica
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._support.arrays import Array, Call
from replicasim._support.choices import check_choice
from replicasim.errors import DeviceError, ProgramError
from replicasim.ops._math.matmul import Matmul
from replicasim.ops._nn.conv_geometry import Settings
from replicasim.ops._nn.convolution import Conv, ConvTranspose, plan
from replicasim.ops._nn.windows import PadType


class Pow2Scaled(Op):
    _: KW_ONLY
    checks_scale: bool = True
    strided = True

    @property
    def effect(self) -> Hashable:
        return "float8 scale check" if self.checks_scale else None

    def prepare(self, ir: Ir, *inputs: TensorSpec) -> Op:
        self.check(*inputs)
        return replace(self, checks_scale=ir._settings.check_float8_scale)

    def exponent(self, log2_scale: Array) -> int:
        if (exponent := int(log2_scale)) not in LOG2_SCALES and self.checks_scale:
            raise DeviceError(f"log2_scale must be in the range [-32, 32), but it is {exponent}.")
        return exponent

    def grad(self, *_: Any) -> None:
        raise ProgramError("float8 ops cannot be differentiated.")


class CastToFloat8(Pow2Scaled):
    dtype: dtypes.dtype
    name = "pow2scale_cast_to_fp8"
    elementwise = True

    def infer(self, x: TensorSpec, log2_scale: TensorSpec) -> TensorSpec:
        return TensorSpec(x.shape, self.dtype, x.meta_shape)

    def check(self, x: TensorSpec, log2_scale: TensorSpec) -> None:
        if x.dtype._is_float8 or not x.dtype.is_floating_point:
            raise ProgramError(f"it needs float16 or wider floats, not {x.dtype.name}.")

    def compute(self, x: Array, log2_scale: Array) -> Array:
        return encode(x, self.dtype, self.exponent(log2_scale))


class CastFromFloat8(Pow2Scaled):
    dtype: dtypes.dtype
    name = "pow2scale_cast_from_fp8"
    elementwise = True

    def infer(self, x: TensorSpec, log2_scale: TensorSpec) -> TensorSpec:
        if not x.dtype._is_float8:
            raise ProgramError(f"it needs float8, not {x.dtype.name}.")
        return TensorSpec(x.shape, self.dtype, x.meta_shape)

    def compute(self, x: Array, log2_scale: Array) -> Any:
        return np.ldexp(decode(x), self.exponent(log2_scale))


class Float8Product(Pow2Scaled):
    """`product` of the decoded operands in float32, scaled, then rounded to float16."""

    product: Op

    @property
    def label(self) -> str:
        return f"{self.product.name}_pow2scaled"

    def infer(self, a: TensorSpec, b: TensorSpec, log2_scale: TensorSpec) -> TensorSpec:
        result = self.product.infer(*(TensorSpec(x.shape, dtypes.float32) for x in (a, b)))
        assert isinstance(result, TensorSpec)
        return TensorSpec(result.shape, dtypes.float16)

    def bind(
        self, replica: Replica, out: Array, a: Array, b: Array, log2_scale: Array
    ) -> Iterable[Call]:
        decoded = [replica.scratch(x.shape, np.float32) for x in (a, b)]
        yield partial(_decode_into, decoded[0], a)
        yield partial(_decode_into, decoded[1], b)
        yield from self.product.bind(replica, out, *decoded)
        yield lambda: np.ldexp(out, self.exponent(log2_scale), out=out)

    def cost(self, out: TensorSpec, a: TensorSpec, b: TensorSpec, log2_scale: TensorSpec) -> Cost:
        wide = [TensorSpec(x.shape, dtypes.float32) for x in (out, a, b)]
        codes = Cost(calls=10, elements=2 * (a.nelms + b.nelms), conversions=out.nelms)
        return self.product.cost(*wide) + codes + Cost(scratch=wide[1].nbytes + wide[2].nbytes)

    def work(self, outputs: Sequence[TensorSpec], inputs: Sequence[TensorSpec]) -> LogicalWork:
        return self.product.work(outputs, inputs[:2])


def _decode_into(out: Array, codes: Array) -> None:
    out[...] = decode(codes)


def _check_scale(log2_scale: Tensor) -> None:
    if not isinstance(log2_scale, Tensor):
        check_tensors(log2_scale=log2_scale)
    if log2_scale.rank:
        raise ValueError(
            f"log2_scale must be a scalar tensor, but its shape is {log2_scale.shape}."
        )
    if log2_scale.dtype is not dtypes.int32:
        raise TypeError(f"log2_scale must be of type popxl.int32, not {log2_scale.dtype.name}.")


def _check_operands(log2_scale: Tensor, **operands: Tensor) -> None:
    for name, t in operands.items():
        if not (isinstance(t, Tensor) and t.dtype._is_float8):
            found = t.dtype.name if isinstance(t, Tensor) else type(t).__name__
            raise TypeError(f"{name} must be a tensor of float8_143 or float8_152, not {found}.")
    _check_scale(log2_scale)


def _cast(
    op: CastToFloat8 | CastFromFloat8, choices: list[dtypes.dtype], t: Tensor, log2_scale: Tensor
) -> Tensor:
    check_choice("data_type", op.dtype, choices, TypeError)
    _check_scale(log2_scale)
    check_tensors(t=t)
    return apply(op, derived_name(t, op.dtype.name), t=t, log2_scale=log2_scale)


def pow2scale_cast_to_fp8(t: Tensor, log2_scale: Tensor, data_type: dtypes.dtype) -> Tensor:
    """`t * 2**log2_scale`, rounded to the float8 `data_type`, ties to even. Overflow gives NaN.

    In every float8 op, `log2_scale` is an int32 scalar, and one outside `[-32, 32)` fails the run
    with `DeviceError`. None of them can be differentiated.
    """
    return _cast(CastToFloat8(data_type), list(FORMATS), t, log2_scale)


def pow2scale_cast_from_fp8(t: Tensor, log2_scale: Tensor, data_type: dtypes.dtype) -> Tensor:
    """The float8 tensor `t` times `2**log2_scale`, as bfloat16, float16 or float32.

    Both casts multiply, so a round trip takes a scale and then its negative.
    """
    choices = [dtypes.bfloat16, dtypes.float16, dtypes.float32]
    return _cast(CastFromFloat8(data_type), choices, t, log2_scale)


def matmul_pow2scaled(
    lhs: Tensor, rhs: Tensor, log2_scale: Tensor, available_memory_proportion: float | None = None
) -> Tensor:
    """`matmul` of float8 tensors times `2**log2_scale`, summed in float32 and given as float16."""
    _check_operands(log2_scale, lhs=lhs, rhs=rhs)
    return apply(Float8Product(Matmul(dtypes.float32)), lhs=lhs, rhs=rhs, log2_scale=log2_scale)


def conv_pow2scaled(
    t: Tensor,
    weight: Tensor,
    log2_scale: Tensor,
    stride: Sequence[int] | None = (1, 1),
    padding: Sequence[int] | None = (0, 0, 0, 0),
    dilation: Sequence[int] | None = (1, 1),
    groups: int = 1,
    pad_type: PadType = "not_set",
    available_memory_proportions: Sequence[float] | None = None,
    enable_conv_dithering: Sequence[int] | None = None,
) -> Tensor:
    """`conv` of float8 tensors times `2**log2_scale`, summed in float32 and given as float16."""
    _check_operands(log2_scale, t=t, weight=weight)
    settings = Settings.of(stride, padding, dilation, groups, pad_type)
    product = plan(Conv, t, weight, settings, "_pow2scaled")
    return apply(Float8Product(product), t=t, weight=weight, log2_scale=log2_scale)


def conv_transpose_pow2scaled(
    t: Tensor,
    weight: Tensor,
    log2_scale: Tensor,
    stride: Sequence[int] | None = (1, 1),
    padding: Sequence[int] | None = (0, 0, 0, 0),
    dilation: Sequence[int] | None = (1, 1),
    groups: int = 1,
    pad_type: PadType = "not_set",
    output_padding: Sequence[int] | None = (),
    output_shape: Sequence[int] | None = (),
    available_memory_proportions: Sequence[float] | None = None,
    enable_conv_dithering: Sequence[int] | None = None,
) -> Tensor:
    """`conv_transpose` of float8 tensors times `2**log2_scale`, given as float16."""
    _check_operands(log2_scale, t=t, weight=weight)
    settings = Settings.of(
        stride, padding, dilation, groups, pad_type, output_padding, output_shape
    )
    product = plan(ConvTranspose, t, weight, settings, "_pow2scaled")
    return apply(Float8Product(product), t=t, weight=weight, log2_scale=log2_scale)

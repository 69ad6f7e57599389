"""Rotary position embedding (Su and others, 2021)."""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from replicasim import dtypes, ops
from replicasim._ir import cost
from replicasim._ir.cost import Cost
from replicasim._ir.formula import Domain, Value
from replicasim._ir.logical_work import KernelKind, LogicalWork
from replicasim._ir.node import apply, check_tensors, op_error
from replicasim._ir.op import Op, bind_copy
from replicasim._ir.replica import Replica
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._ir.variables import constant
from replicasim._kernels.blocked import into
from replicasim._support.arrays import Array, Call
from replicasim.errors import ProgramError
from replicasim.ops._math.elementwise import broadcasts_to, sum_to


class RotaryEmbedding(Op):
    interleaved: bool
    # It turns the other way, as the gradient does.
    inverse: bool = False
    float_only = strided = True

    def infer(self, x: TensorSpec, cos: TensorSpec, sin: TensorSpec) -> TensorSpec:
        if cos != sin or not cos.dtype.is_floating_point:
            raise ProgramError("cos and sin must be floats of one shape and dtype.")
        if not (x.rank and cos.rank) or 2 * cos.shape[-1] > x.shape[-1]:
            raise ProgramError(
                "the tables' last axis must have one angle for each pair of features. "
                "Of tables that hold each angle twice, pass the first half."
            )
        if not broadcasts_to(cos.shape[:-1], x.shape[:-1]):
            raise ProgramError("the tables' other axes do not broadcast to those of x.")
        return TensorSpec(x.shape, x.dtype)

    def _pairs(self, count: int) -> tuple[slice, slice]:
        """Where the first features of the pairs are, and the second."""
        if self.interleaved:
            return slice(0, 2 * count, 2), slice(1, 2 * count, 2)
        return slice(0, count), slice(count, 2 * count)

    def bind(
        self, replica: Replica, out: Array, x: Array, cos: Array, sin: Array
    ) -> Iterable[Call]:
        count = cos.shape[-1]
        first, second = self._pairs(count)[:: -1 if self.inverse else 1]
        work = replica.scratch((*x.shape[:-1], count), x.dtype)
        for own, other, combine in ((first, second, np.subtract), (second, first, np.add)):
            yield into(out[..., own], np.multiply, x[..., own], cos)
            yield into(work, np.multiply, x[..., other], sin)
            yield into(out[..., own], combine, out[..., own], work)
        if 2 * count < x.shape[-1]:
            yield bind_copy(out[..., 2 * count :], x[..., 2 * count :])

    def domain(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> Domain | None:
        (out,), (x, cos, sin) = outputs, inputs
        *leading, width = x.spec.shape
        if 2 * cos.spec.shape[-1] < width:
            return None
        halves = self._pairs(width // 2)[:: -1 if self.inverse else 1]
        keys = [(*[slice(None)] * len(leading), half) for half in halves]
        pairs = [x[key] for key in keys]
        return Domain((*leading, width // 2), [out[key] for key in keys], [*pairs, cos, sin])

    def formula(self, a: Value, b: Value, cos: Value, sin: Value) -> Sequence[Value]:
        return a * cos - b * sin, b * cos + a * sin

    def cost(self, out: TensorSpec, x: TensorSpec, cos: TensorSpec, sin: TensorSpec) -> Cost:
        half = TensorSpec((*x.shape[:-1], cos.shape[-1]), x.dtype)
        rest = Cost(streamed=2 * (x.nbytes - 2 * half.nbytes), scratch=half.nbytes)
        strides = Cost(elements=6 * half.nelms * self.interleaved)
        return cost.row_passes(half, math.prod(x.shape[:-1]), 6) + rest + strides

    def work(self, outputs: Sequence[TensorSpec], inputs: Sequence[TensorSpec]) -> LogicalWork:
        # Spelled out: a cast to float32, a complex product and a cast back.
        return LogicalWork(KernelKind.POINTWISE, eager_passes=5)

    def grad(self, g: Tensor, y: Tensor, x: Tensor, cos: Tensor, sin: Tensor) -> Sequence[Tensor]:
        pairs = self._pairs(cos.shape[-1])[:: -1 if self.inverse else 1]
        a, b, of_a, of_b = (ops.cast(t[..., part], cos.dtype) for t in (x, g) for part in pairs)
        return (
            apply(replace(self, inverse=not self.inverse), g=g, cos=cos, sin=sin),
            sum_to(of_a * a + of_b * b, cos.shape),
            sum_to(of_b * a - of_a * b, sin.shape),
        )


def rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    """`x` with each pair `(a, b)` of features turned to `(a*cos - b*sin, b*cos + a*sin)`.

    The tables' last axis has `n` angles, and their other axes broadcast to those of `x`. They may
    be of a wider float than `x`. Feature `j` pairs with `j + n`, as in Hugging Face's Llama, or
    with its neighbour if `interleaved`. Features after the first `2 * n` are unchanged.
    """
    return apply(RotaryEmbedding(bool(interleaved)), x=x, cos=cos, sin=sin)


def rotary_tables(
    positions: Tensor, dim: int, base: float = 10000.0, *, frequencies: ArrayLike | None = None
) -> tuple[Tensor, Tensor]:
    """The float32 `(cos, sin)` for `rotary_embedding`, each of shape `(*positions.shape, dim / 2)`.

    Angle `j` is the position times `base ** (-2 * j / dim)`, or times `frequencies[j]`.
    """
    check_tensors(positions=positions)
    if operator.index(dim) < 2 or dim % 2:
        raise ValueError(f"Features turn in pairs, so dim must be even and positive, not {dim}.")
    if frequencies is None:
        if not base > 0:
            raise ValueError(f"base must be positive, not {base}.")
        frequencies = float(base) ** (-np.arange(0, dim, 2) / dim)
    rates = np.asarray(frequencies, np.float32)
    if rates.shape != (dim // 2,):
        raise ValueError(f"dim {dim} needs {dim // 2} frequencies, not the shape {rates.shape}.")
    angles = ops.cast(positions, dtypes.float32)[..., None] * constant(rates)
    return ops.cos(angles), ops.sin(angles)


def rotate_heads(
    t: Tensor, sin: Tensor, cos: Tensor, rotary_dim: int | None, *, interleaved: bool
) -> Tensor:
    """`rotary_embedding` of `(batch, seq, heads, d)`, by tables that get no gradient."""
    check_tensors(t=t, sin=sin, cos=cos)
    if t.rank != 4 or not {sin.rank, cos.rank} <= {2, 3}:
        raise AssertionError(
            "t must be (batch, seq, heads, d), and the tables (seq, n) or (batch, seq, n), "
            f"not {t.shape}, {sin.shape} and {cos.shape}."
        )
    features = rotary_dim or t.shape[-1]
    if features != 2 * sin.shape[-1]:
        cause = f"rotary_dim must be even, with an angle for each pair, but is {features}."
        raise op_error("rotary_pos_embed", cause, [t, sin, cos])
    cos, sin = (x.detach_().reshape_((*x.shape[:-1], 1, x.shape[-1])) for x in (cos, sin))
    return rotary_embedding(t, cos, sin, interleaved=interleaved)

"""Group, layer and batch normalisation."""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import numpy as np

from replicasim import dtypes
from replicasim._ir import cost
from replicasim._ir.cost import Cost
from replicasim._ir.formula import Domain, Value, in_rows
from replicasim._ir.ir import Ir
from replicasim._ir.node import add_node, apply, check_tensors
from replicasim._ir.op import Op, bind_copy
from replicasim._ir.replica import Replica
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._kernels.rows import bind_product, bind_row_sums
from replicasim._support.arrays import Array, Call, Shape
from replicasim.errors import ProgramError
from replicasim.ops._math.elementwise import require_one_dtype
from replicasim.ops._nn.fused import FusedGradient


def _require_one_a_channel(x: TensorSpec, *parameters: TensorSpec) -> None:
    if any(spec.shape != x.shape[1:2] for spec in parameters):
        raise ProgramError(f"each parameter must have the shape {x.shape[1:2]}, that of axis 1.")


def _by_sample(
    outputs: Sequence[Any], inputs: Sequence[Any], parameters: Sequence[Any]
) -> Domain | None:
    """A row for each sample, if it has one position, so that the parameters run along the row."""
    _, channels, *positions = inputs[0].spec.shape
    return in_rows(channels, outputs, inputs, parameters) if math.prod(positions) == 1 else None


class _Grouped(Op):
    """An op over groups of channels. `bind_blocks` is its kernel where each group is one block."""

    groups: int
    # Channel `c` is in group `c % groups`. The session's options decide, when it compiles.
    interleaved: bool

    def prepare(self, ir: Ir, *inputs: TensorSpec) -> Op:
        super().prepare(ir, *inputs)
        return replace(self, interleaved=ir._settings.strided_channel_groups and self.groups > 1)

    def bind_blocks(self, replica: Replica, *operands: Any, **_: Any) -> Iterable[Call]:
        raise NotImplementedError("A grouped op must give its kernel.")

    def bind(self, replica: Replica, *operands: Array, **_: Any) -> Iterable[Call]:
        if not self.interleaved:
            yield from self.bind_blocks(replica, *operands)
            return
        staged = [replica.scratch(array.shape, array.dtype) for array in operands]
        pairs = [self._regrouped(*pair) for pair in zip(staged, operands, strict=True)]
        yield from (bind_copy(blocked, array) for blocked, array in pairs[self.results :])
        yield from self.bind_blocks(replica, *staged)
        yield from (bind_copy(array, blocked) for blocked, array in pairs[: self.results])

    def _regrouped(self, blocked: Array, interleaved: Array) -> tuple[Array, Array]:
        """Views of an operand in its two orders, whose elements correspond."""
        axis = min(1, blocked.ndim - 1)
        before, after = blocked.shape[:axis], blocked.shape[axis + 1 :]
        members = blocked.shape[axis] // self.groups
        return (
            blocked.reshape(*before, self.groups, members, *after),
            interleaved.reshape(*before, members, self.groups, *after).swapaxes(axis, axis + 1),
        )

    def _shapes(self, x: Array) -> tuple[Shape, Shape]:
        """`x`'s shape with a row for each sample's group, and with its trailing axes joined."""
        samples, channels, positions = *x.shape[:2], math.prod(x.shape[2:])
        rows = (samples * self.groups, channels // self.groups * positions)
        return rows, (samples, channels, positions)


class GroupNorm(_Grouped):
    """Also gives what its gradient reuses: the normalised input, and each group's deviation."""

    eps: float
    float_only = True
    results = 3

    def infer(self, x: TensorSpec, weight: TensorSpec, bias: TensorSpec) -> Sequence[TensorSpec]:
        wide = dtypes.float32 if x.dtype._is_half else x.dtype
        deviation = TensorSpec((*x.shape[:1], max(self.groups, 0)), wide)
        return TensorSpec(x.shape, x.dtype), TensorSpec(x.shape, wide), deviation

    def check(self, x: TensorSpec, weight: TensorSpec, bias: TensorSpec) -> None:
        if x.rank < 2:
            raise ProgramError("it needs an axis for the samples and one for the channels.")
        if self.groups < 1 or x.shape[1] % self.groups:
            raise ProgramError(f"{x.shape[1]} channels do not make {self.groups} equal groups.")
        _require_one_a_channel(x, weight, bias)
        require_one_dtype(x, weight, bias)

    def bind_blocks(self, replica: Replica, *operands: Array, **_: Any) -> Iterable[Call]:
        y, normal, deviation, x, weight, bias = operands
        rows, by_channel = self._shapes(x)
        x, normal, per_row = x.reshape(rows), normal.reshape(rows), deviation.reshape(-1)
        y, length = y.reshape(by_channel), np.array(rows[1], x.dtype)

        yield bind_row_sums(per_row, x)
        yield partial(np.divide, per_row, length, per_row)
        yield partial(np.subtract, x, per_row[:, None], normal)
        yield partial(np.vecdot, normal, normal, per_row)
        yield partial(np.divide, per_row, length, per_row)
        yield partial(np.add, per_row, np.array(self.eps, x.dtype), per_row)
        yield partial(np.sqrt, per_row, per_row)
        yield partial(np.divide, normal, per_row[:, None], normal)
        yield partial(np.multiply, normal.reshape(by_channel), weight[:, None], y)
        yield partial(np.add, y, bias[:, None], y)

    def domain(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> Domain | None:
        return _by_sample(outputs, inputs, inputs[1:]) if self.groups == 1 else None

    def formula(self, x: Value, weight: Value, bias: Value) -> Sequence[Value]:
        normal, deviation = self.normalised(x)
        return normal * weight + bias, normal, deviation

    def normalised(self, x: Value) -> tuple[Value, Value]:
        centred = x - x.row_mean()
        deviation = ((centred * centred).row_mean() + self.eps).sqrt()
        return centred * (1 / deviation), deviation

    def cost(self, y: TensorSpec, *operands: TensorSpec, **_: Any) -> Cost:
        statistics = Cost(calls=7, streamed=2 * y.nbytes)
        return statistics + cost.row_passes(y, y.shape[0] * self.groups, 4)

    def grad(self, g: Tensor, *operands: Tensor, **_: Any) -> Sequence[Tensor]:
        normal, deviation, _x, weight, _bias = operands[-5:]
        inputs = {"g": g, "normal": normal, "deviation": deviation, "weight": weight}
        return add_node(GroupNormGrad(self.groups, interleaved=False), inputs).outputs


class LayerNorm(GroupNorm):
    """`GroupNorm` with one group, under the name that the user wrote."""


class GroupNormGrad(_Grouped, FusedGradient):
    """The gradients of the input, the weight and the bias.

    With `h = g * weight` and means over each group, the input's is
    `(h - mean(h) - normal * mean(h * normal)) / deviation`.
    """

    results = 3

    def infer(self, g: TensorSpec, *saved: TensorSpec, **_: Any) -> Sequence[TensorSpec]:
        weight = saved[-1]
        return g, weight, weight

    def bind_blocks(self, replica: Replica, *operands: Array, **_: Any) -> Iterable[Call]:
        dx, dweight, dbias, g, normal, deviation, weight = operands
        rows, by_channel = self._shapes(g)
        samples, channels, positions = by_channel
        g, normal = g.reshape(by_channel), normal.reshape(by_channel)
        work = replica.scratch(rows, g.dtype)

        # All four sums start from those of `g` and `g * normal` over each sample's channel.
        if positions == 1:
            plain, weighted = g[..., 0], work.reshape(samples, channels)
            yield partial(np.multiply, plain, normal[..., 0], weighted)
        else:
            plain, weighted = replica.scratch((2, samples, channels), g.dtype)
            yield bind_row_sums(plain.reshape(-1), g.reshape(plain.size, positions))
            yield partial(np.vecdot, g, normal, weighted)
        share = replica.scratch((self.groups, channels // self.groups), g.dtype)
        offset, slope = replica.scratch((2, samples, self.groups), g.dtype)
        yield partial(np.divide, weight.reshape(share.shape), np.array(rows[1], g.dtype), share)
        for sums, total, mean in ((plain, dbias, offset), (weighted, dweight, slope)):
            yield bind_row_sums(total, sums.T)
            if self.groups == 1:
                yield bind_product(mean[:, 0], sums, share[0])
            else:
                yield partial(np.vecdot, sums.reshape(samples, *share.shape), share, mean)

        yield partial(np.multiply, g, weight[:, None], dx.reshape(by_channel))
        dx = dx.reshape(rows)
        yield partial(np.multiply, normal.reshape(rows), slope.reshape(-1, 1), work)
        yield partial(np.subtract, dx, work, dx)
        yield partial(np.subtract, dx, offset.reshape(-1, 1), dx)
        yield partial(np.divide, dx, deviation.reshape(-1, 1), dx)

    def domain(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> Domain | None:
        parameters = *outputs[1:], inputs[-1]
        return _by_sample(outputs, inputs, parameters) if self.groups == 1 else None

    def formula(self, g: Value, normal: Value, deviation: Value, weight: Value) -> Sequence[Value]:
        h = g * weight
        dx = (h - normal * (h * normal).row_mean() - h.row_mean()) * (1 / deviation)
        return dx, (g * normal).column_sum(), g.column_sum()

    def cost(self, dx: TensorSpec, *operands: TensorSpec, **_: Any) -> Cost:
        sums = Cost(calls=8, streamed=4 * dx.nbytes, scratch=dx.nbytes)
        by_row = cost.row_passes(dx, dx.shape[0] * self.groups, 4)
        return sums + by_row + cost.passes(dx, binary=2)


class HalfLayerNorm(Op):
    """A layer norm that saves its 16-bit input, as PyTorch's does, in place of a float32 tensor."""

    norm: LayerNorm
    name = "layer_norm"
    float_only = True

    def infer(self, x: TensorSpec, weight: TensorSpec, bias: TensorSpec) -> TensorSpec:
        return self.norm.infer(x, weight, bias)[0]

    def check(self, x: TensorSpec, weight: TensorSpec, bias: TensorSpec) -> None:
        self.norm.check(x, weight, bias)

    def bind(self, replica: Replica, y: Array, x: Array, *parameters: Array) -> Iterable[Call]:
        return self.norm.bind(replica, y, *_statistics(replica, x), x, *parameters)

    def domain(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> Domain | None:
        return self.norm.domain(outputs, inputs)

    def formula(self, x: Value, weight: Value, bias: Value) -> Value:
        return self.norm.formula(x, weight, bias)[0]

    def cost(self, y: TensorSpec, *inputs: TensorSpec) -> Cost:
        return self.norm.cost(y) + Cost(scratch=4 * (y.nelms + y.shape[0]))

    def grad(self, g: Tensor, y: Tensor, x: Tensor, weight: Tensor, _: Tensor) -> Sequence[Tensor]:
        return add_node(HalfLayerNormGrad(self), {"g": g, "x": x, "weight": weight}).outputs


class HalfLayerNormGrad(FusedGradient):
    forward: HalfLayerNorm
    name = "layer_norm_grad"

    def infer(self, g: TensorSpec, x: TensorSpec, weight: TensorSpec) -> Sequence[TensorSpec]:
        return g, weight, weight

    def bind(self, replica: Replica, *operands: Array) -> Iterable[Call]:
        dx, dweight, dbias, g, x, weight = operands
        saved = _statistics(replica, x)
        # Only the statistics are wanted, so any bias will do, and `dx` can take the result.
        yield from self.forward.norm.bind(replica, dx, *saved, x, weight, weight)
        yield from GroupNormGrad(1, False).bind(replica, dx, dweight, dbias, g, *saved, weight)

    def domain(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> Domain | None:
        return GroupNormGrad(1, False).domain(outputs, inputs)

    def formula(self, g: Value, x: Value, weight: Value) -> Sequence[Value]:
        return GroupNormGrad(1, False).formula(g, *self.forward.norm.normalised(x), weight)

    def cost(self, dx: TensorSpec, *operands: TensorSpec) -> Cost:
        return self.forward.cost(dx) + GroupNormGrad(1, False).cost(dx)


def _statistics(replica: Replica, x: Array) -> tuple[Array, Array]:
    """Scratch for the normalised input and each sample's deviation."""
    return replica.scratch(x.shape, x.dtype), replica.scratch((len(x), 1), x.dtype)


class BatchNormInference(Op):
    epsilon: float
    float_only = strided = True

    def infer(self, x: TensorSpec, *parameters: TensorSpec, **_: Any) -> TensorSpec:
        if x.rank < 3:
            raise ProgramError("it needs rank 3 or more: samples, channels and positions.")
        _require_one_a_channel(x, *parameters)
        return TensorSpec(x.shape, x.dtype)

    def check(self, *inputs: TensorSpec, **_: Any) -> None:
        require_one_dtype(*inputs)

    def compute(self, x: Array, *parameters: Array, **_: Any) -> Any:
        scale, bias, mean, var = (np.expand_dims(p, (*range(1, x.ndim - 1),)) for p in parameters)
        return (x - mean) * (scale / np.sqrt(var + self.epsilon)) + bias

    def grad(self, *operands: Any, **_: Any) -> NoReturn:
        raise ProgramError("it is for inference, and has no gradient.")


def group_norm(
    t: Tensor, weight: Tensor, bias: Tensor, num_groups: int, eps: float = 1e-5
) -> Tensor:
    """`t`, of shape `(N, C, ...)`, normalised over each sample's `num_groups` blocks of channels.

    The variance is the biased one. Each channel is then scaled by `weight` and shifted by `bias`.
    """
    op = GroupNorm(operator.index(num_groups), interleaved=False, eps=float(np.float32(eps)))
    return apply(op, t=t, weight=weight, bias=bias)


def layer_norm(t: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    """`group_norm` with one group: over all axes but the first, with the parameters along axis 1.

    It agrees with PyTorch's layer norm only for rank 2.
    """
    check_tensors(t=t)
    op = LayerNorm(1, interleaved=False, eps=float(np.float32(eps)))
    return apply(HalfLayerNorm(op) if t.dtype._is_half else op, t=t, weight=weight, bias=bias)


def batch_norm_inference(
    t: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
) -> Tensor:
    """`(t - mean) / sqrt(var + epsilon) * scale + bias`, with the parameters along axis 1.

    It updates nothing and cannot be differentiated.
    """
    op = BatchNormInference(float(np.float32(epsilon)))
    return apply(op, t=t, scale=scale, bias=bias, mean=mean, var=var)

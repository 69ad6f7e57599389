"""Activation functions. Each gradient is a single op."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from replicasim._ir.formula import Value
from replicasim._ir.node import apply, apply_in_place
from replicasim._ir.replica import Replica
from replicasim._ir.tensor import Tensor
from replicasim._ir.terms import linear_in_first
from replicasim._kernels import functions
from replicasim._kernels.blocked import bind_clip, bind_masked, blocks, into
from replicasim._support.arrays import Array, Call
from replicasim.ops._math.elementwise import Elementwise
from replicasim.ops._nn.fused import FusedGradient

# As (1 + tanh(u)) / 2 is sigmoid(2u), gelu(x) is x * sigmoid(_LINEAR * x + _CUBIC * x**3). That
# form takes fewer passes, and keeps its digits for negative x.
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


class Activation(Elementwise):
    float_only = True


class Relu(Activation):
    def bind(self, replica: Replica, out: Array, x: Array) -> Iterable[Call]:
        # Against a scalar, clip has the faster loop, and maximum is the cheaper call.
        yield bind_clip(out, x, 0, math.inf) if x.size > 2048 else into(out, np.maximum, x, 0)

    def formula(self, x: Value) -> Value:
        return (x < 0).choose(0, x)

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return apply(ReluGrad(), g=g, y=y)


class ReluGrad(Elementwise):
    further_passes = (2, 0)
    spare_blocks = 0.25
    zero_gradient_inputs = (1,)

    def bind(self, replica: Replica, *operands: Array) -> Iterable[Call]:
        for out, g, y, positive in blocks(replica, [*operands], bool):
            yield into(positive, np.greater, y, 0)
            yield bind_masked(out, g, positive)

    def formula(self, g: Value, y: Value) -> Value:
        return (y > 0).choose(g, 0)

    def grad(self, gg: Tensor, _: Tensor, g: Tensor, y: Tensor) -> tuple[Tensor, None]:
        return apply(self, g=gg, y=y), None

    terms = linear_in_first


class Tanh(Activation):
    ufunc = np.tanh
    exponentials = 2

    def formula(self, x: Value) -> Value:
        return functions.tanh(x)

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return apply(TanhGrad(), g=g, y=y)


class TanhGrad(Elementwise, FusedGradient):
    further_passes = (2, 0)

    def bind(self, replica: Replica, *operands: Array) -> Iterable[Call]:
        for out, g, y in blocks(replica, [*operands]):
            yield into(out, np.square, y)
            yield into(out, np.subtract, 1, out)
            yield into(out, np.multiply, out, g)

    def formula(self, g: Value, y: Value) -> Value:
        return (1 - y * y) * g


def _gelu_divisor(out: Array, x: Array, square: Array) -> Iterator[Call]:
    """`x / gelu(x)`, which is one over the sigmoid."""
    yield into(out, np.multiply, square, -_CUBIC)
    yield into(out, np.subtract, out, _LINEAR)
    yield into(out, np.multiply, out, x)
    yield into(out, np.exp, out)
    yield into(out, np.add, out, 1)


def _swish_divisor(out: Array, x: Array) -> Iterator[Call]:
    yield into(out, np.negative, x)
    yield into(out, np.exp, out)
    yield into(out, np.add, out, 1)


def _gated_grad(out: Array, g: Array, divisor: Array, stretch: Array) -> Iterator[Call]:
    """The gradient of `x * sigmoid(z)`, given `stretch = x * dz/dx`. It spends `divisor`."""
    gate = divisor
    yield into(gate, np.divide, 1, divisor)
    yield into(out, np.subtract, 1, gate)
    yield into(out, np.multiply, out, stretch)
    yield into(out, np.add, out, 1)
    yield into(out, np.multiply, out, gate)
    yield into(out, np.multiply, out, g)


def _gelu_gate(x: Value) -> Value:
    return functions.sigmoid((x * x).fma(_CUBIC, _LINEAR) * x)


def _gated_slope(gate: Value, stretch: Value) -> Value:
    """As `_gated_grad`, for a formula."""
    return (1 - gate).fma(stretch, 1) * gate


class Gelu(Activation):
    further_passes = (4, 2)
    spare_blocks = 1
    exponentials = 1

    def bind(self, replica: Replica, *operands: Array) -> Iterable[Call]:
        for out, x, work in blocks(replica, [*operands], operands[0].dtype):
            yield into(work, np.square, x)
            yield from _gelu_divisor(work, x, work)
            yield into(out, np.divide, x, work)

    def formula(self, x: Value) -> Value:
        return x * _gelu_gate(x)

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return apply(GeluGrad(), g=g, x=x)


class GeluGrad(Elementwise, FusedGradient):
    further_passes = (9, 6)
    spare_blocks = 2
    exponentials = 1

    def bind(self, replica: Replica, *operands: Array) -> Iterable[Call]:
        dtype = operands[0].dtype
        for out, g, x, divisor, work in blocks(replica, [*operands], dtype, dtype):
            yield into(work, np.square, x)
            yield from _gelu_divisor(divisor, x, work)
            yield into(work, np.multiply, work, 3 * _CUBIC)
            yield into(work, np.add, work, _LINEAR)
            yield into(work, np.multiply, work, x)
            yield from _gated_grad(out, g, divisor, work)

    def formula(self, g: Value, x: Value) -> Value:
        return _gated_slope(_gelu_gate(x), (x * x).fma(3 * _CUBIC, _LINEAR) * x) * g


class Sigmoid(Activation):
    further_passes = (3, 0)
    exponentials = 1

    def bind(self, replica: Replica, *operands: Array) -> Iterable[Call]:
        for out, x in blocks(replica, [*operands]):
            yield from _swish_divisor(out, x)
            yield into(out, np.divide, 1, out)

    def formula(self, x: Value) -> Value:
        return functions.sigmoid(x)

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return apply(SigmoidGrad(), g=g, y=y)


class SigmoidGrad(Elementwise, FusedGradient):
    further_passes = (0, 2)

    def bind(self, replica: Replica, *operands: Array) -> Iterable[Call]:
        for out, g, y in blocks(replica, [*operands]):
            yield into(out, np.subtract, 1, y)
            yield into(out, np.multiply, out, y)
            yield into(out, np.multiply, out, g)

    def formula(self, g: Value, y: Value) -> Value:
        return (1 - y) * y * g


class Swish(Activation):
    further_passes = (2, 1)
    spare_blocks = 1
    exponentials = 1

    def bind(self, replica: Replica, *operands: Array) -> Iterable[Call]:
        for out, x, divisor in blocks(replica, [*operands], operands[0].dtype):
            yield from _swish_divisor(divisor, x)
            yield into(out, np.divide, x, divisor)

    def formula(self, x: Value) -> Value:
        return x * functions.sigmoid(x)

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return apply(SwishGrad(), g=g, x=x)


class SwishGrad(Elementwise, FusedGradient):
    further_passes = (5, 3)
    spare_blocks = 1
    exponentials = 1

    def bind(self, replica: Replica, *operands: Array) -> Iterable[Call]:
        for out, g, x, divisor in blocks(replica, [*operands], operands[0].dtype):
            yield from _swish_divisor(divisor, x)
            yield from _gated_grad(out, g, divisor, x)

    def formula(self, g: Value, x: Value) -> Value:
        return _gated_slope(functions.sigmoid(x), x) * g


class Geluerf(Activation):
    further_passes = (0, 1)
    spare_blocks = 1
    exponentials = 6

    def bind(self, replica: Replica, *operands: Array) -> Iterable[Call]:
        from scipy.special import ndtr

        for out, x, gate in blocks(replica, [*operands], operands[0].dtype):
            yield into(gate, ndtr, x)
            yield into(out, np.multiply, x, gate)

    def formula(self, x: Value) -> Value:
        return x * functions.normal(x)[0]

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return apply(GeluerfGrad(), g=g, x=x)


class GeluerfGrad(Elementwise, FusedGradient):
    further_passes = (4, 3)
    spare_blocks = 1
    exponentials = 7

    def bind(self, replica: Replica, *operands: Array) -> Iterable[Call]:
        from scipy.special import ndtr

        for out, g, x, work in blocks(replica, [*operands], operands[0].dtype):
            yield into(work, np.square, x)
            yield into(work, np.multiply, work, -0.5)
            yield into(work, np.exp, work)
            yield into(work, np.multiply, work, x)
            yield into(work, np.multiply, work, 1 / math.sqrt(2 * math.pi))
            yield into(out, ndtr, x)
            yield into(out, np.add, out, work)
            yield into(out, np.multiply, out, g)

    def formula(self, g: Value, x: Value) -> Value:
        gate, density = functions.normal(x)
        return density.fma(x, gate) * g


def relu(t: Tensor) -> Tensor:
    """`max(t, 0)`. The gradient at 0 is 0."""
    return apply(Relu(), t=t)


def relu_(t: Tensor) -> Tensor:
    """As `relu`, but overwrites `t` and returns an alias of it."""
    return apply_in_place(Relu(), t=t)


def tanh(t: Tensor) -> Tensor:
    """The hyperbolic tangent of each element."""
    return apply(Tanh(), t=t)


def gelu(t: Tensor) -> Tensor:
    """GELU in its tanh approximation: `t/2 * (1 + tanh(sqrt(2/pi) * (t + 0.044715 * t**3)))`."""
    return apply(Gelu(), t=t)


def gelu_(t: Tensor) -> Tensor:
    """As `gelu`, but overwrites `t` and returns an alias of it."""
    return apply_in_place(Gelu(), t=t)


def geluerf(t: Tensor) -> Tensor:
    """The exact GELU, which is PyTorch's default: `t/2 * (1 + erf(t / sqrt(2)))`."""
    return apply(Geluerf(), t=t)


def geluerf_(t: Tensor) -> Tensor:
    """As `geluerf`, but overwrites `t` and returns an alias of it."""
    return apply_in_place(Geluerf(), t=t)


def sigmoid(t: Tensor) -> Tensor:
    """`1 / (1 + exp(-t))`."""
    return apply(Sigmoid(), t=t)


def swish(t: Tensor) -> Tensor:
    """`t * sigmoid(t)`, also called SiLU."""
    return apply(Swish(), t=t)


def swish_(t: Tensor) -> Tensor:
    """As `swish`, but overwrites `t` and returns an alias of it."""
    return apply_in_place(Swish(), t=t)

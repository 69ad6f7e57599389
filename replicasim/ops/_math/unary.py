"""Elementwise functions of one tensor, and casts."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from replicasim import dtypes, ops
from replicasim._ir import cost
from replicasim._ir.cost import Cost
from replicasim._ir.formula import Value
from replicasim._ir.ir import Ir
from replicasim._ir.node import apply, apply_in_place, check_tensors, derived_name
from replicasim._ir.op import Copy, Op, bind_copy
from replicasim._ir.replica import Replica
from replicasim._ir.spec import TensorSpec, as_dtype
from replicasim._ir.tensor import Tensor
from replicasim._ir.terms import Numbers, Term, linear_in
from replicasim._kernels import functions
from replicasim._kernels.blocked import bind_clip, into
from replicasim._support.arrays import Array, Call
from replicasim.ops._math.elementwise import Elementwise, Numeric, Real


class Negate(Numeric):
    ufunc = np.negative

    def formula(self, x: Value) -> Value:
        return -x

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return -g

    def terms(self, inputs: Sequence[TensorSpec], numbers: Numbers) -> Sequence[Term]:
        return [Term((0,), scale=-1)]


class Abs(Elementwise):
    ufunc = np.absolute

    def formula(self, x: Value) -> Value:
        return x.__abs__()

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return g * sign(x)


class Sqrt(Elementwise):
    ufunc, float_only = np.sqrt, True
    exponentials = 0.2

    def formula(self, x: Value) -> Value:
        return x.sqrt()

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return g / (y + y)


class Rsqrt(Elementwise):
    float_only = True
    further_passes = (1, 0)
    exponentials = 0.4

    def bind(self, replica: Replica, out: Array, x: Array) -> Iterable[Call]:
        yield into(out, np.sqrt, x)
        yield into(out, np.divide, 1, out)

    def formula(self, x: Value) -> Value:
        return 1 / x.sqrt()

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return g * -0.5 * y / x

    def terms(self, inputs: Sequence[TensorSpec], numbers: Numbers) -> Sequence[Term]:
        return [Term((), (0,))]


class Erf(Elementwise):
    float_only = True
    exponentials = 6

    def bind(self, replica: Replica, out: Array, x: Array) -> Iterable[Call]:
        from scipy import special

        yield into(out, special.erf, x)

    def formula(self, x: Value) -> Value:
        return functions.erf(x)

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return g * (exp(-(x * x)) * (2 / math.sqrt(math.pi)))


class Exp(Elementwise):
    ufunc, float_only = np.exp, True
    exponentials = 1

    def formula(self, x: Value) -> Value:
        return functions.exp(x)

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return g * y


class Log(Elementwise):
    ufunc, float_only = np.log, True
    exponentials = 1.2

    def formula(self, x: Value) -> Value:
        return functions.log(x)

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return g / x


class Sin(Elementwise):
    ufunc, float_only = np.sin, True
    exponentials = 1.2

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return g * cos(x)


class Cos(Elementwise):
    ufunc, float_only = np.cos, True
    exponentials = 1.2

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return -(g * sin(x))


class Stepped(Real):
    """A function that is flat between its jumps."""

    zero_gradient_inputs = (0,)

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return ops.init(**g.spec)


class Ceil(Stepped):
    ufunc = np.ceil

    def formula(self, x: Value) -> Value:
        return x.ceil()


class Floor(Stepped):
    ufunc = np.floor

    def formula(self, x: Value) -> Value:
        return x.floor()


class Sign(Stepped):
    further_passes = (1, 1)

    def bind(self, replica: Replica, out: Array, x: Array) -> Iterable[Call]:
        # Unlike np.sign, this gives 0 for NaN.
        negative = replica.scratch(x.shape, bool)
        yield into(negative, np.less, x, 0)
        yield into(out, np.greater, x, 0)
        yield into(out, np.subtract, out, negative)

    def formula(self, x: Value) -> Value:
        return (x > 0) - (x < 0)


class Clip(Real):
    # Values that the input's dtype holds exactly.
    low: float
    high: float

    def bind(self, replica: Replica, out: Array, x: Array) -> Iterable[Call]:
        yield bind_clip(out, x, self.low, self.high)

    def formula(self, x: Value) -> Value:
        return x.maximum(self.low).minimum(self.high)

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return apply(ClipGrad(self.low, self.high), g=g, y=y)


class ClipGrad(Op):
    low: float
    high: float
    elementwise = strided = True
    zero_gradient_inputs = (1,)

    def compute(self, g: Array, y: Array) -> Array:
        return np.where((y == self.low) | (y == self.high), 0, g)

    def formula(self, g: Value, y: Value) -> Value:
        return (y.equals(self.low) | y.equals(self.high)).choose(0, g)

    def grad(self, gg: Tensor, _: Tensor, g: Tensor, y: Tensor) -> tuple[Tensor, None]:
        return apply(self, g=gg, y=y), None


class Cast(Op):
    dtype: dtypes.dtype
    elementwise = strided = True
    widens_half = False

    def infer(self, x: TensorSpec) -> TensorSpec:
        return TensorSpec(x.shape, self.dtype, x.meta_shape)

    def prepare(self, ir: Ir, *inputs: TensorSpec) -> Op:
        return Copy() if inputs[0].dtype is self.dtype else self

    def bind(self, replica: Replica, out: Array, x: Array) -> Iterable[Call]:
        # NumPy warns when it drops an imaginary part.
        yield bind_copy(out, x if out.dtype.kind in "bc" else x.real)

    def formula(self, x: Value) -> Value:
        return x

    def cost(self, out: TensorSpec, x: TensorSpec) -> Cost:
        return cost.copy(out, x)

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor | None:
        return cast(g, x.dtype) if x.dtype.is_floating_point else None

    def terms(self, inputs: Sequence[TensorSpec], numbers: Numbers) -> Sequence[Term]:
        return linear_in(0) if self.dtype.is_floating_point else []


def negate(t: Tensor) -> Tensor:
    """`-t`. Unsigned integers wrap."""
    return apply(Negate(), t=t)


def abs(t: Tensor) -> Tensor:
    """The magnitude of each element."""
    return apply(Abs(), t=t)


def sqrt(t: Tensor) -> Tensor:
    """The square root of each element."""
    return apply(Sqrt(), t=t)


def rsqrt(t: Tensor) -> Tensor:
    """One over the square root of each element."""
    return apply(Rsqrt(), t=t)


def erf(t: Tensor) -> Tensor:
    """The error function of each element."""
    return apply(Erf(), t=t)


def exp(t: Tensor) -> Tensor:
    """`e` to the power of each element."""
    return apply(Exp(), t=t)


def exp_(t: Tensor) -> Tensor:
    """As `exp`, but overwrites `t` and returns an alias of it."""
    return apply_in_place(Exp(), t=t)


def log(t: Tensor) -> Tensor:
    """The natural logarithm of each element."""
    return apply(Log(), t=t)


def log2(t: Tensor) -> Tensor:
    """`log(t) / log(2)`, with each step rounded to `t`'s dtype. bfloat16 is rounded only once."""
    check_tensors(t=t)
    if t.dtype is dtypes.bfloat16:
        return cast(log2(cast(t, dtypes.float32)), t.dtype)
    return log(t) / math.log(2)


def sin(t: Tensor) -> Tensor:
    """The sine of each element, taken in radians."""
    return apply(Sin(), t=t)


def cos(t: Tensor) -> Tensor:
    """The cosine of each element, taken in radians."""
    return apply(Cos(), t=t)


def ceil(t: Tensor) -> Tensor:
    """Each element rounded up to a whole number."""
    return apply(Ceil(), t=t)


def floor(t: Tensor) -> Tensor:
    """Each element rounded down to a whole number."""
    return apply(Floor(), t=t)


def sign(t: Tensor) -> Tensor:
    """1 for positive elements, -1 for negative ones, and 0 for zero and NaN."""
    return apply(Sign(), t=t)


def _bound(value: float, dtype: dtypes.dtype) -> float:
    """A bound of `clip` as a tensor of this dtype holds it."""
    if dtype.is_int:
        limits = np.iinfo(dtype.as_numpy())
        return int(min(max(value, limits.min), limits.max))
    with np.errstate(over="ignore"):
        single = np.float32(value)
    if dtype is dtypes.float16:
        largest = np.finfo(np.float16).max
        single = np.clip(single, -largest, largest)
    return float(single.astype(dtype.as_numpy()) if dtype._is_half else single)


def clip(t: Tensor, min: float = -math.inf, max: float = math.inf) -> Tensor:
    """Each element limited to the range from `min` to `max`, which are numbers.

    For float16 the bounds are themselves limited to the finite range. No gradient passes where the
    result equals a bound.
    """
    check_tensors(t=t)
    return apply(Clip(_bound(min, t.dtype), _bound(max, t.dtype)), t=t)


clamp = clip


def cast(t: Tensor, data_type: dtypes.dtype) -> Tensor:
    """`t` in another dtype. Floats become integers by truncation, and all but 0 becomes true."""
    check_tensors(t=t)
    if as_dtype(data_type)._is_float8 or t.dtype._is_float8:
        raise TypeError(
            f"cast cannot convert {t.dtype.name} to {data_type.name}. For float8, use "
            "ops.pow2scale_cast_to_fp8 or ops.pow2scale_cast_from_fp8."
        )
    return apply(Cast(data_type), derived_name(t, data_type.name), t=t)

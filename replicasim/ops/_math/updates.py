"""The ops behind `var_updates`."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import ClassVar

import numpy as np

from replicasim._ir import cost
from replicasim._ir.cost import Cost
from replicasim._ir.formula import Value, number
from replicasim._ir.logical_work import KernelKind, LogicalWork
from replicasim._ir.op import Op, bind_copy
from replicasim._ir.replica import Replica
from replicasim._ir.routes import Route, aligned, unaligned
from replicasim._ir.spec import TensorSpec
from replicasim._ir.terms import PRODUCT, Numbers, Term, linear_in
from replicasim._kernels.blocked import blocks, into
from replicasim._support.arrays import Array, Call
from replicasim.errors import ProgramError
from replicasim.ops._math.elementwise import Real, broadcast_shape
from replicasim.ops._math.factors import Factored, bind_scaled_add


class Update(Factored):
    refuses_constants = True


class Accumulate(Update):
    squares: ClassVar[bool] = False

    def bind(self, replica: Replica, *operands: Array) -> Iterable[Call]:
        *data, f = yield from self.bind_factors(replica, operands)
        b = None if self.factors == (1,) else f
        yield from bind_scaled_add(replica, data, None, b, square=self.squares)

    def formula(self, *inputs: Value) -> Value:
        t, x, f = self.with_factors(inputs)
        return t + (x * x if self.squares else x) * f

    def cost(self, out: TensorSpec, *inputs: TensorSpec) -> Cost:
        return cost.passes(out, unary=self.squares + (self.factors != (1,)), binary=1)

    def work(self, outputs: Sequence[TensorSpec], inputs: Sequence[TensorSpec]) -> LogicalWork:
        return LogicalWork(KernelKind.POINTWISE if self.squares else KernelKind.ACCUMULATION)

    def terms(self, inputs: Sequence[TensorSpec], numbers: Numbers) -> Sequence[Term]:
        added = self.scaled(1, 0, inputs)
        return [Term((0,)), added._replace(factors=(1,) * self.squares + added.factors)]


class AccumulateSquare(Accumulate):
    squares = True


class AccumulateMovingAverage(Update):
    float_only = True
    squares: ClassVar[bool] = False

    def bind(self, replica: Replica, *operands: Array) -> Iterable[Call]:
        *data, f = yield from self.bind_factors(replica, operands)
        if self.factors == (None,):
            rest = replica.scratch((), f.dtype)
            yield into(rest, np.subtract, 1, f)
        else:
            rest = np.array(1 - f, f.dtype)
        yield from bind_scaled_add(replica, data, f, rest, square=self.squares)

    def formula(self, *inputs: Value) -> Value:
        t, x, f = self.with_factors(inputs)
        return t * f + (x * x if self.squares else x) * (1 - f)

    def cost(self, out: TensorSpec, *inputs: TensorSpec) -> Cost:
        return cost.passes(out, unary=self.squares + 2, binary=1)

    def terms(self, inputs: Sequence[TensorSpec], numbers: Numbers) -> Sequence[Term]:
        (kept,), added = self.factors, (1,) * (1 + self.squares)
        rest = Term((*added, 2)) if kept is None else Term(added, scale=1 - kept)
        return [self.scaled(0, 0, inputs), rest]


class AccumulateMovingAverageSquare(AccumulateMovingAverage):
    squares = True


class AccumulateMean(Update):
    float_only = True

    def bind(self, replica: Replica, *operands: Array) -> Iterable[Call]:
        out, t, x, step = yield from self.bind_factors(replica, operands)
        old, new = replica.scratch((), out.dtype), replica.scratch((), out.dtype)

        def weigh() -> None:
            new[()] = share = 1 / (step[()] + 1)
            old[()] = 1 - share
            if share == 1:
                # A weight of 0 would not discard NaN.
                out.fill(0)

        yield weigh
        yield from bind_scaled_add(replica, [out, t, x], old, new)

    def formula(self, *inputs: Value) -> Value:
        t, x, step = self.with_factors(inputs)
        share = 1 / (step + 1)
        return share.equals(1).choose(0, t) * (1 - share) + x * share

    def cost(self, out: TensorSpec, *inputs: TensorSpec) -> Cost:
        return cost.passes(out, unary=2, binary=1) + Cost(calls=2)

    def terms(self, inputs: Sequence[TensorSpec], numbers: Numbers) -> Sequence[Term]:
        return linear_in(0, 1)


class AccumulatorScale(Update):
    def bind(self, replica: Replica, *operands: Array) -> Iterable[Call]:
        out, t, f = yield from self.bind_factors(replica, operands)
        yield into(out, np.multiply, t, f)

    def formula(self, *inputs: Value) -> Value:
        t, f = self.with_factors(inputs)
        return t * f

    def terms(self, inputs: Sequence[TensorSpec], numbers: Numbers) -> Sequence[Term]:
        return [self.scaled(0, 0, inputs)]


class AccumulatorScaleByTensor(Real):
    name = "accumulator_scale"
    refuses_constants = True

    def infer(self, t: TensorSpec, f: TensorSpec) -> TensorSpec:
        return t

    def check(self, *inputs: TensorSpec) -> None:
        super().check(*inputs)
        t, f = inputs
        if f.nelms != 1 and broadcast_shape(t.shape, f.shape) != t.shape:
            raise ProgramError("the factor is larger than the tensor that it is to scale.")

    def bind(self, replica: Replica, out: Array, t: Array, f: Array) -> Iterable[Call]:
        factor = f.reshape(()) if f.size == 1 else f
        yield partial(np.multiply, t, factor, out=out, casting="unsafe")

    def formula(self, t: Value, f: Value) -> Value:
        return t * f

    def terms(self, inputs: Sequence[TensorSpec], numbers: Numbers) -> Sequence[Term]:
        return PRODUCT


class AccumulatorZero(Op):
    elementwise = strided = moves_data = overwrites = refuses_constants = True

    def bind(self, replica: Replica, out: Array) -> Iterable[Call]:
        yield bind_copy(out, np.zeros((), out.dtype))


class CopyVarUpdate(Op):
    elementwise = strided = moves_data = overwrites = refuses_constants = True

    def check(self, t: TensorSpec, x: TensorSpec) -> None:
        if (t.shape, t.dtype) != (x.shape, x.dtype):
            raise ProgramError("the two must have one shape and one dtype.")

    def bind(self, replica: Replica, out: Array, x: Array) -> Iterable[Call]:
        yield bind_copy(out, x)

    def formula(self, x: Value) -> Value:
        return x


class SparseAccumulate(Update):
    axis: int
    elementwise = False

    def check_data(self, t: TensorSpec, x: TensorSpec, indices: TensorSpec) -> None:
        if not indices.dtype.is_int:
            raise ProgramError(f"the indices must be integers, not {indices.dtype.name}.")
        gathered = t.shape[: self.axis] + indices.shape + t.shape[self.axis + 1 :]
        if x.shape != gathered:
            raise ProgramError(f"X must have the shape {gathered}, which gather would give.")

    def bind(self, replica: Replica, *operands: Array) -> Iterable[Call]:
        out, _, x, indices, f = yield from self.bind_factors(replica, operands)
        leading = (slice(None),) * self.axis

        def call() -> None:
            valid = (indices >= 0) & (indices < out.shape[self.axis])
            np.add.at(out, (*leading, indices[valid]), f * x[(*leading, valid)])  # type: ignore[arg-type]

        yield call

    def cost(self, out: TensorSpec, *inputs: TensorSpec) -> Cost:
        return Cost(calls=20, elements=10 * inputs[1].nelms)

    def work(self, outputs: Sequence[TensorSpec], inputs: Sequence[TensorSpec]) -> LogicalWork:
        return LogicalWork(KernelKind.OPAQUE, nbytes=3 * inputs[1].nbytes + inputs[2].nbytes)

    def routes(
        self, out: TensorSpec, inputs: Sequence[TensorSpec], constants: Sequence[Array | None]
    ) -> Sequence[Route]:
        t, _, indices, *factors = inputs
        axes = (*range(self.axis), *[None] * indices.rank, *range(self.axis + 1, t.rank))
        return [aligned(out, t), Route(axes), *map(unaligned, (indices, *factors))]


class CountStep(Real):
    refuses_constants = True

    def bind(self, replica: Replica, out: Array, step: Array) -> Iterable[Call]:
        yield into(out, np.add, step, 1)

    def formula(self, step: Value) -> Value:
        return step + 1


class AdamUpdater(Factored):
    """The inputs are both moments, then the weight if it decays.

    The factors are epsilon and the decay, then with bias correction the step and the betas.
    """

    decays: bool
    float_only = True
    # Whether the second moment is a square.
    takes_root: ClassVar[bool] = True

    def infer(self, *inputs: TensorSpec) -> TensorSpec:
        return inputs[2 if self.decays else 0]

    def check_data(self, *data: TensorSpec) -> None:
        super().check_data(*data)
        if not all(spec.dtype.is_floating_point for spec in data):
            raise ProgramError("the moments and the weight must be floats.")

    def bind(self, replica: Replica, *operands: Array) -> Iterable[Call]:
        arrays = yield from self.bind_factors(replica, operands)
        data, (epsilon, decay, *bias) = arrays[: 3 + self.decays], arrays[3 + self.decays :]
        gain, floor = replica.scratch((), epsilon.dtype), epsilon
        if bias:
            floor = replica.scratch((), epsilon.dtype)
            yield partial(_correct_bias, gain, floor, epsilon, *bias)
        for out, m, v, *weight, work in blocks(replica, data, epsilon.dtype):
            if self.takes_root:
                yield into(out, np.sqrt, v)
            yield into(out, np.add, out if self.takes_root else v, floor)
            yield into(out, np.divide, m, out)
            if bias:
                yield into(out, np.multiply, out, gain)
            if weight:
                yield into(work, np.multiply, *weight, decay)
                yield into(out, np.add, out, work)

    def formula(self, *inputs: Value) -> Value:
        m, v, *rest = self.with_factors(inputs)
        weight, (epsilon, decay, *bias) = rest[: self.decays], rest[self.decays :]
        spread = v.sqrt() if self.takes_root else v
        if bias:
            step, beta1, *beta2 = bias
            root = (1 - beta2[0].power(step)).sqrt() if beta2 else number(1)
            update = m / (spread + root * epsilon) * (root / (1 - beta1.power(step)))
        else:
            update = m / (spread + epsilon)
        return update + weight[0] * decay if weight else update

    def cost(self, out: TensorSpec, *inputs: TensorSpec) -> Cost:
        corrects = len(self.factors) > 2
        unary = self.takes_root + 1 + corrects + self.decays
        scalars = Cost(calls=6 * corrects)
        return cost.passes(out, unary, 1 + self.decays) + cost.exponentials(out, 0.2) + scalars


def _correct_bias(
    gain: Array, floor: Array, epsilon: Array, step: Array, beta1: Array, beta2: Array | None = None
) -> None:
    """Set two scalars so that `gain * m / (sqrt(v) + floor)` is the term with corrected moments."""
    n = np.float32(step[()])
    root = 1 if beta2 is None else np.sqrt(1 - np.float32(beta2[()]) ** n)
    gain[()] = root / (1 - np.float32(beta1[()]) ** n)
    floor[()] = root * epsilon[()]


class LambUpdater(AdamUpdater):
    pass


class AdamaxUpdater(AdamUpdater):
    takes_root = False


class AdamVarUpdate(Update):
    """The factors are the two squared norms, the cap, and the learning rate if there is one."""

    float_only = True

    def check_data(self, *data: TensorSpec) -> None:
        if len(self.factors) < 4:
            raise ProgramError("it needs a learning_rate.")
        super().check_data(*data)

    def bind(self, replica: Replica, *operands: Array) -> Iterable[Call]:
        out, t, x, r1, r2, cap, rate = yield from self.bind_factors(replica, operands)
        scale = replica.scratch((), out.dtype)

        def trust() -> None:
            ratio = np.minimum(np.sqrt(r1), cap) / np.sqrt(r2) if r1 and r2 and cap else 1
            scale[()] = -rate[()] * ratio

        yield trust
        yield from bind_scaled_add(replica, [out, t, x], None, scale)

    def formula(self, *inputs: Value) -> Value:
        t, x, r1, r2, cap, rate = self.with_factors(inputs)
        ratio = (r1 & r2 & cap).choose(r1.sqrt().minimum(cap) / r2.sqrt(), 1)
        return t + x * (-rate * ratio)

    def cost(self, out: TensorSpec, *inputs: TensorSpec) -> Cost:
        return cost.passes(out, unary=1, binary=1) + Cost(calls=6)

    def terms(self, inputs: Sequence[TensorSpec], numbers: Numbers) -> Sequence[Term]:
        # The step is divided by its own norm, which is the second factor.
        return [Term((0,)), Term((1,), self.scaled(1, 1, inputs).factors[1:])]

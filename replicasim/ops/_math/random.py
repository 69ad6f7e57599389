"""Random ops. Each is a pure function of its seed, a uint32 tensor of shape (2,)."""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np

from replicasim import dtypes
from replicasim._ir import cost
from replicasim._ir.cost import Cost
from replicasim._ir.node import add_node, apply, check_tensors
from replicasim._ir.op import Op, bind_copy
from replicasim._ir.replica import Replica
from replicasim._ir.routes import Route, aligned
from replicasim._ir.spec import TensorSpec, as_shape
from replicasim._ir.tensor import Tensor
from replicasim._ir.terms import linear_in_first
from replicasim._kernels.blocked import BLOCK, bind_masked, blocks, into
from replicasim._support.arrays import Array, Call, Shape, kind_of
from replicasim.errors import ProgramError
from replicasim.ops._math.elementwise import broadcasts_to
from replicasim.ops._math.factors import as_number, held

_WORD = 2**32


def _is_seed(spec: TensorSpec) -> bool:
    return spec.shape == (2,) and spec.dtype is dtypes.uint32


def _mix(word: int) -> int:
    """A permutation of 32-bit words in which each bit affects all: MurmurHash3's last step."""
    word = (word ^ word >> 16) * 0x85EBCA6B % _WORD
    word = (word ^ word >> 13) * 0xC2B2AE35 % _WORD
    return word ^ word >> 16


class SplitRandomSeed(Op):
    count: int
    strided = True

    def infer(self, seed: TensorSpec) -> list[TensorSpec]:
        return [seed] * self.count

    def bind(self, replica: Replica, *operands: Array) -> Iterable[Call]:
        *children, seed = operands

        def call() -> None:
            # Word 1 is permuted, not drawn: siblings always differ, and a chain of splits does not
            # fall into the short cycle that a random map of 32 bits has.
            first, second = seed.tolist()
            parent = _mix(second ^ _mix(first))
            for index, child in enumerate(children, 1):
                child[:] = first, _mix((parent + index * 0x9E3779B9) % _WORD)

        yield call


class Random(Op):
    """An op whose last input is a seed."""

    # Kinds of op that are given one seed still draw unrelated numbers.
    stream: ClassVar[int]

    @property
    def draws(self) -> bool:
        return True

    def check(self, *inputs: TensorSpec) -> None:
        if not _is_seed(inputs[-1]):
            raise ProgramError("the seed must be uint32, of shape (2,).")

    def generator(self, seed: Array) -> "tuple[np.random.Generator, Call]":
        """A Philox generator, and the call that starts it afresh from the seed's present value."""
        philox = np.random.Philox(key=0, counter=[0, 0, 0, self.stream])
        start = philox.state

        def restart() -> None:
            start["state"]["key"][:] = seed
            philox.state = start

        return np.random.Generator(philox), restart


def _bind_drop(out: Array, x: Array, draws: Array, keep: Array, ratio: float) -> Iterable[Call]:
    yield into(keep, np.greater_equal, draws, ratio)
    yield bind_masked(out, x, keep)
    yield into(out, np.multiply, out, 1 / (1 - ratio))


class Dropout(Random):
    ratio: float
    # The mask's shape, which broadcasts to the input's.
    shape: Shape
    float_only = True
    stream = 0

    @property
    def draws(self) -> bool:
        return self.ratio > 0

    def without_dropout(self) -> Op:
        return replace(self, ratio=0.0)

    def infer(self, x: TensorSpec, seed: TensorSpec) -> TensorSpec:
        if not broadcasts_to(self.shape, x.shape):
            raise ProgramError(f"a mask of shape {self.shape} does not broadcast to the tensor.")
        return x

    def check(self, *inputs: TensorSpec) -> None:
        x, seed = inputs
        one_each = self.shape == x.shape and seed.shape == (*x.shape[: seed.rank - 1], 2)
        super().check(TensorSpec((2,), seed.dtype) if one_each else seed)
        if not 0 <= self.ratio <= 1:
            raise ProgramError(f"the probability must be from 0 to 1, not {self.ratio}.")

    def bind(self, replica: Replica, out: Array, x: Array, seed: Array) -> Iterable[Call]:
        ratio = float(np.float32(self.ratio))
        if ratio in (0, 1):
            yield bind_copy(out, np.zeros(()) if ratio else x)
            return
        if seed.ndim > 1:
            yield from self._bind_rows(replica, out, x, seed.reshape(-1, 2), ratio)
            return
        generator, restart = self.generator(seed)
        yield restart
        if self.shape == x.shape:
            pieces = list(blocks(replica, [out, x], np.float32, bool))
        else:
            pieces = [[out, x, *(replica.scratch(self.shape, d) for d in (np.float32, bool))]]
        for result, values, draws, keep in pieces:
            yield partial(generator.random, dtype=np.float32, out=draws)
            yield from _bind_drop(result, values, draws, keep, ratio)

    def _bind_rows(
        self, replica: Replica, out: Array, x: Array, seeds: Array, ratio: float
    ) -> Iterable[Call]:
        current, draws = np.zeros(2, np.uint32), replica.scratch(x.shape, np.float32)
        generator, restart = self.generator(current)
        rows = draws.reshape(len(seeds), x.size // max(1, len(seeds)))

        def draw() -> None:
            for seed, row in zip(seeds, rows, strict=True):
                current[:] = seed
                restart()
                generator.random(dtype=np.float32, out=row)

        return [draw, *_bind_drop(out, x, draws, replica.scratch(x.shape, bool), ratio)]

    def cost(self, out: TensorSpec, x: TensorSpec, seed: TensorSpec) -> Cost:
        drawn = math.prod(self.shape)
        at_once = min(drawn, BLOCK) if seed.rank == 1 and self.shape == x.shape else drawn
        draws = Cost(calls=4 * seed.nelms, elements=4 * drawn, scratch=5 * at_once)
        return draws + cost.passes(out, 2, 1)

    def grad(self, g: Tensor, y: Tensor, x: Tensor, seed: Tensor) -> tuple[Tensor, None]:
        return apply(self, g=g, seed=seed), None

    def routes(
        self, out: TensorSpec, inputs: Sequence[TensorSpec], constants: Sequence[Array | None]
    ) -> Sequence[Route]:
        return [aligned(out, inputs[0]), Route((*range(inputs[1].rank - 1), None))]

    terms = linear_in_first

    @property
    def mask_seed(self) -> int | None:
        return 1 if 0 < self.ratio < 1 else None


class ShapedDropout(Dropout):
    @property
    def mask_seed(self) -> None:
        """Its mask is meant to be shared."""
        return None


class Draw(Random):
    spec: TensorSpec

    def infer(self, seed: TensorSpec) -> TensorSpec:
        return self.spec

    def cost(self, out: TensorSpec, seed: TensorSpec) -> Cost:
        return Cost(calls=10, elements=8 * out.nelms)


class RandomUniform(Draw):
    low: float
    high: float
    stream = 1

    def check(self, *inputs: TensorSpec) -> None:
        super().check(*inputs)
        dtype = self.spec.dtype.as_numpy()
        if kind_of(dtype) not in "iuf":
            raise ProgramError(f"it cannot draw {self.spec.dtype.name}.")
        if not (math.isfinite(self.low) and math.isfinite(self.high) and self.low <= self.high):
            raise ProgramError(f"there is no finite range from {self.low} to {self.high}.")
        if self.spec.dtype.is_int and (
            self.low < np.iinfo(dtype).min or self.high > np.iinfo(dtype).max
        ):
            raise ProgramError(f"{dtype} does not reach from {self.low} to {self.high}.")

    def bind(self, replica: Replica, out: Array, seed: Array) -> Iterable[Call]:
        generator, restart = self.generator(seed)
        yield restart
        if out.dtype.kind == "f":
            low, high = (float(np.float32(bound)) for bound in (self.low, self.high))
            # Drawn in float64, values round to either end of a narrower dtype's range.
            draw = partial(generator.uniform, low, high, out.shape)
        else:
            bounds = int(self.low), int(self.high)
            draw = partial(generator.integers, *bounds, out.shape, out.dtype, endpoint=True)
        yield lambda: np.copyto(out, draw())


class RandomNormal(Draw):
    mean: float
    std: float
    stream = 2

    def check(self, *inputs: TensorSpec) -> None:
        super().check(*inputs)
        if kind_of(self.spec.dtype.as_numpy()) != "f":
            raise ProgramError(f"it cannot draw {self.spec.dtype.name}.")

    def bind(self, replica: Replica, out: Array, seed: Array) -> Iterable[Call]:
        generator, restart = self.generator(seed)
        yield restart
        yield partial(generator.standard_normal, dtype=out.dtype, out=out)
        yield into(out, np.multiply, out, held(self.std, out.dtype))
        yield into(out, np.add, out, held(self.mean, out.dtype))


def split_random_seed(seed: Tensor, n: int = 2) -> tuple[Tensor, ...]:
    """`n` new seeds. Each depends only on `seed` and on its own position."""
    check_tensors(seed=seed)
    if not _is_seed(seed.spec):
        raise ValueError(f"A seed must be uint32, of shape (2,), but '{seed.name}' is {seed.spec}.")
    if operator.index(n) < 0:
        raise ValueError(f"A seed cannot be split into {n}.")
    return tuple(add_node(SplitRandomSeed(int(n)), {"seed": seed}).outputs)


def dropout(t: Tensor, seed_tensor: Tensor, p: float) -> Tensor:
    """`t` with each element zeroed with probability `p`, and the rest divided by `1 - p`.

    It is always active, and the same seed gives the same mask. Seeds of shape `(*t.shape[:n], 2)`
    give each part of `t` its own, so that its mask is the same however `t` is split up.
    """
    check_tensors(t=t)
    return apply(Dropout(as_number("p", p), t.shape), t=t, seed_tensor=seed_tensor)


def shaped_dropout(t: Tensor, seed_tensor: Tensor, shape: Iterable[int], ratio: float) -> Tensor:
    """As `dropout`, with a mask that is drawn in `shape` and broadcast over `t`."""
    op = ShapedDropout(as_number("ratio", ratio), as_shape(shape))
    return apply(op, t=t, seed_tensor=seed_tensor)


def random_uniform(
    seed_tensor: Tensor,
    shape: Iterable[int],
    low: float = 0.0,
    high: float = 1.0,
    dtype: dtypes.dtype = dtypes.float32,
) -> Tensor:
    """Floats or integers drawn uniformly from `low` to `high`, both included."""
    op = RandomUniform(TensorSpec(shape, dtype), as_number("low", low), as_number("high", high))
    return apply(op, seed_tensor=seed_tensor)


def random_normal(
    seed_tensor: Tensor,
    shape: Iterable[int],
    mean: float = 0.0,
    std: float = 1.0,
    dtype: dtypes.dtype = dtypes.float32,
) -> Tensor:
    """Floats drawn from a normal distribution."""
    op = RandomNormal(TensorSpec(shape, dtype), as_number("mean", mean), as_number("std", std))
    return apply(op, seed_tensor=seed_tensor)

"""Fused attention, which never stores its scores."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from replicasim import dtypes
from replicasim._ir import cost
from replicasim._ir.cost import Cost
from replicasim._ir.logical_work import KernelKind, LogicalWork, Product
from replicasim._ir.node import add_node, check_tensors, numbered, op_error
from replicasim._ir.op import Op
from replicasim._ir.replica import Replica
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._kernels.attention import Backward, Forward, Inputs, Sizes
from replicasim._support.arrays import Array, Call
from replicasim.errors import ProgramError
from replicasim.ops._indexing.shape import reshaped
from replicasim.ops._math.elementwise import broadcast_to, broadcasts_to, require_one_dtype
from replicasim.ops._math.factors import as_number
from replicasim.ops._nn.fused import FusedGradient

T = TypeVar("T")


@dataclass(frozen=True)
class Options:
    """What the op and its gradients share. Their tensors have rank 4."""

    scale: float
    causal: bool
    dropout: float
    # The first query's position and the first key's, where no tensor gives them.
    starts: tuple[int, int]
    # The names of the inputs that follow the query, the key and the value.
    optional: tuple[str, ...]

    def named(self, inputs: Sequence[T]) -> dict[str, T]:
        return dict(zip(self.optional, inputs[3:], strict=True))

    def bind(self, replica: Replica, inputs: Sequence[Array]) -> tuple[Inputs, list[Call]]:
        """A kernel's inputs, and the calls that must come before it."""
        query, key, value = inputs[:3]
        given, calls = self.named(inputs), list[Call]()

        def positions(name: str, x: Array, start: int) -> Array:
            if name in given and given[name].ndim:
                return given[name]
            counted = np.arange(start, start + x.shape[2])
            if name not in given:
                return counted
            shifted = replica.scratch(counted.shape, counted.dtype)
            calls.append(partial(np.add, counted, given[name], shifted, casting="unsafe"))
            return shifted

        return Inputs(
            query,
            key,
            value,
            self.scale,
            given.get("mask"),
            self.causal,
            positions("query_positions", query, self.starts[0]),
            positions("key_positions", key, self.starts[1]),
            self.dropout,
            given.get("seed"),
        ), calls

    def keys_seen(self, inputs: Sequence[TensorSpec], ends: Array) -> Array:
        """For runs of queries that stop at `ends`, how many keys the kernel takes.

        Positions in a tensor are not known yet. Those from an offset are taken to be the last, the
        costliest. Listed ones are taken to be spread evenly, as context parallelism balances them.
        """
        queries, keys, given = inputs[0].shape[2], inputs[1].shape[2], self.named(inputs)
        positions = [given[name] for name in given if name.endswith("positions")]
        if not self.causal:
            return np.full(len(ends), keys)
        if any(spec.rank for spec in positions):
            return np.ceil(ends * (keys / queries))
        ahead = max(0, keys - queries) if positions else self.starts[0] - self.starts[1]
        return (ends + ahead).clip(0, keys)

    def cost(
        self, inputs: Sequence[TensorSpec], by_key: int, by_value: int, backward: bool = True
    ) -> Cost:
        """A pass that makes, for each tile, so many products as wide as a key and as a value."""
        query, key, value = inputs[:3]
        sizes = Sizes.of(query.shape, key.shape, value.shape)
        tile, itemsize = sizes.tile(), query.dtype.as_numpy().itemsize
        starts = np.arange(0, sizes.queries, tile.queries)
        ends = np.minimum(starts + tile.queries, sizes.queries)
        seen = self.keys_seen(inputs, ends).astype(float)
        key_heads, key_runs = sizes.samples * sizes.key_heads, np.ceil(seen / tile.keys)
        scores = key_heads * sizes.group * float((ends - starts) @ seen)
        rows = key_heads * sizes.group * float((ends - starts) @ key_runs)
        tiles = key_heads / (tile.samples * tile.key_heads) * float(key_runs.sum())

        width, count = by_key * key.shape[3] + by_value * value.shape[3], by_key + by_value
        sweeps = 4 + self.causal + ("mask" in self.optional) + 10 * bool(self.dropout)
        shifted = sum(
            x.shape[2]
            for name, x in (("query_positions", query), ("key_positions", key))
            if name in self.optional and not self.named(inputs)[name].rank
        )
        scratch = tile.scratch_bytes(itemsize, bool(self.dropout), backward)
        return Cost(
            calls=tiles * (15 + 6 * count),
            streamed=itemsize * 2 * (sweeps * scores + rows * width),
            rows=(sweeps + count) * rows,
            exponentials=scores * itemsize / 4,
            flops=2 * scores * width * itemsize / 4,
            packed=itemsize * (count * scores + (rows + key_heads * float(seen.sum())) * width),
            scratch=scratch + 8 * shifted,
        ) + cost.passes(query, unary=3)

    def work(self, inputs: Sequence[TensorSpec], by_key: int, by_value: int) -> LogicalWork:
        """So many products as wide as a key and as a value, over the scores that are seen."""
        query, key, value = inputs[:3]
        samples, heads, queries, _ = query.shape
        seen = float(self.keys_seen(inputs, np.arange(1, queries + 1)).mean())
        width = by_key * key.shape[3] + by_value * value.shape[3]
        product = Product(samples * heads, queries, math.ceil(seen), value.shape[3])
        flops = 2 * samples * heads * queries * seen * width
        return LogicalWork(KernelKind.ATTENTION, flops, query.dtype, product)


class _WithOptions(Op):
    options: Options

    @property
    def draws(self) -> bool:
        return self.options.dropout > 0

    def without_dropout(self) -> Op:
        return replace(self, options=replace(self.options, dropout=0.0))


class Attention(_WithOptions):
    """Also gives what its gradient reuses: each query's log-sum-exp."""

    float_only = strided = True

    def infer(self, *inputs: TensorSpec) -> Sequence[TensorSpec]:
        query, _, value = inputs[:3]
        wide = dtypes.float64 if query.dtype is dtypes.float64 else dtypes.float32
        rows = query.shape[:3]
        return TensorSpec((*rows, value.shape[3]), query.dtype), TensorSpec((2, *rows), wide)

    def bind(
        self, replica: Replica, out: Array, statistics: Array, *arrays: Array
    ) -> Iterable[Call]:
        inputs, calls = self.options.bind(replica, arrays)
        return [*calls, Forward(replica, inputs, out, statistics)]

    def cost(self, out: TensorSpec, statistics: TensorSpec, *inputs: TensorSpec) -> Cost:
        return self.options.cost(inputs, by_key=1, by_value=1, backward=False)

    def work(self, outputs: Sequence[TensorSpec], inputs: Sequence[TensorSpec]) -> LogicalWork:
        return self.options.work(inputs, by_key=1, by_value=1)

    def grad(self, g: Tensor, _: Tensor | None, *saved: Tensor) -> Sequence[Tensor | None]:
        operands = numbered("operands", [g, *saved])
        gradients: list[Tensor | None] = [*add_node(AttentionGrad(self.options), operands).outputs]
        for name, t in self.options.named(saved[2:]).items():
            # An op of its own, so that it is dropped unless the mask is learnt.
            is_bias = name == "mask" and t.dtype.is_floating_point
            of_mask = AttentionMaskGrad(self.options)
            gradients += add_node(of_mask, operands).outputs if is_bias else [None]
        return gradients


class AttentionGrad(_WithOptions, FusedGradient):
    """Takes the result's gradient, the result, the log-sum-exp, and then the forward inputs."""

    strided = True
    results = 3
    # How many of its products are as wide as a key, and as a value.
    by_key, by_value = 3, 2

    def infer(self, *operands: TensorSpec) -> Sequence[TensorSpec]:
        return operands[3:6]

    def bind(self, replica: Replica, *operands: Array) -> Iterable[Call]:
        g, out, statistics, *arrays = operands[self.results :]
        inputs, calls = self.options.bind(replica, arrays)
        return [*calls, Backward(replica, inputs, operands[: self.results], g, out, statistics)]

    def cost(self, *operands: TensorSpec) -> Cost:
        return self.options.cost(operands[self.results + 3 :], self.by_key, self.by_value)

    def work(self, outputs: Sequence[TensorSpec], inputs: Sequence[TensorSpec]) -> LogicalWork:
        return self.options.work(inputs[3:], self.by_key, self.by_value)


class AttentionMaskGrad(AttentionGrad):
    results = 1
    by_key, by_value = 1, 1

    def infer(self, *operands: TensorSpec) -> Sequence[TensorSpec]:
        return [self.options.named(operands[3:])["mask"]]


def _check(query: Tensor, key: Tensor, value: Tensor, **given: Tensor) -> None:
    require_one_dtype(query.spec, key.spec, value.spec)
    if query.rank < 3 or not (query.nelms and key.nelms and value.nelms):
        raise ProgramError("it needs shapes (..., heads, positions, features), with no extent 0.")
    if key.shape[:-1] != value.shape[:-1]:
        raise ProgramError("the key and the value must agree on every axis but the last.")
    if key.rank != query.rank or key.shape[:-3] != query.shape[:-3]:
        raise ProgramError("the query and the key must agree on the axes before the heads.")
    if key.shape[-1] != query.shape[-1]:
        raise ProgramError(f"a query has {query.shape[-1]} features, and a key {key.shape[-1]}.")
    if query.shape[-3] % key.shape[-3]:
        raise ProgramError(
            f"{key.shape[-3]} key heads do not divide {query.shape[-3]} query heads. "
            "The shapes are (..., heads, positions, features)."
        )
    for name, x in (("query_positions", query), ("key_positions", key)):
        t = given.get(name)
        if t is not None and not (t.dtype.is_int and t.shape in ((), x.shape[-2:-1])):
            raise ProgramError(f"{name} must be integers, of shape () or {x.shape[-2:-1]}.")
    if (mask := given.get("mask")) is not None:
        if not (mask.dtype is dtypes.bool or mask.dtype.is_floating_point):
            raise ProgramError("the mask must be bools, or floats to add to the scores.")
        if not broadcasts_to(mask.shape, scores := (*query.shape[:-1], key.shape[-2])):
            raise ProgramError(f"the mask does not broadcast to the scores' shape, {scores}.")
    seed, by_head = given.get("seed"), (*query.shape[:-2], 2)
    if seed is not None and (seed.dtype is not dtypes.uint32 or seed.shape not in ((2,), by_head)):
        raise ProgramError(f"the seed must be uint32, of shape (2,) or {by_head}.")


def _with_one_batch_axis(t: Tensor, batch: Sequence[int]) -> Tensor:
    t = reshaped(t, (1,) * (len(batch) + 3 - t.rank) + t.shape)
    if math.prod(t.shape[:-3]) > 1:
        t = broadcast_to(t, (*batch, *t.shape[-3:]))
    return reshaped(t, (math.prod(t.shape[:-3]), *t.shape[-3:]))


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    mask: Tensor | None = None,
    query_positions: Tensor | int | None = None,
    key_positions: Tensor | int | None = None,
    dropout: float = 0.0,
    seed: Tensor | None = None,
) -> Tensor:
    """`softmax(query @ key.T * scale + mask) @ value`, without ever storing the scores.

    Shapes are `(..., heads, positions, features)`, as in PyTorch. With fewer key heads than query
    heads, each serves a run of consecutive query heads. `scale` defaults to `features ** -0.5`.

    With `causal`, a query sees only the keys at or before its position. Positions count from 0,
    or from the int or integer scalar tensor given; a tensor of rank 1 lists them all.
    `mask` broadcasts to `(..., heads, queries, keys)`. It holds bools, true for a key that is
    seen, or floats to add to the scores. A query that sees no key gives zeros.

    `dropout` is the probability that a weight is dropped, and needs a uint32 `seed` of shape `(2,)`
    or `(..., heads, 2)`. With the second, a head's mask depends only on its seed and the positions.
    """
    dropout = as_number("dropout", dropout)
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be at least 0 and less than 1, not {dropout}.")
    if dropout and seed is None:
        raise ValueError("Attention with dropout needs a seed.")
    if not (causal or dropout) and (query_positions is not None or key_positions is not None):
        raise ValueError("Positions matter only to causality and dropout. Pass causal=True.")

    offered: dict[str, Any] = {"mask": mask, "seed": seed if dropout else None}
    starts = []
    for name, positions in (("query_positions", query_positions), ("key_positions", key_positions)):
        if isinstance(positions, int | np.integer):
            starts.append(int(positions))
        else:
            starts.append(0)
            offered[name] = positions
    optional = {name: t for name, t in offered.items() if t is not None}
    inputs = {"query": query, "key": key, "value": value, **optional}
    check_tensors(**inputs)
    try:
        _check(**inputs)
    except ProgramError as cause:
        raise op_error("attention", cause, inputs.values()) from None

    for name in ("query", "key", "value", "mask"):
        if name in inputs:
            inputs[name] = _with_one_batch_axis(inputs[name], query.shape[:-3])
    if "seed" in inputs and inputs["seed"].rank > 1:
        inputs["seed"] = reshaped(inputs["seed"], (*inputs["query"].shape[:2], 2))
    scale = query.shape[-1] ** -0.5 if scale is None else as_number("scale", scale)
    options = Options(scale, bool(causal), dropout, (starts[0], starts[1]), tuple(optional))
    out, _ = add_node(Attention(options), inputs, [None, "attention_logsumexp"]).outputs
    return reshaped(out, (*query.shape[:-1], value.shape[-1]))

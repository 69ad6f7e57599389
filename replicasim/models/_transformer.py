"""The network, with no parallelism in it.

Activations have a row for each token, by position and then by sample. Each of the three kinds of
part is a function of its input and of a dict of its weights and of the step's tables.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

import replicasim as rs
from replicasim import Tensor, ops
from replicasim.models._config import Config, rotary_frequencies
from replicasim.ops._casts import in_dtype

Tensors = Mapping[str, Tensor]
Function = Callable[[Tensor], Tensor]

# The places in a part that draw random numbers.
_ATTENTION_WEIGHTS, _ATTENTION_RESULT, _PART_RESULT = _SITES = range(3)


def unchanged(t: Tensor) -> Tensor:
    return t


def integers(data: object) -> Tensor:
    return rs.constant(data, rs.int32)


def _products(x: Tensor, matrices: Sequence[Tensor]) -> Sequence[Tensor]:
    return [x @ matrix for matrix in matrices]


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return ops.swish(gate) * up


def _flash_attention(q: Tensor, k: Tensor, v: Tensor, p: float, given: Tensors) -> Tensor:
    return ops.attention(q, k, v, causal=True, dropout=p, seed=given.get("seeds"))


def plain_attention(q: Tensor, k: Tensor, v: Tensor, p: float, given: Tensors) -> Tensor:
    """Attention that stores its matrix of weights."""
    batch, kv_heads, seq, size = k.shape
    grouped = q.reshape((batch, kv_heads, -1, seq, size)) * size**-0.5
    scores = grouped @ k.transpose((0, 1, 3, 2))[:, :, None] + given["future"]
    weights = ops.softmax(scores, axis=-1)
    if p:
        weights = ops.dropout(weights, given["seeds"].reshape((batch, kv_heads, -1, 2)), p)
    return (weights @ v[:, :, None]).reshape(q.shape)


@dataclass(frozen=True)
class Transformer:
    """The network on `batch` sequences of `seq` tokens. A plan replaces the later fields."""

    config: Config
    batch: int
    seq: int
    dtype: rs.dtype
    capacity_factor: float | None = None

    # A table's rows at some tokens.
    look_up: Callable[[Tensor, Tensor], Tensor] = ops.gather
    # The products that lead into attention, the MLP or the vocabulary, and the one that leads out.
    widen: Callable[[Tensor, Sequence[Tensor]], Sequence[Tensor]] = _products
    narrow: Callable[[Tensor, Tensor], Tensor] = ops.matmul
    # Causal attention on (batch, heads, seq, head size), given a dropout rate, seeds and a mask.
    attend: Callable[[Tensor, Tensor, Tensor, float, Tensors], Tensor] = _flash_attention
    needs_mask: bool = False
    swiglu: Callable[[Tensor, Tensor], Tensor] = _swiglu
    # Runs the experts on the rows that were sent to each.
    at_experts: Callable[[Function, Tensor], Tensor] = lambda experts, rows: experts(rows)
    # Of all positions, those that are read. Of those, the ones with rows between the blocks.
    read_positions: Function = unchanged
    held_positions: Function = unchanged
    # Of all heads, those that attend here.
    own_heads: Function = unchanged

    def tables(self) -> dict[str, Tensor]:
        """What is the same for every layer and every micro-batch."""
        every = integers(np.arange(self.seq))
        read = self.read_positions(every)
        tables = {"read": read}
        if self.config.family == "gpt" or self.config.has_dropout:
            tables["held"] = self.held_positions(read)
        if self.config.attention_dropout:
            tables["heads"] = self.own_heads(integers(np.arange(self.config.heads)))
        if self.needs_mask:
            hidden, seen = (rs.constant(value, self.dtype) for value in (-np.inf, 0))
            tables["future"] = ops.where(ops.less(every[:, None], every), hidden, seen)
        if self.config.family == "llama":
            size, frequencies = self.config.head_size, rotary_frequencies(self.config)
            tables["cos"], tables["sin"] = ops.rotary_tables(read, size, frequencies=frequencies)
        return {name: ops.identity(t, name) for name, t in tables.items()}

    def embedding(self, tokens: Tensor, given: Tensors) -> Tensor:
        x = self.look_up(given["tokens"], tokens)
        if self.config.family == "gpt":
            positions = ops.gather(given["positions"], given["held"])
            x = x.reshape((-1, self.batch, self.config.hidden)) + positions[:, None]
            x = x.reshape((-1, self.config.hidden))
        return self._dropout(x, self.config.embedding_dropout, given, _PART_RESULT)

    def layer(self, x: Tensor, given: Tensors) -> Tensor:
        mixed = self._attention(self._norm(x, given, "attention_norm"), given)
        x = x + self._dropout(mixed, self.config.dropout, given, _ATTENTION_RESULT)
        feed_forward = self._mixture if self.config.experts else self._mlp
        fed = feed_forward(self._norm(x, given, "mlp_norm"), given)
        return x + self._dropout(fed, self.config.dropout, given, _PART_RESULT)

    def head(self, x: Tensor, given: Tensors) -> Tensor:
        """The logits."""
        return self.widen(self._norm(x, given, "norm"), [given["tokens"].T])[0]

    def _norm(self, x: Tensor, given: Tensors, name: str) -> Tensor:
        weight, epsilon = given[f"{name}.weight"], self.config.norm_epsilon
        if self.config.family == "gpt":
            return ops.layer_norm(x, weight, given[f"{name}.bias"], epsilon)
        return ops.rms_norm(x, weight, epsilon)

    def _widened(self, x: Tensor, given: Tensors, *names: str) -> list[Tensor]:
        products = self.widen(x, [given[f"{name}.weight"] for name in names])
        return [self._biased(y, given, name) for y, name in zip(products, names, strict=True)]

    def _narrowed(self, x: Tensor, given: Tensors, name: str) -> Tensor:
        return self._biased(self.narrow(x, given[f"{name}.weight"]), given, name)

    def _biased(self, x: Tensor, given: Tensors, name: str) -> Tensor:
        return x + given[f"{name}.bias"] if self.config.family == "gpt" else x

    def _attention(self, x: Tensor, given: Tensors) -> Tensor:
        size, p = self.config.head_size, self.config.attention_dropout
        q, k, v = (
            t.reshape((-1, self.batch, t.shape[1] // size, size)).transpose((1, 2, 0, 3))
            for t in self._widened(x, given, "query", "key", "value")
        )
        if self.config.family == "llama":
            q, k = (ops.rotary_embedding(t, given["cos"], given["sin"]) for t in (q, k))
        extras = {"future": given["future"]} if self.needs_mask else {}
        if p:
            seeds = self._seeds(given, _ATTENTION_WEIGHTS, given["heads"])
            extras["seeds"] = seeds.transpose((1, 0, 2))
        mixed = self.attend(q, k, v, p, extras).transpose((2, 0, 1, 3))
        return self._narrowed(mixed.reshape((-1, q.shape[1] * size)), given, "output")

    def _mlp(self, x: Tensor, given: Tensors) -> Tensor:
        if self.config.family == "gpt":
            (up,) = self._widened(x, given, "up")
            active = ops.geluerf(up) if self.config.exact_gelu else ops.gelu(up)
        else:
            active = self.swiglu(*self._widened(x, given, "gate", "up"))
        return self._narrowed(active, given, "down")

    def _mixture(self, x: Tensor, given: Tensors) -> Tensor:
        experts, k, (rows, hidden) = self.config.experts, self.config.top_k, x.shape
        scores = in_dtype(x @ given["router.weight"], rs.float32)
        best, chosen = ops.topk(scores, k, axis=1, largest=True, sorted=True)
        gates = in_dtype(ops.softmax(best, axis=1), x.dtype)

        share = math.ceil((self.capacity_factor or experts) * k * rows / experts)
        capacity = min(rows, share)
        seats, sources = _seats(chosen, experts, capacity)
        sent = ops.gather(x, sources, zero_OOR=True).reshape((experts, capacity, hidden))
        returned = self.at_experts(lambda rows: self._mlp(rows, given), sent)
        results = ops.gather(returned.reshape((-1, hidden)), seats, zero_OOR=True)
        return ops.sum(results * gates[:, :, None], axis=1)

    def _dropout(self, x: Tensor, p: float, given: Tensors, site: int) -> Tensor:
        if not p:
            return x
        return ops.dropout(x, self._seeds(given, site, given["held"]).reshape((-1, 2)), p)

    def _seeds(self, given: Tensors, site: int, indices: Tensor) -> Tensor:
        """A seed for each position or head, and each sample: the same wherever they are held."""
        stride = max(self.seq, self.config.heads)
        streams = ops.cast((given["depth"] * len(_SITES) + site) * stride + indices, rs.uint32)
        shape = (indices.nelms, self.batch)
        words = [ops.broadcast_to(t, shape) for t in (given["samples"], streams[:, None])]
        return ops.stack(words, axis=-1)


def _seats(chosen: Tensor, experts: int, capacity: int) -> tuple[Tensor, Tensor]:
    """The seat that each row gets at each chosen expert, and the row in each seat.

    Earlier rows come first. A row that finds no seat, and an empty seat, get an index out of range.
    """
    (rows, k), total = chosen.shape, experts * capacity
    wanted = chosen.flatten()
    asks = ops.cast(ops.equal(wanted[:, None], integers(np.arange(experts))), rs.int32)
    place = ops.sum(ops.cumsum(asks, 0) * asks, axis=1) - 1
    seats = ops.where(
        ops.less(place, integers(capacity)), wanted * capacity + place, integers(total)
    )
    empty = ops.broadcast_to(integers(rows), (total + 1,))
    sources = ops.scatter(empty, seats, integers(np.arange(rows).repeat(k)))
    return seats.reshape((rows, k)), sources[:total]

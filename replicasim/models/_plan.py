"""How a step is divided among the replicas."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import replicasim as rs
from replicasim._support.choices import check_choice
from replicasim.models._config import Config
from replicasim.models._errors import PlanError, check_counts, check_positive
from replicasim.models._rows import cells_of

DTYPES = {"fp32": rs.float32, "bf16": rs.bfloat16, "fp16": rs.float16}
_SIZES = ("global_batch", "micro_batch", "tp", "pp", "virtual_stages", "cp", "dp")
_CHOICES = {
    "recompute": ("none", "selective", "full"),
    "attention": ("flash", "plain"),
    "dtype": tuple(DTYPES),
    "kernels": ("eager", "fused", "compiled"),
}
_VALUES: dict[str, Collection[object]] = {
    **_CHOICES,
    **dict.fromkeys(("sequence_parallel", "fused_loss"), (False, True)),
    "zero": range(4),
    "reduce_dtype": (None, *DTYPES),
}


def check_value(name: str, value: Any) -> None:
    """Raise `PlanError` if no plan can have this value in this field."""
    if name in _VALUES:
        check_choice(name, value, _VALUES[name], PlanError)
    elif name != "capacity_factor":
        check_counts(PlanError, 1, **{name: value})
    elif value is not None:
        check_positive(PlanError, capacity_factor=value)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The sizes of each kind of parallelism, and the other choices that leave the model as it is.

    `tp`, `cp`, `dp` and `pp` multiply to the replica count, and vary with the replica's number
    in that order, fastest first. `ep` replicas of each `cp * dp` divide the experts among them.
    """

    global_batch: int = 1
    micro_batch: int = 1
    tp: int = 1
    pp: int = 1
    virtual_stages: int = 1
    cp: int = 1
    dp: int = 1
    # What is sharded over `cp * dp`: 1 optimiser state, 2 gradients too, 3 weights too.
    zero: int = 0
    sequence_parallel: bool = False
    recompute: str = "none"
    attention: str = "flash"
    dtype: str = "fp32"
    # "fused" saves activations as Megatron does, and the other two as torchtitan does.
    kernels: str = "eager"
    ep: int = 1
    # Room at each expert, as a multiple of an even share. None has room for every token.
    capacity_factor: float | None = None
    # The dtype in which gradients are summed over replicas. None is fp16 for fp16, else fp32.
    reduce_dtype: str | None = None
    # Two kernels take the loss and its gradient straight from the logits, with no float32 copy.
    fused_loss: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check_value(name, value)
        self._divides("dp micro_batch", "global_batch", self.global_batch)
        self._divides("ep", "cp x dp", self.cp * self.dp)
        if self.virtual_stages > 1:
            if self.pp == 1:
                raise PlanError(f"virtual_stages ({self.virtual_stages}) needs pp of 2 or more.")
            what = "the number of micro-batches"
            self._divides("pp", what, self.micro_batches, ", as virtual stages need")

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> Plan:
        """From a table's row, with the columns from `global_batch` to `kernels`, and perhaps `ep`.

        Cells may be text. An empty one leaves the default.
        """
        cells, names = cells_of(row), (*_SIZES, *_CHOICES, "ep", "zero", "sequence_parallel")
        return cls(**{name: cells[name] for name in names if name in cells})

    @property
    def replicas(self) -> int:
        """The number of replicas that the plan takes."""
        return self.tp * self.cp * self.dp * self.pp

    @property
    def micro_batches(self) -> int:
        """The number of micro-batches that each replica takes in a step."""
        return self.global_batch // (self.dp * self.micro_batch)

    def check(self, config: Config, seq: int) -> None:
        """Raise `PlanError` unless the plan fits this model, on sequences of `seq` tokens."""
        check_counts(PlanError, 1, seq=seq)
        if seq > config.positions:
            raise PlanError(f"seq ({seq}) exceeds the model's {config.positions} positions.")
        self._divides("tp cp", "heads", config.heads)
        self._divides("tp", "kv_heads", config.kv_heads)
        self._divides("tp", "ffn", config.ffn)
        self._divides("tp cp" if self.sequence_parallel else "cp", "seq", seq)
        if self.ep > 1 and not config.experts:
            raise PlanError(f"ep ({self.ep}) needs a model with experts.")
        self._divides("ep", "experts", config.experts)
        if self.pp * self.virtual_stages > config.layers:
            stages = self._product("pp virtual_stages")
            raise PlanError(f"{stages} is more than layers ({config.layers}).")

    def _product(self, names: str) -> str:
        """Such as "tp x cp (2 x 4 = 8)", without the factors that are 1."""
        sizes = {name: size for name in names.split() if (size := getattr(self, name)) > 1}
        total = f" = {math.prod(sizes.values())}" if len(sizes) > 1 else ""
        return f"{' x '.join(sizes)} ({' x '.join(map(str, sizes.values()))}{total})"

    def _divides(self, names: str, what: str, number: int, why: str = "") -> None:
        if number % math.prod(getattr(self, name) for name in names.split()):
            raise PlanError(f"{self._product(names)} does not divide {what} ({number}){why}.")


def layers_in_chunks(layers: int, chunks: int) -> list[int]:
    even, spare = divmod(layers, chunks)
    # The middle takes the spare layers, since the ends hold the embedding and the head.
    first = (chunks - spare) // 2
    return [even + (first <= chunk < first + spare) for chunk in range(chunks)]


class Mesh:
    """A plan for one model, with the groupings and sizes that follow from it."""

    def __init__(self, config: Config, plan: Plan, seq: int) -> None:
        plan.check(config, seq)
        self.config, self.plan, self.seq = config, plan, seq
        self.ir = rs.Ir(replication=plan.replicas)
        tp, sharers, grouping = plan.tp, plan.cp * plan.dp, self.ir.replica_grouping
        self.tensor = grouping(1, tp)
        self.context = grouping(tp, plan.cp)
        self.pipeline = grouping(tp * sharers, plan.pp)
        self.expert = grouping(tp, plan.ep)
        # Replicas that hold the same weights, or the same experts, and see different tokens.
        self.data = grouping(tp, sharers)
        self.expert_data = grouping(tp * plan.ep, sharers // plan.ep)

        self.dtype = DTYPES[plan.dtype]
        reduce_dtype = plan.reduce_dtype or ("fp16" if plan.dtype == "fp16" else "fp32")
        self.reduce_dtype = DTYPES[reduce_dtype]
        self.splits_sequence = bool(plan.sequence_parallel) and tp > 1
        self.follows_megatron = plan.kernels == "fused"
        rows = plan.micro_batch * seq // plan.cp // (tp if self.splits_sequence else 1)
        # What passes from layer to layer: a row for each token, by position and then by sample.
        self.activation = rs.TensorSpec((rows, config.hidden), self.dtype)

    def chunks(self, stage: int) -> list[list[str]]:
        """The parts of the model in each of a pipeline stage's virtual stages."""
        sizes = layers_in_chunks(self.config.layers, self.plan.pp * self.plan.virtual_stages)
        bounds = pairwise(accumulate(sizes, initial=0))
        chunks = [[f"layers.{layer}" for layer in range(*bound)] for bound in bounds]
        chunks[0].insert(0, "embedding")
        chunks[-1].append("head")
        return chunks[stage :: self.plan.pp]

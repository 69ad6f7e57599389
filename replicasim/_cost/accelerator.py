"""A cluster of accelerators: its published figures, and the constants fitted to measurements."""

import tomllib
from functools import cache
from importlib.resources import files
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from replicasim import dtypes
from replicasim._cost.fields import Amount, Count, Flag, Fraction, Rate, Section, Text

VERSION = 2
# Each measured rate, and the peak that it is a part of.
MEASURED_PEAKS = {"measured_bf16_flops": "half_flops", "measured_fp8_flops": "fp8_flops"}
# The fastest product's share of the peak where none was measured. It is the H100's.
_USUAL_BEST = 0.8
_WORDS = ("base", "name", "architecture", "checked_against", "credit", "notes")

NodeLinks = Annotated[
    Literal["switch", "reducing switch", "mesh"],
    Meta(description='"switch", "reducing switch" or "mesh"'),
]


class Accelerator(Section, frozen=True, kw_only=True):
    """docs/machines.md explains each field. The constants' defaults are where a fit starts."""

    base: Text = ""
    name: Text = "accelerator"
    architecture: Text = ""
    checked_against: Text = ""
    credit: Text = ""
    notes: Text = ""

    # A rate of 0 means that the device has none, or that none was measured.
    fp32_flops: Rate
    tf32_flops: Amount = 0
    half_flops: Rate
    fp8_flops: Amount = 0
    measured_bf16_flops: Amount = 0
    measured_fp8_flops: Amount = 0
    use_tf32: Flag = False
    multiprocessors: Count = 1
    memory_bytes: Count
    memory_bytes_per_s: Rate
    # What the driver, the libraries and NCCL's buffers take before the program starts.
    runtime_bytes: Amount = 2.5 * 2**30
    devices_per_node: Count
    node_links: NodeLinks = "switch"
    intra_node_bytes_per_s: Rate
    inter_node_bytes_per_s: Rate
    # By default, sixteen lanes of PCIe 4.
    host_bytes_per_s: Rate = 32e9

    # Shares of the fastest measured product that long kernels sustain.
    matmul_efficiency: Fraction = 0.9
    attention_efficiency: Fraction = 0.6
    # Starting and ending a tile of a product takes as long as this many more terms of its sums.
    tile_overhead_terms: Amount = 128
    # The share of the memory's rate that kernels reach.
    memory_efficiency: Fraction = 0.8
    launch_seconds: Amount = 4e-6
    # What compute loses for each second that a collective's kernel runs beside it.
    overlap_slowdown: Amount = 0.15
    # What the allocator loses to fragmentation, as a share of what it hands out.
    allocator_overhead: Amount = 0.05

    collective_launch_seconds: Amount = 8e-6
    # Latencies under the low-latency protocol. A call that leaves its node pays the first once.
    network_start_seconds: Amount = 3e-5
    intra_node_hop_seconds: Amount = 1e-6
    inter_node_hop_seconds: Amount = 5e-6
    # How many times longer they are under the bulk protocol.
    bulk_latency_factor: Amount = 5
    # Shares of a link's rate under the bulk protocol, and of that under the low-latency protocol.
    intra_node_efficiency: Fraction = 0.75
    inter_node_efficiency: Fraction = 0.9
    switch_reduction_efficiency: Fraction = 0.6
    low_latency_rate_share: Fraction = 0.5

    @property
    def validated(self) -> bool:
        return bool(self.checked_against)

    @property
    def label(self) -> str:
        """Its name in a heading, where no reader can miss that it is unvalidated."""
        return self.name if self.validated else f"{self.name} (unvalidated)"

    @property
    def usable_memory_bytes(self) -> int:
        return max(0, round(self.memory_bytes - self.runtime_bytes))

    def reserved_bytes(self, claimed: float) -> int:
        """What a caching allocator holds when the peaks of its pools add up to so many bytes."""
        return round(claimed * (1 + self.allocator_overhead))

    def fits(self, claimed: float) -> bool:
        return self.reserved_bytes(claimed) <= self.usable_memory_bytes

    def peak_flops(self, dtype: dtypes.dtype) -> float:
        if dtype._is_float8:
            return self.fp8_flops or self.half_flops
        if dtype._is_half:
            return self.half_flops
        if dtype is dtypes.float32:
            return self.tf32_flops if self.use_tf32 and self.tf32_flops else self.fp32_flops
        # Data-centre GPUs do float64 at half the rate of float32.
        return self.fp32_flops / 2

    def best_flops(self, dtype: dtypes.dtype) -> float:
        """The rate of the fastest matrix product."""
        if dtype._is_float8 and self.measured_fp8_flops:
            return self.measured_fp8_flops
        share = self.measured_bf16_flops / self.half_flops or _USUAL_BEST
        return share * self.peak_flops(dtype)

    def as_json(self) -> dict[str, Any]:
        return {"version": VERSION} | dict(msgspec.to_builtins(self))

    def assumptions(self) -> list[str]:
        """What a reader of an estimate must be told about the machine."""
        base = built_in().get(self.base, self)
        figures = (name for name in self.__struct_fields__ if name not in _WORDS)
        changed = [name for name in figures if getattr(self, name) != getattr(base, name)]
        standing = (
            f"The model of {base.name} was checked against others' measurements of "
            f"{self.checked_against}."
            if self.validated
            else f"The model of {base.name} is unvalidated: no measurement stands behind it."
        )
        return [
            f"{standing} {self.notes}".strip(),
            *[f"These figures were changed from {base.name}: {', '.join(changed)}."]
            * bool(changed),
            f"A device peaks at {self.half_flops / 1e12:,.0f} TFLOP/s in half precision, and reads "
            f"its memory at {self.memory_bytes_per_s / 1e9:,.0f} GB/s.",
            f"Replicas fill nodes in order, {self.devices_per_node:,} to a node. A device sends "
            f"{self.intra_node_bytes_per_s / 1e9:,.4g} GB/s inside its node and "
            f"{self.inter_node_bytes_per_s / 1e9:,.4g} GB/s to other nodes, with no congestion.",
        ]


def _data(name: str) -> str:
    return (files(__package__) / name).read_text(encoding="utf-8")


class Constants(Section, frozen=True):
    """Fitted values of an accelerator's fields. An architecture's own replace the shared ones."""

    shared: dict[str, float] = msgspec.field(default_factory=dict)
    architectures: dict[str, dict[str, float]] = msgspec.field(default_factory=dict)

    def of(self, architecture: str) -> dict[str, float]:
        return self.shared | self.architectures.get(architecture, {})


def fitted_constants(architecture: str = "") -> dict[str, float]:
    return msgspec.json.decode(_data("fitted.json"), type=Constants).of(architecture)


@cache
def built_in() -> dict[str, Accelerator]:
    return {
        name: msgspec.convert(
            fitted_constants(figures["architecture"]) | figures | {"base": name, "name": name},
            Accelerator,
        )
        for name, figures in tomllib.loads(_data("devices.toml")).items()
    }

"""A row of training_runs.csv as a compiled program of the built-in transformer, on a machine."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from benchmarks.published import DATA
from benchmarks.published.table import Row, TableError, read
from replicasim import models
from replicasim._cost.accelerator import VERSION, Accelerator
from replicasim._cost.machine import parse
from replicasim._cost.simulation import Simulation
from replicasim._passes.pipeline import compile_steps

RUNS = DATA / "training_runs.csv"
_SHAPE = ("layers", "hidden", "heads", "kv_heads", "ffn", "vocab", "seq")
_SIZES = ("global_batch", "micro_batch", "tp", "pp", "virtual_stages", "cp", "dp", "zero")
_CHOICES = ("recompute", "attention", "dtype", "kernels")
_COLUMNS = ("id", "device", "family", *_SHAPE, *_SIZES, "sequence_parallel", *_CHOICES)
_MEGATRON_DROPOUT = dict.fromkeys(("dropout", "embedding_dropout", "attention_dropout"), 0.1)
# MPT's attention kernel is of FlashAttention's first generation, whose speed the second doubled.
_FIRST_FLASH_SHARE = 0.5


class Prediction(NamedTuple):
    step_seconds: float
    peak_memory_bytes: int


def read_runs(path: Path = RUNS) -> list[Row]:
    return read(path, _COLUMNS)


def machine_of(row: Row) -> Accelerator:
    """The row's device, with the node and the network that the row gives."""
    figures = {name: row.number(name) for name in ("devices_per_node", "inter_node_bytes_per_s")}
    document = {"version": VERSION, "base": row.text("device") or None}
    document |= {name: figure for name, figure in figures.items() if figure is not None}
    machine = parse(json.dumps(document).encode())
    assert isinstance(machine, Accelerator)
    return machine


def _is_mpt(row: Row) -> bool:
    """For what no column says, a GPT gets Megatron's defaults if it is fused, and else MPT's."""
    return row.word("family") == "gpt" and row.word("kernels") != "fused"


def training_of(row: Row) -> models.Training:
    cells: dict[str, Any] = {name: row.word(name) for name in ("family", *_CHOICES)}
    cells |= {name: row.count(name) for name in (*_SHAPE, *_SIZES, "sequence_parallel")}
    if empty := [name for name in (*_SHAPE, "global_batch", "micro_batch") if cells[name] is None]:
        raise TableError(f"{empty[0]} is empty.")
    config, plan = models.Config.from_row(cells), models.Plan.from_row(cells)
    if row.count("devices") not in (None, plan.replicas):
        raise TableError(f"tp x pp x cp x dp is {plan.replicas}, not {row.count('devices')}.")
    if _is_mpt(row):
        plan = replace(plan, fused_loss=True, reduce_dtype=plan.dtype)
    elif config.family == "gpt":
        config = replace(config, **_MEGATRON_DROPOUT)
    return models.Training(models.Model.random(config), plan, cells["seq"])


def _overlap(row: Row) -> str:
    """Megatron hides some tensor-parallel traffic, and FSDP hides its own unless told not to."""
    stated = row.count("overlap")
    hides_data = row.count("zero") == 3 if stated is None else stated
    if row.word("kernels") == "fused":
        return "all" if hides_data else "model"
    return "data" if hides_data else "none"


@dataclass(frozen=True)
class Run:
    """A row that was compiled once, and can be priced with any constants."""

    row: Row
    machine: Accelerator
    simulation: Simulation

    @classmethod
    def compile(cls, row: Row) -> "Run":
        if row.word("memory_kind") not in ("", "allocated", "reserved"):
            kind = row.text("memory_kind")
            raise TableError(f"memory_kind must be allocated or reserved, not {kind!r}.")
        machine, training = machine_of(row), training_of(row)
        program = compile_steps(training.ir, training.options)
        return cls(row, machine, Simulation(program, row.word("kernels") or "eager", _overlap(row)))

    def step_seconds(self, machine: Accelerator) -> float:
        if _is_mpt(self.row):
            share = machine.attention_efficiency * _FIRST_FLASH_SHARE
            machine = msgspec.structs.replace(machine, attention_efficiency=share)
        return self.simulation.run(machine).step_seconds

    def peak_memory_bytes(self, machine: Accelerator) -> int:
        reserves = self.row.word("memory_kind") == "reserved"
        return self.reserved_bytes(machine) if reserves else self.simulation.memory.total

    def reserved_bytes(self, machine: Accelerator) -> int:
        return machine.reserved_bytes(self.simulation.memory.claimed)

    def predict(self) -> Prediction:
        return Prediction(self.step_seconds(self.machine), self.peak_memory_bytes(self.machine))

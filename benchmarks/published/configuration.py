"""A row's configuration as a model, a plan and a machine, with what no column says filled in."""

import json
import math
import re
from dataclasses import replace
from typing import Any

from benchmarks.published.table import Row, TableError
from replicasim import models
from replicasim._cost.accelerator import VERSION, Accelerator, built_in
from replicasim._cost.machine import parse

_NEEDED = ("device", "family", "layers", "hidden", "heads", "vocab", "seq", "global_batch")
_COUNTS = (*_NEEDED[2:], "kv_heads", "ffn", "micro_batch", "tp", "pp", "virtual_stages", "cp")
_COUNTS += ("dp", "zero", "sequence_parallel")
_WORDS = ("family", "recompute", "attention", "dtype", "kernels")
COLUMNS = ("id", "device", *_COUNTS, *_WORDS)
_SPELLINGS = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "float32": "fp32",
    "float8": "fp8",
    "torch.compile": "compiled",
}
# The built-in devices are the SXM parts, so their names may say so.
_DEVICE_FILLER = re.compile(r"nvidia|amd|sxm\d?|[\s_-]")
_MEGATRON_DROPOUT = dict.fromkeys(("dropout", "embedding_dropout", "attention_dropout"), 0.1)


def machine_of(row: Row) -> Accelerator:
    """The row's device, with the node and the network that the row gives."""
    names = {_DEVICE_FILLER.sub("", name): name for name in built_in()} | {"h10080gb": "h100"}
    base = names.get(_DEVICE_FILLER.sub("", row.word("device")), row.text("device"))
    figures = {name: row.number(name) for name in ("devices_per_node", "inter_node_bytes_per_s")}
    document = {"version": VERSION, "base": base or None}
    document |= {name: figure for name, figure in figures.items() if figure}
    machine = parse(json.dumps(document).encode())
    assert isinstance(machine, Accelerator)
    return machine


class Configuration:
    """`remarks` name each place in which the prediction departs from the row, or adds to it."""

    def __init__(self, row: Row) -> None:
        self.remarks: list[str] = []
        cells = self._filled(row)
        self.machine, self.seq = machine_of(row), cells["seq"]
        self.in_float8 = cells["dtype"] == "fp8"
        if self.in_float8:
            if not self.machine.fp8_flops:
                raise TableError(f"{self.machine.name} has no float8 products.")
            cells["dtype"] = "bf16"
            self.remarks.append("float8 is unvalidated: no run in the fit has it.")
        if row.word("memory_kind") not in ("", "allocated", "reserved"):
            kind = row.text("memory_kind")
            raise TableError(f"memory_kind must be allocated or reserved, not {kind!r}.")
        self.counts_reserved = row.word("memory_kind") == "reserved"

        self.plan = plan = models.Plan.from_row(cells)
        if row.count("devices") not in (None, plan.replicas):
            raise TableError(f"tp x pp x cp x dp is {plan.replicas}, not {row.count('devices')}.")
        self.config = self._divisible(models.Config.from_row(cells))
        # No column names the framework, so a GPT's kernels stand for it.
        self.follows_mpt = (self.config.family, plan.kernels) == ("gpt", "eager")
        if self.follows_mpt:
            self.plan = replace(plan, fused_loss=True, reduce_dtype=plan.dtype)
        elif (self.config.family, plan.kernels) == ("gpt", "fused"):
            self.config = replace(self.config, **_MEGATRON_DROPOUT)

        # Megatron hides some tensor-parallel traffic, and FSDP hides its own unless told not to.
        hides_data = plan.zero == 3 if row.count("overlap") is None else row.count("overlap")
        if plan.kernels == "fused":
            self.overlap = "all" if hides_data else "model"
        else:
            self.overlap = "data" if hides_data else "none"

    def training(self) -> models.Training:
        return models.Training(models.Model.random(self.config), self.plan, self.seq)

    def _filled(self, row: Row) -> dict[str, Any]:
        if empty := [name for name in _NEEDED if not row.word(name)]:
            raise TableError(f"{empty[0]} is empty.")
        cells: dict[str, Any] = {n: _SPELLINGS.get(row.word(n), row.word(n)) for n in _WORDS}
        cells |= {name: row.count(name) for name in _COUNTS}
        if cells["ffn"] is None and cells["family"] != "gpt":
            raise TableError("ffn is empty, and only a gpt's follows from hidden.")
        others = math.prod(cells[name] or 1 for name in ("tp", "pp", "cp"))
        implied = {"kv_heads": cells["heads"], "ffn": 4 * cells["hidden"]}
        implied["dp"] = max(1, (row.count("devices") or 0) // others)
        guessed = {"micro_batch": 1, "dtype": "bf16"}
        for name, value in (implied | guessed).items():
            if cells[name] in (None, ""):
                cells[name] = value
                self.remarks += [f"{name} is empty, and taken as {value}."] * (name in guessed)
        return cells

    def _divisible(self, config: models.Config) -> models.Config:
        """A model that the plan divides, whose devices each do what the row's fullest one does."""
        tp, cp = self.plan.tp, self.plan.cp
        heads, ffn = (tp * math.ceil(size / tp) for size in (config.heads, config.ffn))
        # A device holds a copy of each head of keys and values that its queries read.
        kv_heads = next(
            n for n in range(tp, heads + 1, tp) if n >= config.kv_heads and not heads % n
        )
        # A ring needs no heads to divide. More and narrower ones have its flops and its bytes.
        cuts = cp // math.gcd(heads // tp, cp)
        if config.head_size % cuts or (cuts > 1 and self.plan.attention == "plain"):
            return config
        sizes = {"heads": heads * cuts, "kv_heads": kv_heads * cuts, "ffn": ffn}
        sizes["head_size"] = config.head_size // cuts
        if changed := [f"{k} as {n}" for k, n in sizes.items() if n != getattr(config, k)]:
            self.remarks.append(f"So that the plan divides them, it takes {', '.join(changed)}.")
        return replace(config, **sizes)

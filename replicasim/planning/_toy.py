"""The command that tests a plan on real ranks, with every size as small as its kind allows."""

import os
import shlex
from dataclasses import replace
from typing import Any

from replicasim._support.source import EXAMPLES
from replicasim.models import Config, Plan

SCRIPT = os.path.join(EXAMPLES, "transformer.py")


def toy_plan(plan: Plan) -> Plan:
    """The same kinds of parallelism, each over two replicas, and the same other choices."""
    names = ("tp", "cp", "pp", "dp", "ep", "virtual_stages", "micro_batch")
    sizes: dict[str, Any] = {name: min(getattr(plan, name), 2) for name in names}
    # Enough to fill the pipeline, and to reach its steady state.
    micro_batches = min(plan.micro_batches, 2 * sizes["pp"])
    if sizes["virtual_stages"] > 1:
        micro_batches -= micro_batches % sizes["pp"]
    return replace(
        plan,
        **sizes,
        global_batch=sizes["dp"] * sizes["micro_batch"] * micro_batches,
        # Which tokens a full expert drops depends on the plan, so one replica would differ.
        capacity_factor=None,
        # A plan takes 1 for True, but the script's switches take no value.
        sequence_parallel=bool(plan.sequence_parallel),
        fused_loss=bool(plan.fused_loss),
    )


def toy_command(config: Config, plan: Plan) -> str:
    toy, default = toy_plan(plan), Plan()
    kv_heads = 2 if config.kv_heads < config.heads else 4
    flags = {
        "family": config.family,
        "layers": max(2, toy.pp * toy.virtual_stages),
        "kv_heads": kv_heads,
        **({"experts": 4} if config.experts else {}),
        **({"dropout": 0.1} if config.has_dropout else {}),
        **({} if config.tied == (config.family == "gpt") else {_tying(config): True}),
        "global_batch": toy.global_batch,
        # The script gives the replicas that are left over to data parallelism.
        **{k: v for k, v in vars(toy).items() if v != getattr(default, k) and k != "dp"},
    }
    words = ["replicasim", "compare", "-n", str(toy.replicas), SCRIPT]
    for name, value in flags.items():
        words += ["--" + name.replace("_", "-"), *([] if value is True else [str(value)])]
    return shlex.join(words)


def _tying(config: Config) -> str:
    return "tied" if config.tied else "no_tied"

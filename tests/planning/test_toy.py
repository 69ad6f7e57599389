import shlex
import sys

import pytest

from replicasim import models
from replicasim.planning._toy import SCRIPT, toy_command, toy_plan
from tests.processes import cli

LLAMA = models.Config(family="llama", layers=80, hidden=512, heads=64, kv_heads=8, vocab=99)
GPT = models.Config(family="gpt", layers=8, hidden=96, heads=12, vocab=9, dropout=0.1, tied=False)
MIXTURE = models.Config(family="llama", layers=4, hidden=64, heads=8, vocab=9, experts=8, tied=True)
CASES = [
    (LLAMA, {"tp": 8, "cp": 2, "pp": 8, "dp": 4, "virtual_stages": 5, "sequence_parallel": True}),
    (LLAMA, {"dp": 64, "micro_batch": 3, "zero": 3, "recompute": "selective", "fused_loss": True}),
    (GPT, {"tp": 3, "pp": 3, "attention": "plain", "dtype": "fp16", "reduce_dtype": "fp32"}),
    (GPT, {"pp": 3, "dp": 64, "virtual_stages": 2}),
    (GPT, {"tp": 2, "sequence_parallel": 1, "fused_loss": 1}),
    (MIXTURE, {"cp": 4, "ep": 4, "capacity_factor": 1.0, "kernels": "compiled"}),
]


@pytest.mark.parametrize(("config", "choices"), CASES)
def test_the_script_builds_the_plan_that_the_command_stands_for(config, choices, monkeypatch):
    plan = models.Plan(global_batch=192, **choices)
    toy = toy_plan(plan)
    for name in ("tp", "cp", "pp", "dp", "ep", "virtual_stages", "micro_batch"):
        assert getattr(toy, name) == min(getattr(plan, name), 2)

    _, _, _, count, *sys_argv = shlex.split(toy_command(config, plan))
    built = []

    def note(model, plan, seq):
        plan.check(model.config, seq)
        built.extend([model.config, plan])
        raise SystemExit

    monkeypatch.setattr(sys, "argv", sys_argv)
    monkeypatch.setattr(models, "Training", note)
    monkeypatch.setattr("replicasim.available_replicas", lambda: int(count))
    with pytest.raises(SystemExit), open(SCRIPT) as script:
        exec(script.read(), {"__name__": "__main__"})

    def kind(c):
        return c.family, c.tied, c.has_dropout, bool(c.experts), c.kv_heads < c.heads

    assert built[1] == toy
    assert kind(built[0]) == kind(config)


def test_the_command_passes_from_any_folder(tmp_path):
    plan = models.Plan(global_batch=64, tp=8, sequence_parallel=True, dtype="bf16", kernels="fused")
    result = cli(*shlex.split(toy_command(LLAMA, plan))[1:], cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr

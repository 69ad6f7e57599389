"""The inspecting commands on scripts for torchrun. Each job serves many cases."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.processes import EXAMPLES, ROOT, cli, write_script

pytestmark = pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")

SCRIPT = Path(__file__).with_name("scripts") / "recorded.py"
RIGHT = "ddp zero uneven_fsdp sequence_parallel fsdp_with_tensor_parallel megatron sharded_by_hand"


def line(comment):
    lines = enumerate(SCRIPT.read_text().splitlines(), 1)
    return next(number for number, text in lines if text.endswith(f"# {comment}"))


def checked(ranks, cases, **env):
    result = cli("check", "-n", ranks, "--json", SCRIPT, *cases.split(), env=env)
    assert result.returncode in (0, 1), result.stderr
    findings = json.loads(result.stdout)["findings"]
    assert result.returncode == any(f["is_fault"] for f in findings)
    assert all(f["file"] == str(SCRIPT) for f in findings)
    return {(f["code"], f["line"]): f for f in findings}


def test_right_scripts_check_clean():
    assert checked(4, f"{RIGHT} other_calls declared_split") == {}


def test_clipping_before_the_reduction_in_a_script_that_ends_after_two_steps():
    found = checked(2, "clipped_early fsdp", STEPS="2")
    assert list(found) == [("local-statistic", line("the early clip"))]


@pytest.fixture(scope="module")
def faults():
    llama = "llama" if find_spec("transformers") else "ddp"
    return checked(2, f"{llama} bypass left_out unsummed through_python")


def test_a_forward_pass_that_bypasses_ddp(faults):
    message = faults["diverging-variable", line("the bypass")]["message"]
    assert "bypasses the DDP wrapper" in message and message.count("'bypass.0.") == 6


def test_a_parameter_that_is_left_out_of_an_all_reduce(faults):
    fault = faults["diverging-variable", line("the update without a reduction")]
    assert fault["tensor"] == "left_out.0.down.bias" and "So may" not in fault["message"]
    assert f"recorded.py:{line('by hand')}" in fault["message"]
    assert f"starts at the random state (recorded.py:{line('the data')})" in fault["message"]


def test_a_gradient_that_tensor_parallelism_leaves_unsummed(faults):
    fault = faults["diverging-variable", line("the update")]
    assert fault["tensor"] == "unsummed.norm.weight"
    assert "So may 'unsummed.norm.bias'.\n" in fault["message"]


def test_a_number_that_is_equal_by_chance_proves_nothing(faults):
    assert faults["diverging-variable", line("scaled in Python")]["is_fault"]
    for comment in ("the coincidence", "the decision"):
        assert not faults["python-decision", line(comment)]["is_fault"]


def test_there_are_no_other_findings_and_none_speaks_of_popxl(faults):
    assert len(faults) == 6
    assert not any("ops." in f["message"] or "stream" in f["message"] for f in faults.values())


def test_a_pipeline_checks_clean_beside_marked_steps_and_a_declaration():
    assert list(checked(2, "pipeline marked")) == [("diverging-variable", line("rebound"))]


def test_a_second_sum_is_a_fault_in_an_update_and_a_parameter_that_stayed_equal_is_a_note():
    assert {key: f["is_fault"] for key, f in checked(2, "summed_again equal_so_far").items()} == {
        ("reduced-twice", line("the second sum")): True,
        ("possibly-diverging-variable", line("the noise")): False,
    }


def test_a_compiled_convolutional_model_is_priced_on_accelerators_and_on_cpus(tmp_path):
    script = """
        import torch, torch.distributed
        from torch import nn
        layers = nn.Conv2d(6, 14, 3, 2, groups=2), nn.ConvTranspose2d(14, 10, 2, 2)
        model = torch.compile(nn.Sequential(*layers))
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(4):
            model(torch.ones(5, 6, 9, 9)).sum().backward()
            optimiser.step()
    """
    path, trace = write_script(tmp_path, script), tmp_path / "trace.json"
    result = cli("estimate", "-n", 1, "--machine", "h100", "--trace", trace, path)
    assert result.returncode == 0 and "fused" in result.stdout, result.stderr
    events = json.loads(trace.read_text())["traceEvents"]
    flops = [event["args"]["flops"] for event in events if event["name"].startswith("convolution")]
    first, second = (2 * 14 * 5 * 16 * terms for terms in (3 * 9, 10 * 4))
    # The images need no gradient.
    assert flops == [first, second, 2 * second, first]
    result = cli("estimate", "-n", 1, "--json", path)
    assert json.loads(result.stdout)["estimates"][0]["compute_seconds"] > 0


def test_a_collective_on_one_rank(tmp_path):
    script = """
        import torch, torch.distributed as dist
        dist.init_process_group()
        if dist.get_rank() == 0:
            dist.all_reduce(torch.ones(2))
        dist.barrier()
    """
    result = cli("check", "-n", 2, write_script(tmp_path, script))
    assert result.returncode == 1, result.stderr
    assert result.stdout.startswith("fault: model.py:4: the ranks make calls that do not match.")
    assert "rank 1: model.py:5: barrier" in result.stdout


def test_sparse_gradients_are_refused_rather_than_passed_over(tmp_path):
    script = """
        import torch, torch.distributed
        table = torch.nn.Embedding(8, 2, sparse=True)
        optimiser = torch.optim.SGD(table.parameters(), 0.1)
        for step in range(4):
            table(torch.tensor([step])).sum().backward()
            optimiser.step()
    """
    result = cli("check", "-n", 1, write_script(tmp_path, script))
    assert result.returncode == 2 and "records only dense tensors" in result.stderr


def test_a_script_without_a_step_gets_no_verdict_and_saves_no_fake_weights(tmp_path):
    (checkpoint := tmp_path / "weights.pt").write_text("precious")
    script = f"""
        import torch, torch.distributed
        torch.save(torch.randn(2**20, 2**20), {str(checkpoint)!r})
        assert torch.load({str(checkpoint)!r}).shape == (2**20, 2**20)
    """
    result = cli("estimate", "-n", 8, write_script(tmp_path, script))
    assert result.returncode == 2 and "ended without a training step on rank 0" in result.stderr
    assert checkpoint.read_text() == "precious"


def test_a_pipeline_at_scale_has_a_role_for_each_stage_and_its_calls_could_merge():
    result = cli("schedule", "-n", 64, "--json", SCRIPT, "pipeline", env={"WIDTH": "512"})
    assert result.returncode == 0, result.stderr
    schedule = json.loads(result.stdout)
    assert [role["replicas"] for role in schedule["roles"]] == [[*range(32)], [*range(32, 64)]]
    assert "up.weight" in schedule["roles"][1]["variables"]
    # Four micro-batches go forward and back, and six gradients are averaged.
    assert schedule["before_merging"]["mpi_calls"] == 8 + 6 > schedule["after_merging"]["mpi_calls"]
    products = [step["line"] for step in schedule["steps"] if step["op"] == "mm"]
    assert set(products) == {line("the block")}


def test_fsdp2_llama_is_estimated_like_the_built_in_transformer(tmp_path):
    layers, page = 3, tmp_path / "page.html"
    script = ROOT / "benchmarks" / "llama_fsdp2.py"
    result = cli("report", "-n", 128, "--machine", "h100", "-o", page, script, "--layers", layers)
    assert result.returncode == 0, result.stderr
    text = page.read_text()
    assert "too large to run here" in text and 'id="tensors"' not in text
    sizes = f"--layers {layers} --hidden 4096 --heads 32 --kv-heads 8 --ffn 14336 --vocab 128256"
    plan = "--seq 8192 --global-batch 128 --zero 3 --dtype bf16"
    built_in = [EXAMPLES / "transformer.py", *sizes.split(), *plan.split()]
    result = cli("estimate", "-n", 128, "--machine", "h100", "--json", *built_in)
    wanted = json.loads(result.stdout)["estimates"][0]["step_seconds"]
    found = float(re.search(r"Estimated step</span>\s*<b>≈ ([\d.]+) ms", text)[1]) / 1000
    assert found == pytest.approx(wanted, rel=0.1)
    assert "fused_rms_norm_backward" in text

"""`replicasim run` on scripts for torchrun. Importing PyTorch is slow, so each job does a lot."""

import json
import socket
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from tests.processes import cli, execute, write_script

pytestmark = pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")

SCRIPTS = Path(__file__).with_name("scripts")
TOLERANCES = {
    "ddp": 1e-5,
    "ddp_float16": 1e-2,
    "fsdp_bfloat16": 1e-2,
    "sequence_parallel": 1e-5,
    "fsdp_with_tensor_parallel": 1e-5,
    "pipeline": 1e-5,
    "megatron": 1e-5,
}
if find_spec("transformers"):
    TOLERANCES["llama"] = 1e-5


def losses(result):
    assert result.returncode == 0, result.stderr
    return {row["name"]: row["losses"] for row in map(json.loads, result.stdout.splitlines())}


def test_scripts_for_gpus_give_the_losses_of_torchrun_on_gloo(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    reference = f"""
        import os, runpy
        runpy.run_path({str(SCRIPTS / "training.py")!r}, run_name="__main__")
        # A thread of Gloo's that outlives Python's shutdown can abort the process.
        os._exit(0)
    """
    on_gloo = write_script(tmp_path, reference, "on_gloo.py")
    wanted = losses(execute(*torchrun, *address, on_gloo, "cpu", *TOLERANCES))
    script = f"""
        from runpy import run_path
        run_path({str(SCRIPTS / "training.py")!r}, run_name="__main__")
        run_path({str(SCRIPTS / "stand_ins.py")!r})
    """
    command = "run", "-n", 2, "--torch", "--verify", write_script(tmp_path, script)
    result = cli(*command, "cuda", *TOLERANCES, cwd=tmp_path)
    found = losses(result)
    for name, tolerance in TOLERANCES.items():
        np.testing.assert_allclose(found[name], wanted[name], atol=tolerance, rtol=0, err_msg=name)
    assert result.stderr.count("CPUs stand in") == 1
    assert "--verify compared" in result.stderr


def test_every_call_under_mpirun_with_a_trace_and_a_profile(tmp_path):
    trace, script = tmp_path / "trace.json", SCRIPTS / "calls.py"
    result = cli("run", "--trace", trace, "--profile", script, ranks=3)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("is done") == 3
    assert "Profile of 1 run on 3 replicas" in result.stderr
    events = json.loads(trace.read_text())["traceEvents"]
    line = script.read_text().splitlines().index("dist.broadcast(x := of(rank), 1)") + 1
    wanted = {"source": f"calls.py:{line}", "replicas": "0-2", "bytes": 24}
    assert len({e["tid"] for e in events if e["name"] == "broadcast" and e["args"] == wanted}) == 3


def test_spawned_ranks_that_disagree_end_the_job_with_each_ones_line(tmp_path):
    script = """
        import torch, torch.distributed as dist
        def main(rank, size, shape):
            dist.init_process_group("nccl", rank=rank, world_size=size)
            if rank == 0:
                dist.all_reduce(torch.ones(2, 3))
            else:
                dist.all_reduce(torch.ones(shape))
        for shape in ([2, 3], [3, 2]):
            torch.multiprocessing.spawn(main, (2, shape), torch.cuda.device_count())
    """
    result = cli("run", "-n", 2, write_script(tmp_path, script))
    assert result.returncode == 1
    assert result.stderr.count("do not match") == 1
    assert "rank 0: model.py:5: all_reduce of float32[2, 3] by sum" in result.stderr
    assert "rank 1: model.py:7: all_reduce of float32[3, 2] by sum" in result.stderr


def test_verify_finds_a_forward_pass_that_bypasses_ddp(tmp_path):
    script = """
        import torch
        torch.distributed.init_process_group()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        for forward in (model, model.module):
            forward(torch.ones(2) * torch.distributed.get_rank()).sum().backward()
            optimiser.step()
    """
    result = cli("run", "-n", 2, "--verify", write_script(tmp_path, script))
    assert result.returncode == 1
    assert "model.py:7: parameter 'weight' should be equal" in result.stderr
    assert "after step 2 it has 2 values: rank 0 | rank 1." in result.stderr


def test_an_exception_on_one_rank_ends_the_job(tmp_path):
    script = """
        import torch.distributed as dist
        dist.init_process_group()
        if dist.get_rank() == 0:
            raise ImportError("libcudart.so.12: cannot open shared object file")
        dist.barrier()
    """
    result = cli("run", "-n", 2, write_script(tmp_path, script))
    assert result.returncode == 1
    assert "rank 0 failed" in result.stderr and 'model.py", line 4' in result.stderr
    assert "A CUDA extension or kernel needs a real GPU" in result.stderr

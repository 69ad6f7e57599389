"""What a process imports. Every rank pays for each module, each time that it starts."""

import json
import os
import sys

import pytest

from replicasim._runtime.launch import environment, limits
from replicasim.compat._paths import PATHS
from tests.processes import CLI, execute, mpirun, write_script

# As `sitecustomize`, this runs in every process, ranks included.
REPORTER = """
    import atexit, os, sys

    def report():
        name = os.environ.get("PMI_RANK") or os.environ.get("OMPI_COMM_WORLD_RANK") or "host"
        if "replicasim" in sys.modules:
            with open(os.path.join(os.path.dirname(__file__), name + ".txt"), "w") as file:
                print(*sys.modules, file=file)

    atexit.register(report)
"""
MODEL = """
    import replicasim as rs

    ir = rs.Ir(2)
    with ir.main_graph:
        w = rs.variable([1.0, 2.0])
        rs.ops.scaled_add_(w, rs.ops.collectives.replicated_all_reduce(w - 1), b=-0.1)
    with rs.Session(ir) as session:
        session.run()
"""
NOT_ON_A_HOST = (
    *("scipy", "torch", "ml_dtypes", "llvmlite", "joblib"),
    *("rich", "jinja2", "msgspec", "safetensors", "asyncio"),
    *(f"replicasim.{name}" for name in ("_compare", "_cost", "_torch", "addons", "models")),
    *(f"replicasim.ops._nn.{name}" for name in ("attention", "norms", "pooling")),
)
NOT_ON_A_RANK = (
    *NOT_ON_A_HOST,
    *("psutil", "cloudpickle", "subprocess", "tempfile", "shutil"),
    *("logging", "difflib", "fractions", "json"),
    *(f"replicasim.{name}" for name in ("_passes", "_analysis", "_reports", "transforms")),
    *(f"replicasim.ops.{name}" for name in ("_nn", "_control", "_operators", "var_updates")),
    *(f"replicasim._runtime.launch.{name}" for name in ("pool", "launcher")),
    "replicasim.session",
)


def among(modules, unwanted):
    return [name for name in modules if f"{name}.".startswith(tuple(f"{u}." for u in unwanted))]


@pytest.mark.parametrize("self_started", [True, False])
def test_a_rank_imports_only_what_its_program_needs(tmp_path, self_started):
    write_script(tmp_path, REPORTER, "sitecustomize.py")
    command = [sys.executable] if self_started else [*mpirun(2), *CLI, "run"]
    result = execute(*command, write_script(tmp_path, MODEL), env={"PYTHONPATH": str(tmp_path)})
    assert result.returncode == 0, result.stderr
    host, rank = (
        (tmp_path / f"{name}.txt").read_text().split()
        for name in ("host" if self_started else 0, 1)
    )
    assert "replicasim.ops._math.scaled" in rank and "replicasim._passes.pipeline" in host
    assert among(rank, NOT_ON_A_RANK) == []
    assert among(host, NOT_ON_A_HOST) == []
    assert ("click" in rank) != self_started


def test_the_package_alone_imports_no_op_and_not_even_numpy():
    modules = execute(sys.executable, "-c", "import replicasim, sys; print(*sys.modules)")
    assert "replicasim.ops" in modules.stdout.split()
    assert among(modules.stdout.split(), ["numpy", "replicasim._ir"]) == []


def test_a_module_path_may_be_the_first_thing_imported():
    script = f"""if True:
        import importlib, inspect, json, pickle, sys
        import cloudpickle

        for path, home in {PATHS}.items():
            assert path not in sys.modules
            assert importlib.import_module(path) is sys.modules[home]
        import replicasim as rs
        from replicasim.ops.call import CallSiteInfo
        from replicasim.tensor import *

        assert Tensor is rs.Tensor is rs.tensor.Tensor and "tensor" in dir(rs)
        assert pickle.loads(cloudpickle.dumps((rs, rs.ops))) == (rs, rs.ops)
        found = {{path: eval(path, {{"replicasim": rs}}) for path in {list(PATHS)}}}
        print(json.dumps([path for path in found if not inspect.ismodule(found[path])]))
    """
    result = execute(sys.executable, "-c", script)
    assert result.returncode == 0, result.stderr
    functions = "remote_buffer", "ops.call", "ops.conditional", "ops.conv"
    assert json.loads(result.stdout) == [f"replicasim.{name}" for name in functions]


@pytest.mark.parametrize("chosen", [None, "OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"])
def test_numpy_loads_with_a_ranks_share_of_threads_unless_the_user_chose(monkeypatch, chosen):
    before = {chosen: "3"} if chosen else {}
    monkeypatch.setattr(os, "environ", dict(before))
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(
        environment, "placement", lambda: environment.Placement("MPICH", 0, 32, 0, 8)
    )
    with limits.few_blas_threads():
        assert os.environ == (before or {"OPENBLAS_NUM_THREADS": "8"})
    assert os.environ == before

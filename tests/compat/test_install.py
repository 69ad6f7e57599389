"""Each test starts a process, since what matters is what a fresh one finds."""

import sys

import pytest

from tests.processes import execute, mpirun, write_script

INSTALL = "import replicasim; replicasim.compat.install()\n"


def run(tmp_path, script, launcher=()):
    result = execute(*launcher, sys.executable, write_script(tmp_path, script), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_importing_installs_nothing(tmp_path):
    script = """
        import importlib.util, replicasim.compat
        print(importlib.util.find_spec("popxl"), hasattr(replicasim.Ir(), "_pb_ir"))
    """
    assert run(tmp_path, script) == "None False\n"


def test_a_popxl_program_runs_on_two_replicas(tmp_path):
    script = """
import popxl
import popxl.ops as ops
ir = popxl.Ir(replication=2)
ir._pb_ir.getSessionOptions().numIOTiles = 32
with ir.main_graph:
    out = popxl.d2h_stream((), popxl.int32)
    ops.host_store(out, ops.collectives.replicated_all_reduce(popxl.variable(3)))
with popxl.Session(ir, "ipu_model") as session:
    print(session.run()[out])
"""
    assert run(tmp_path, INSTALL + script) == "[6 6]\n"


def test_the_pytest_plugin_installs_before_conftest(tmp_path):
    write_script(tmp_path, "import popxl, popart", "conftest.py")
    test = """
        import popart, popdist, popxl
        import popart._internal.ir as _ir

        main = popxl.Ir().main_graph

        def test_it():
            assert popxl.__name__ == "replicasim"
    """
    write_script(tmp_path, test, "test_it.py")
    result = execute(
        sys.executable, "-m", "pytest", "-p", "replicasim.compat", "-Werror", cwd=tmp_path
    )
    assert "1 passed" in result.stdout, result.stdout + result.stderr


def test_popdist_has_an_instance_for_each_rank(tmp_path):
    script = """
import pathlib, popdist, popxl
ir = popxl.Ir("popdist")
options = ir._pb_ir.getSessionOptions()
facts = (
    popdist.isPopdistEnvSet(), popdist.getNumInstances(), ir.instance_replication_factor,
    options.enableDistributedReplicatedGraphs, options.globalReplicationFactor,
    options.globalReplicaOffset,
)
pathlib.Path(str(popdist.getInstanceIndex())).write_text(str(facts))
"""
    run(tmp_path, INSTALL + script)
    assert (tmp_path / "0").read_text() == "(False, 1, 1, False, 1, 0)"
    run(tmp_path, INSTALL + script, mpirun(2))
    for rank in range(2):
        assert (tmp_path / str(rank)).read_text() == f"(True, 2, 1, True, 2, {rank})"


@pytest.mark.parametrize("first", ["popxl.ops.call", "popart", "popdist"])
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_child_process_imports_popxl(tmp_path, method, first):
    script = f"""
        import {first}
        import multiprocessing, popart, popxl

        def facts():
            return popxl.__name__, popxl.Ir()._pb_ir.getSessionOptions().numIOTiles

        if __name__ == "__main__":
            from concurrent.futures import ProcessPoolExecutor
            with ProcessPoolExecutor(1, multiprocessing.get_context("{method}")) as pool:
                print(*pool.submit(facts).result())
    """
    result = execute(sys.executable, "-m", "replicasim", "run", write_script(tmp_path, script))
    assert (result.stdout, result.stderr) == ("replicasim 0\n", "")

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import replicasim as rs
from replicasim._support import script_context
from tests.harness import store
from tests.processes import ROOT, cli, write_script

MODEL = """
import numpy as np
import replicasim as rs
from replicasim import ops

ir = rs.Ir(rs.available_replicas(4))
with ir.main_graph:
    x = ops.host_load(rs.h2d_stream((8,), rs.float32, "x"))
    a, b, c = (rs.variable(np.zeros(8, np.float32), name=name) for name in "abc")
    a += ops.collectives.replicated_all_reduce(x * 2)
    b += ops.collectives.replicated_all_reduce(x * 3)
    c += x
"""


def built():
    exec(MODEL, names := {})
    return names["ir"]


def test_the_results_follow_the_program_and_its_options():
    merged, unmerged = rs.compile(built()), rs.compile(built(), {"merge": False})
    assert [(f.code, f.tensor) for f in merged.findings()] == [("diverging-variable", "c")]
    assert not any(finding.is_fault for finding in merged.findings(["x"]))
    assert [c.schedule()["mpi_calls"] for c in (merged, unmerged)] == [1, 2]
    assert [c.estimate()["mpi_calls"] for c in (merged, unmerged)] == [1, 2]
    assert merged.memory()["persistent_bytes"] >= 3 * 32
    assert merged.tiles("a")["tensor"]["bytes"] == 32
    assert not unmerged.options.merge
    assert repr(merged).startswith("<Compilation for 4 replicas: ")
    assert "1 MPI call of 64 B in all" in repr(merged)


def test_the_results_are_what_the_commands_print(tmp_path):
    script, machine = write_script(tmp_path, MODEL), ROOT / "docs" / "cluster.json"
    exec(compile(script.read_text(), str(script), "exec"), names := {})
    compilation = rs.compile(names["ir"])

    def printed(*command):
        return json.loads(cli(*command, "--json", script).stdout)

    assert printed("schedule") == compilation.schedule()
    assert printed("tiles") == compilation.tiles()
    assert printed("estimate", "--machine", machine)["estimates"] == [compilation.estimate(machine)]


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="Expected an Ir"):
        rs.compile("model.py")
    with pytest.raises(ValueError, match="another Ir"):
        rs.compile(built()).tiles(built().main_graph.variables[0])


def test_a_context_reaches_sessions_on_other_threads_until_it_ends():
    def script():
        ir = rs.Ir(rs.available_replicas())
        with ir.main_graph:
            store(rs.variable(np.float32(3)) * 2)
        with rs.Session(ir) as session:
            session.run()

    seen = []
    context = script_context.entered(
        replicas=2,
        overrides={"verify": True},
        on_session=[lambda _, compiled: seen.append(compiled.program.options.verify)],
        on_run=[lambda _, inputs, outputs: seen.extend(a.tolist() for a in outputs.values())],
    )
    inner = script_context.entered(on_session=[lambda *_: seen.append("inner")])
    with context, inner, ThreadPoolExecutor() as pool:
        pool.submit(script).result(timeout=100)
    script()
    assert seen == [True, "inner", [6, 6]]


def test_the_manuals_example_runs():
    page = (ROOT / "docs" / "compiling.md").read_text()
    exec(page.split("```python")[1].split("```")[0], names := {})
    assert names["compiled"].replicas == 1024

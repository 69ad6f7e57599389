import json

import pytest

from tests.processes import cli, write_script

MODEL = """
import numpy as np
import popxl
from popxl import ops

ir = popxl.Ir(replication=2)
with ir.main_graph:
    images = popxl.h2d_stream((3,), popxl.float32, name="images")
    gradient = ops.host_load(images)
    for _ in range({reductions}):
        gradient = ops.collectives.replicated_all_reduce(gradient, "mean")
    for index in range({variables}):
        w = popxl.variable(np.zeros(3), name=f"{name}{{index}}")
        w += gradient

print("built")
for _ in range(2):
    with popxl.Session(ir) as session:
        session.run({{images: np.float32([[1] * 3, [2] * 3])}})
print("finished")
"""


def model(folder, reductions=0, variables=1, name="w"):
    return write_script(folder, MODEL.format(reductions=reductions, variables=variables, name=name))


def test_a_fault_exits_with_1(tmp_path):
    result = cli("check", model(tmp_path))
    assert result.returncode == 1
    assert "fault: model.py:13: variable 'w0' should be equal on replicas 0-1" in result.stdout
    assert "\n  The difference starts at stream 'images' (model.py:7)" in result.stdout
    assert result.stdout.endswith("1 fault on 2 replicas.\n")


@pytest.mark.parametrize(("reductions", "verdict"), [(1, "No faults"), (2, "No faults and 1 note")])
def test_no_fault_exits_with_0(tmp_path, reductions, verdict):
    result = cli("check", model(tmp_path, reductions))
    assert result.returncode == 0
    assert result.stdout.endswith(f"{verdict} on 2 replicas.\n")


def test_json_is_alone_on_standard_output(tmp_path):
    result = cli("check", "--json", path := model(tmp_path))
    report = json.loads(result.stdout)
    (finding,) = report.pop("findings")
    assert (result.returncode, report) == (1, {"replicas": 2})
    assert "stream 'images'" in finding.pop("message")
    assert finding == {
        "code": "diverging-variable",
        "tensor": "w0",
        "file": str(path),
        "line": 13,
        "is_fault": True,
    }


def test_equal_stream(tmp_path):
    assert cli("check", "--equal-stream", "images", model(tmp_path)).returncode == 0
    result = cli("check", "--equal-stream", "image", model(tmp_path))
    assert result.returncode == 2
    assert "no input stream 'image'. It has 'images'" in result.stderr


@pytest.mark.parametrize(
    "text", ["raise ValueError('no data')", "print('no Ir')", "def (", "import popxl; popxl.Ir(2)"]
)
def test_what_cannot_be_checked_exits_with_2(tmp_path, text):
    result = cli("check", "--json", write_script(tmp_path, text))
    assert (result.returncode, result.stdout) == (2, "")


def test_a_name_cannot_steer_the_terminal(tmp_path):
    assert "'\\x1b[2J0'" in cli("check", model(tmp_path, name="\\x1b[2J")).stdout


@pytest.mark.parametrize(("flags", "ranks"), [([], None), ([], 2), (["--spmd"], 2)])
def test_run_warns_once_and_goes_on(tmp_path, flags, ranks):
    result = cli("run", *flags, model(tmp_path), ranks=ranks)
    assert result.returncode == 0
    assert "finished" in result.stdout
    assert result.stderr.count("warning: model.py:13: variable 'w0'") == 1


def test_run_keeps_notes_to_itself_and_long_lists_short(tmp_path):
    assert cli("run", model(tmp_path, reductions=2)).stderr == ""
    warnings = cli("run", model(tmp_path, variables=8)).stderr
    assert warnings.count("warning:") == 5
    assert warnings.endswith("`replicasim check` shows 3 more faults.\n")


def test_verify_stops_the_script(tmp_path):
    result = cli("run", "--verify", model(tmp_path))
    assert result.returncode == 1
    assert "variable 'w0' should be equal within its group, but after run 1" in result.stderr
    assert "finished" not in result.stdout

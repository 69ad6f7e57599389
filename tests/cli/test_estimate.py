import json
import os
import sys

import pytest

from replicasim._cost.machine import parse
from tests.cost.test_machine import TEXT, VERSION_1
from tests.processes import cli, execute, mpirun, write_script

MODEL = """
    import os
    import popxl
    from popxl import ops
    from settings import REPLICAS
    from folder import more

    print("building")
    os.chdir("/")
    ir = popxl.Ir(REPLICAS)
    with ir.main_graph:
        for _ in range(3):
            w = popxl.variable([1.0] * more.SIZE)
            w += ops.collectives.replicated_all_reduce(w)
    popxl.Session(ir)
"""


def estimate(folder, *flags, replicas="rs.available_replicas(4)"):
    (folder / "folder").mkdir(exist_ok=True)
    write_script(folder, f"import replicasim as rs; REPLICAS = {replicas}", "settings.py")
    write_script(folder, "from settings import REPLICAS as SIZE", "folder/more.py")
    write_script(folder, MODEL)
    return cli("estimate", *flags, "model.py", cwd=folder, env={"MPI4PY_LIBMPI": "none"})


def test_each_count_builds_the_script_and_its_modules_afresh(tmp_path):
    result = estimate(tmp_path, "--json", "-n", "2, 64,1024,64", "--machine", VERSION_1)
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    keys = "replicas", "nodes", "extrapolated", "mpi_calls", "mpi_bytes"
    assert [[entry[key] for key in keys] for entry in found["estimates"]] == [
        [2, 1, False, 1, 12 * 2],
        [64, 16, True, 1, 12 * 64],
        [1024, 256, True, 1, 12 * 1024],
    ]
    seconds = [entry["step_seconds"] for entry in found["estimates"]]
    assert 0 < seconds[0] < seconds[1] < seconds[2]
    assert found["estimates"][0]["unmerged"]["mpi_calls"] == 3
    assert found["warnings"] == [] and found["machine"]["node"]["cores"] == 2


def test_the_table_states_its_assumptions(tmp_path):
    lines = estimate(tmp_path).stdout.splitlines()
    merged, unmerged = (line.split() for line in lines if "merged" in line)
    assert merged[:2] == ["4*", "merged"] and (merged[-5], unmerged[-5]) == ("1", "3")
    assert "* More replicas than were measured." in lines
    assert any("were not measured" in line for line in lines)


def test_it_says_when_the_ir_ignores_the_count(tmp_path):
    result = estimate(tmp_path, "--json", "-n", "8,64", replicas="2")
    assert [entry["replicas"] for entry in json.loads(result.stdout)["estimates"]] == [2]
    assert "ignores available_replicas(): with -n 8,64 it has 2 replicas" in result.stderr


@pytest.mark.parametrize(
    "flags, message",
    [
        (["-n", "8,x"], "'x' is not a valid integer"),
        (["-n", "0"], "it must be at least 1, not 0"),
        (["-n", ","], "',' is not a valid integer"),
        (["--machine", "absent.json"], "Cannot open 'absent.json': No such file"),
        (["--machine", "bad.json"], "Cannot use 'bad.json': 'node.cores' must be more than 0"),
    ],
)
def test_bad_input_is_refused_before_the_script_runs(tmp_path, flags, message):
    (tmp_path / "bad.json").write_text(TEXT.replace('"cores": 2', '"cores": -2'))
    result = estimate(tmp_path, *flags)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr and "Traceback" not in result.stderr


# The command with one round of probes. More rounds would only make its figures steadier.
BRIEFLY = """
from replicasim import _cli
from replicasim._cost import calibration
calibration._ROUNDS = 1
_cli.main()
"""


@pytest.mark.parametrize("flags, ranks", [(["-n", 2], None), ([], 2)], ids=["alone", "mpirun"])
def test_calibrate_writes_a_file_that_loads(tmp_path, flags, ranks):
    path = tmp_path / "machine.json"
    path.write_text("old")
    command = [sys.executable, "-c", BRIEFLY, "calibrate", *flags, "-o", path]
    result = execute(*(mpirun(ranks) if ranks else []), *command)
    assert result.returncode == 0, result.stderr
    assert "50%" in result.stderr and "100%" in result.stderr
    machine = parse(path.read_bytes())
    assert machine.measured_replicas == machine.node.replicas == 2
    assert machine.inside_node.latency_seconds < machine.between_nodes.latency_seconds
    assert machine.inside_node.bytes_per_second > machine.between_nodes.bytes_per_second
    assert os.listdir(tmp_path) == ["machine.json"]


@pytest.mark.parametrize("name", ["absent/machine.json", "."])
def test_calibrate_refuses_an_unwritable_file_before_measuring(tmp_path, name):
    result = cli("calibrate", "-o", name, cwd=tmp_path, env={"MPI4PY_LIBMPI": "none"})
    assert result.returncode == 2 and repr(name) in result.stderr
    assert "Measuring" not in result.stderr and not os.listdir(tmp_path)


def test_a_calibration_that_fails_keeps_the_old_file(tmp_path):
    path = tmp_path / "machine.json"
    path.write_text("old")
    assert cli("calibrate", "-o", path, env={"MPI4PY_LIBMPI": "none"}).returncode != 0
    assert path.read_text() == "old" and os.listdir(tmp_path) == ["machine.json"]

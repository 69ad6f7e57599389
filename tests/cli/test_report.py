import json
import os

import pytest

from replicasim._cost.machine import DEFAULT
from tests.processes import EXAMPLES, cli, write_script
from tests.reports.pages import data_of

MODEL = """
    import os
    import sys
    import numpy as np
    import replicasim as rs
    from replicasim import ops

    print("started with", sys.argv[1:])
    os.chdir(os.sep)
    ir = rs.Ir(rs.available_replicas())
    with ir.main_graph:
        w = rs.variable(np.zeros(3), name="w")
        w += ops.host_load(rs.h2d_stream((3,), rs.float32, name="samples"), "x")
"""


@pytest.fixture
def report(tmp_path):
    write_script(tmp_path, MODEL)
    return lambda *arguments: cli("report", *arguments, cwd=tmp_path)


def test_it_writes_a_page_on_an_example(report, tmp_path):
    done = report("-n", 4, EXAMPLES / "digits_sharded.py", "-o", "report.html")
    assert (done.returncode, done.stderr) == (0, "")
    assert "Wrote report.html" in done.stdout
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "12 before merging" in page
    assert data_of(page)["tensors"]["listed"][0]["shards"] == 4
    assert sorted(os.listdir(tmp_path)) == ["model.py", "report.html"]


def test_the_first_output_flag_is_the_commands_and_the_rest_are_the_scripts(report, tmp_path):
    done = report("-n", 2, "model.py", "--tiny", "--output=a.html", "-o", "b")
    assert "started with ['--tiny', '-o', 'b']" in done.stdout
    assert "1 fault" in (tmp_path / "a.html").read_text("utf-8")


def test_its_options_reach_the_page(report, tmp_path):
    report("-n", 2, "--equal-stream", "samples", "--tensor", "x", "-oa.html", "model.py", "-o", "b")
    page = (tmp_path / "a.html").read_text("utf-8")
    assert "No faults" in page
    assert data_of(page)["tensors"]["listed"][0]["name"] == "x"


@pytest.mark.parametrize(
    ("output", "reason"),
    [
        ("missing/report.html", "No such file or directory"),
        (".", "it is a directory"),
        ("./model.py", "an input of this command"),
        ("link.html", "an input of this command"),
    ],
)
def test_an_output_that_cannot_be_written_is_refused_first(report, tmp_path, output, reason):
    (tmp_path / "link.html").symlink_to("model.py")
    script = (tmp_path / "model.py").read_text()
    done = report("-o", output, "model.py")
    assert (done.returncode, done.stdout) == (2, "")
    assert reason in done.stderr
    assert (tmp_path / "model.py").read_text() == script


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["broken.py"], "ZeroDivisionError"),
        (["--tensor", "nothing", "model.py"], "There is no tensor 'nothing'"),
        (["--equal-stream", "nothing", "model.py"], "no input stream 'nothing'"),
        (["--machine", "nothing.json", "model.py"], "nothing.json"),
    ],
)
def test_a_failed_run_leaves_the_old_page(report, tmp_path, arguments, cause):
    write_script(tmp_path, "1 / 0", "broken.py")
    (tmp_path / "report.html").write_text("old")
    done = report("-o", "report.html", *arguments)
    assert done.returncode == 2
    assert cause in done.stderr
    assert (tmp_path / "report.html").read_text() == "old"
    assert sorted(os.listdir(tmp_path)) == ["broken.py", "model.py", "report.html"]


def test_the_estimate_is_for_the_machine_given_whose_file_is_kept(report, tmp_path):
    machine = DEFAULT.as_json()
    machine["node"]["replicas"] = 3
    (tmp_path / "machine.json").write_text(json.dumps(machine))
    assert report("--machine", "machine.json", "-o", "machine.json", "model.py").returncode == 2
    report("-n", 21, "--machine", "machine.json", "-o", "a.html", "model.py")
    assert "21 replicas, in 7 nodes" in (tmp_path / "a.html").read_text("utf-8")

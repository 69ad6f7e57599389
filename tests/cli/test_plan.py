import json

import pytest
from click.testing import CliRunner

from replicasim._cli import cli as commands
from replicasim._cli.plan_flags import PINS, SWITCHES
from replicasim.planning._space import CHOICES
from tests.processes import cli, write_script

CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_size": 1024,
    "num_attention_heads": 8,
    "intermediate_size": 4096,
    "vocab_size": 512,
}
JOB = ["--machine", "h100", "-n", "2", "--batch", "2", "--seq", "512"]
SCRIPT = """
import argparse

import replicasim as rs

parser = argparse.ArgumentParser()
parser.add_argument("--rows", type=int)
parser.add_argument("--seq", type=int, required=True)
parser.add_argument("--twice", action="store_true")
args = parser.parse_args()
print("building")
ir = rs.Ir(replication=rs.available_replicas())
with ir.main_graph:
    x = rs.ops.host_load(rs.h2d_stream((args.rows, args.seq), rs.float32))
    for _ in range(1 + args.twice):
        x = x @ x.T @ x
    rs.ops.host_store(rs.d2h_stream(x.shape, x.dtype), x)
rs.Session(ir)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG, indent=1), "utf-8-sig", newline="\r\n")
    write_script(tmp_path, SCRIPT)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def plan(*words):
    return CliRunner().invoke(commands, ["plan", *words])


def test_every_choice_has_a_flag():
    assert {*PINS, *SWITCHES} == set(CHOICES)


def test_a_search_obeys_its_pins_and_keeps_standard_output_for_json(folder):
    pins = ["--tp", "2", "--recompute", "none, Full", "--no-sequence-parallel", "--micro-batch=1"]
    result = plan(".", *JOB, *pins, "--json", "-o", "plans.html", "-j", "1")
    assert result.exit_code == 0
    found = json.loads(result.stdout)
    choices = [entry["choices"] for entry in found["ranked"]]
    assert [(c["tp"], c["recompute"]) for c in choices] == [(2, "none"), (2, "full")]
    assert found["compare_command"].startswith("replicasim compare -n 2 ")
    assert "Compiling plans: 2 of" in result.stderr
    assert "Time against memory" in (folder / "plans.html").read_text()


def test_a_sweep_ranks_a_scripts_arguments_on_several_processes(folder):
    vary = ["--vary", "rows=4096,64,200000,many", "--vary", "twice"]
    result = cli("plan", "--machine", "h100", "-n", 8, "-j", 2, *vary, "model.py", "--seq", 512)
    assert result.returncode == 0
    rows = [line.split()[:3] for line in result.stdout.splitlines()]
    assert [row[1:] for row in rows if row and row[0].isdigit()] == [
        ["64", "no"],
        ["64", "yes"],
        ["4096", "no"],
        ["4096", "yes"],
    ]
    assert ["x", "200000", "no"] in rows
    assert "rows=many, twice=no: model.py: error: argument --rows: invalid int" in result.stdout
    assert "building" not in result.stdout + result.stderr


def test_it_exits_with_1_if_nothing_fits_and_takes_options_after_the_script(folder):
    words = ["--vary", "rows=200000", "--machine", "h100", "-j", 1, "--", "--seq", 512]
    result = cli("plan", "model.py", *words)
    assert (result.returncode, "Nothing fits." in result.stdout) == (1, True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["config.json", "--machine", "h100", "-n", "2"], "needs --global-batch and --seq"),
        (["missing.json", *JOB], "Cannot read missing.json"),
        (["config.json", *JOB, "--tp", "two"], "'two' is not a valid integer"),
        (["config.json", *JOB, "--recompute", "some"], "recompute must be one of"),
        (["config.json", *JOB, "--pp", "2"], "pp (2) is more than layers (1)"),
        (["config.json", *JOB, "-o", "config.json"], "it is an input of this command"),
        (["config.json", *JOB, "--vary", "tp=1,2"], "--vary is for scripts"),
        (["model.py", *JOB], "name them with --vary"),
        (["--vary", "rows=", *JOB[:2], "model.py"], "'rows=' is not NAME=a,b,c"),
        (["--vary", "a=1", "--vary", "a=2", *JOB[:2], "model.py"], "'a' is varied twice"),
        (["--vary", "a=1", "--tp", "2", *JOB[:2], "model.py"], "--tp is for a search"),
        (["--vary", "a=1", *JOB[:2], "missing.py"], "Cannot open the script"),
    ],
)
def test_bad_input_is_named_and_exits_with_2(folder, words, message):
    result = plan(*words)
    assert result.exit_code == 2
    assert message in result.stderr

"""The help, and what a newcomer's slips are met with."""

import pytest

from replicasim._cli import cli as commands
from tests.processes import cli, write_script

MODEL = """
import replicasim as rs

ir = rs.Ir(replication={replicas})
with ir.main_graph:
    w = rs.variable(1.0)
    w += 1
for _ in range(2):
    rs.Session(ir)
"""


def model(folder, replicas="2"):
    return write_script(folder, MODEL.format(replicas=replicas))


def test_alone_it_lists_every_command_uncut_with_run_first():
    listed = cli().stderr.partition("Commands:\n")[2].splitlines()
    assert [line.split()[0] for line in listed] == commands.list_commands(None)
    assert listed[0].split()[0] == "run"
    assert not [line for line in listed if line.endswith("...")]


@pytest.mark.parametrize("command", ["run", "check", "groups"])
def test_help_has_no_range_notes(command):
    text = cli(command, "--help").stdout
    assert "--replicas N" in text
    assert "x>" not in text
    assert "<=x" not in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["my model.py"], "A command goes before the script: replicasim run 'my model.py'"),
        (["run", "-n", "0", "m.py"], "it must be at least 1, not 0."),
        (["check", "-n", "four", "m.py"], "'four' is not a valid integer."),
        (["run", "--timeout", "0", "m.py"], "timeout must be a positive number of seconds"),
        (["tiles", "."], "Cannot open the script '.': Is a directory."),
        (["groups", "-n", "2000000"], "it must be at most 1,048,576, not 2,000,000."),
        (["groups", "-n", "8", "--stride", "3"], "A stride of 3 does not divide the 8 replicas."),
    ],
)
def test_bad_input_is_named_and_exits_with_2(arguments, message):
    result = cli(*arguments)
    assert result.returncode == 2
    assert message in result.stderr


@pytest.mark.parametrize("command", ["run", "check"])
def test_a_count_that_the_script_ignores_is_warned_of_once(tmp_path, command):
    assert cli(command, "-n", 4, model(tmp_path)).stderr.count("with -n 4 it has 2 replicas") == 1


@pytest.mark.parametrize("replicas", ["4", "rs.available_replicas() // 2"])
def test_a_count_that_the_script_has_or_reads_is_not_warned_of(tmp_path, replicas):
    assert cli("run", "-n", 4, model(tmp_path, replicas)).stderr == ""


def test_help_after_the_script_gets_a_hint_only_if_the_script_gives_none(tmp_path):
    assert "hint: --help comes after the script" in cli("check", model(tmp_path), "--help").stderr
    script = write_script(tmp_path, "import argparse\nargparse.ArgumentParser().parse_args()")
    result = cli("run", script, "--help")
    assert result.stdout.startswith("usage: model.py")
    assert (result.returncode, result.stderr) == (0, "")


def test_ctrl_c_while_inspecting_exits_as_in_a_run(tmp_path):
    result = cli("check", write_script(tmp_path, "raise KeyboardInterrupt"))
    assert result.returncode == 130
    assert "Error:" not in result.stderr


def test_several_builds_say_once_where_the_script_stopped(tmp_path):
    result = cli("estimate", "-n", "2,4", model(tmp_path, "rs.available_replicas()"))
    assert result.stdout.count("Stopped the script") == 1

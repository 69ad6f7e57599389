"""Exit code 1 is `check`'s verdict, so no failure may give it."""

import os
import subprocess

import pytest

from tests.processes import CLI, cli, execute, write_script

MODEL = """
import replicasim as rs

ir = rs.Ir(2)
with ir.main_graph:
    w = rs.variable(1.0)
    w += 1
"""
COMMANDS = [
    "check model.py",
    "check --json model.py",
    "estimate model.py",
    "groups -n 8",
    "run --help",
    "--version",
]
CRASH = """
import sys

def fail(*_):
    raise {error}

sys.modules["replicasim._reports.compilation"].findings_of = fail
"""
needs_a_full_disk = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="no /dev/full")


def ending(folder, command, stdout, stderr=subprocess.PIPE):
    write_script(folder, MODEL)
    done = subprocess.run(
        [*CLI, *command.split()], cwd=folder, stdout=stdout, stderr=stderr, text=True, timeout=100
    )
    return done.returncode, done.stderr


@needs_a_full_disk
@pytest.mark.parametrize("command", COMMANDS)
def test_a_full_disk_is_named(tmp_path, command):
    with open("/dev/full", "w") as full:
        code, said = ending(tmp_path, command, full)
    assert code == 2
    assert said.endswith("Error: Cannot write the output: No space left on device.\n")
    assert "Traceback" not in said


@needs_a_full_disk
@pytest.mark.parametrize("command", ["check model.py", "check absent.py"])
def test_a_full_disk_under_the_error_too_keeps_the_code(tmp_path, command):
    with open("/dev/full", "w") as full:
        assert ending(tmp_path, command, full, full)[0] == 2


@pytest.mark.parametrize("command", ["check model.py", "groups -n 8", "--help"])
def test_a_closed_pipe_ends_quietly(tmp_path, command):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        assert ending(tmp_path, command, pipe) == (141, "")


def test_json_needs_a_standard_output(tmp_path):
    command = [*CLI, "check", "--json", write_script(tmp_path, MODEL)]
    result = execute("sh", "-c", '"$@" >&-', "sh", *command)
    assert result.returncode == 2
    assert "standard output is closed" in result.stderr


@pytest.mark.parametrize(
    ("error", "ranks", "code", "said"),
    [
        ("KeyError('lost')", None, 70, "KeyError: 'lost'\nError: replicasim itself failed"),
        ("KeyError('lost')", 2, 70, "KeyError: 'lost'\nError: replicasim itself failed"),
        ("EOFError", None, 70, "replicasim itself failed"),
        ("MemoryError", None, 2, "not enough memory"),
        ("rs.errors.LaunchError('no ranks')", None, 2, "Error: no ranks"),
    ],
)
def test_a_failure_inside_check_is_no_verdict(tmp_path, error, ranks, code, said):
    result = cli("check", write_script(tmp_path, MODEL + CRASH.format(error=error)), ranks=ranks)
    assert result.returncode == code
    assert said in result.stderr


@pytest.mark.parametrize("end", ["raise SystemExit(1)", "raise GeneratorExit"])
def test_a_script_that_fails_is_no_verdict(tmp_path, end):
    result = cli("check", write_script(tmp_path, MODEL + end))
    assert result.returncode == 2
    assert "before there was a program to inspect" in result.stderr


@pytest.mark.parametrize("code", [0, 1])
def test_a_hard_exit_of_the_script_is_no_verdict(tmp_path, code):
    result = cli("check", write_script(tmp_path, f"{MODEL}import os\nos._exit({code})\n"))
    assert result.returncode == 2
    assert f"called os._exit({code}), so nothing was inspected" in result.stderr


def test_a_forked_child_of_the_script_keeps_its_own_code(tmp_path):
    forks = "import os\nos.fork() or os._exit(7)\nprint(os.waitstatus_to_exitcode(os.wait()[1]))\n"
    result = cli("check", write_script(tmp_path, forks + MODEL))
    assert (result.returncode, result.stdout.splitlines()[0]) == (0, "7")

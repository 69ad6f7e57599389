import json
import sys

import click
import pytest

from replicasim._cli.numbers import Size
from tests.processes import cli, execute, write_script

both_ways = pytest.mark.parametrize("ranks", [None, 2])


@both_ways
def test_a_script_runs_as_python_would_run_it(tmp_path, ranks):
    (tmp_path / "src").mkdir()
    write_script(tmp_path / "src", "VALUE = 7", "sibling.py")
    script = """
        import json, pickle, sys
        import sibling

        class Point: pass

        pickle.dumps(Point())
        print(json.dumps([__name__, __file__, sys.argv, sys.path[0], sibling.VALUE]))
        sys.exit(3)
    """
    write_script(tmp_path / "src", script)
    arguments = ["src/model.py", "--epochs", "2", "--", "--help", "a b"]
    ours = cli("run", *arguments, ranks=ranks, cwd=tmp_path)
    pythons = execute(sys.executable, *arguments, cwd=tmp_path)
    assert (ours.returncode, ours.stdout, ours.stderr) == (3, pythons.stdout, "")
    assert json.loads(ours.stdout)[0] == "__main__"


def test_a_script_saved_on_windows_runs(tmp_path):
    (tmp_path / "model.py").write_bytes("import popxl\r\nprint(len('é'))\r\n".encode("utf-8-sig"))
    assert cli("run", tmp_path / "model.py").stdout == "1\n"


def test_an_exit_message_is_shown(tmp_path):
    result = cli("run", write_script(tmp_path, "raise SystemExit('no data')"))
    assert (result.returncode, result.stderr) == (1, "no data\n")


@both_ways
def test_a_flag_after_the_script_is_passed_on_with_a_hint(tmp_path, ranks):
    script = write_script(tmp_path, "import sys; print(sys.argv[1:])")
    result = cli("run", script, "--no-merge", "--merge-limit=1", ranks=ranks)
    assert result.stdout == "['--no-merge', '--merge-limit=1']\n"
    (hint,) = result.stderr.splitlines()
    assert hint.startswith("hint: --no-merge comes after the script")


@pytest.mark.parametrize(
    ("flags", "ranks", "count"),
    [([], None, 5), (["-n", 3], None, 3), ([], 2, 2), (["-n", 2], 3, 2)],
)
def test_the_script_is_told_how_many_replicas_there_are(tmp_path, flags, ranks, count):
    script = write_script(tmp_path, "import popxl; print(popxl.available_replicas(5))")
    assert cli("run", *flags, script, ranks=ranks).stdout == f"{count}\n"


@both_ways
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "Cannot open the script 'missing.py': No such file"),
        (["--spmd", "missing.py"], "Cannot open the script 'missing.py': No such file"),
        (["--merge-limit", "lots", "model.py"], "'lots' is not a size"),
        (["--merge-kinds", "gossip", "model.py"], "merge_kinds has no 'gossip'"),
        (["--serial", "--contiguate", "model.py"], "(--contiguate) moves ops, but"),
    ],
)
def test_bad_arguments_get_one_message(tmp_path, ranks, arguments, message):
    write_script(tmp_path, "print('ran')")
    result = cli("run", *arguments, ranks=ranks, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.count(message) == 1
    assert "Traceback" not in result.stderr


@both_ways
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("ir.replica_grouping(group_size=3)", "is 3, which does not divide the 2 replicas"),
        ("session.run({x: [1.0, 2.0]})", "stream 'x' has shape (2,), but must have (2, 3)"),
        ("def f(:", "SyntaxError"),
    ],
)
def test_mistakes_in_the_script_show_only_its_own_line(tmp_path, ranks, line, message):
    script = f"""
        import popxl
        ir = popxl.Ir(2)
        with ir.main_graph:
            x = popxl.h2d_stream((3,), popxl.float32, name="x")
            popxl.ops.host_load(x)
        with popxl.Session(ir) as session:
            {line}
    """
    result = cli("run", write_script(tmp_path, script), ranks=ranks)
    assert result.returncode == 1
    assert result.stderr.count(message) == result.stderr.count('File "') == 1
    assert 'model.py", line 7' in result.stderr


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("16", 16),
        ("16B", 16),
        ("25MiB", 25 * 2**20),
        ("25 mb", 25 * 10**6),
        ("1.5K", 1536),
        ("1_000", 1000),
    ],
)
def test_sizes(text, size):
    assert Size().convert(text, None, None) == size


@pytest.mark.parametrize("text", ["", "-1", "1,5M", "MiB", "2 parsecs"])
def test_what_is_no_size(text):
    with pytest.raises(click.BadParameter):
        Size().convert(text, None, None)


def test_importing_the_package_starts_no_mpi_and_stays_light():
    heavy = "{'mpi4py', 'scipy', 'rich', 'jinja2', 'click', 'popxl', 'ml_dtypes'}"
    check = f"import replicasim, sys; print({heavy} & set(sys.modules))"
    assert execute(sys.executable, "-c", check).stdout == "set()\n"
    # Under mpirun, every rank imports the commands.
    check = "import replicasim._cli, sys; print('rich' in sys.modules)"
    assert execute(sys.executable, "-c", check).stdout == "False\n"

"""Under `mpiexec pytest`, what goes wrong on one rank shows, and the job ends."""

import sys
from importlib.metadata import entry_points

import pytest

from tests.processes import execute, mpirun, write_script

HEAD = """
    import time
    import pytest
    import replicasim as rs

    RANK = rs._runtime.launch.environment.launched().rank

    def session(kernel=abs, **options):
        ir = rs.Ir(2)
        with ir.main_graph:
            x = rs.ops.custom_op(kernel)(rs.variable(1.0))
            total = rs.ops.collectives.replicated_all_reduce(x)
            rs.ops.host_store(rs.d2h_stream((), rs.float32), total)
        return rs.Session(ir, options=options)

    def use(**how):
        with session(**how) as s:
            assert [list(total) for total in s.run().values()] == [[2, 2]]

    def fail(when):
        assert RANK == 0, "struck " + when
"""


def run_tests(tmp_path, tests, *flags):
    write_script(tmp_path, HEAD + tests, "test_it.py")
    if not entry_points(group="pytest11", name="replicasim"):
        flags = ("-p", "replicasim._runtime.launch.pytest_plugin", *flags)
    # Open MPI gives each rank a terminal, and colours would cut up the summary.
    command = *mpirun(2), sys.executable, "-m", "pytest", "--color=no", *flags
    result = execute(*command, cwd=tmp_path)
    return result.returncode, result.stdout + result.stderr


def test_only_the_tests_that_fail_on_one_rank_fail(tmp_path):
    tests = """
    def test_before():
        fail("before")
        use()

    def test_between():
        use()
        fail("between")
        use()

    def test_inside():
        with session() as s:
            fail("inside")
            s.run()

    def test_first_rank():
        with session() as s:
            assert RANK == 1, "struck " + "the first"
            s.run()

    def test_skipped():
        if RANK:
            pytest.skip("not " + "here")
        use()

    @pytest.fixture(scope="module")
    def lasting():
        with session() as s:
            yield s

    def test_with_a_fixture(lasting):
        fail("beside a fixture")
        lasting.run()

    def test_later(lasting):
        lasting.run()
        use()
    """
    code, output = run_tests(tmp_path, tests)
    assert code == 1
    for when in ("before", "between", "inside", "the first", "beside a fixture"):
        assert f"struck {when}" in output
    assert "Skipped: not here" in output
    assert "6 failed, 1 passed in" in output and "5 failed, 1 passed, 1 skipped in" in output


def test_all_ranks_stop_at_one_ranks_first_failure(tmp_path):
    tests = """
    def test_one():
        fail("alone")

    def test_two():
        use()
    """
    code, output = run_tests(tmp_path, tests, "-x")
    assert code != 0 and "struck alone" in output
    assert "1 failed in" in output and "1 passed in" in output


@pytest.mark.parametrize("file", ["test_it.py", "conftest.py"])
def test_a_rank_that_fails_before_any_test_ends_the_job(tmp_path, file):
    failing = "\n    fail('on import')\n"
    if file == "conftest.py":
        write_script(tmp_path, HEAD + failing, file)
    code, output = run_tests(tmp_path, failing + "    def test_one(): use()")
    assert code != 0 and "struck on import" in output and "out of step" in output


def test_an_abort_shows_its_cause_and_earlier_failures(tmp_path):
    tests = """
    def test_one():
        fail("earlier")

    def test_two(capsys):
        use(kernel=lambda x: time.sleep(100), timeout=1)
    """
    code, output = run_tests(tmp_path, tests)
    assert code != 0 and "timed out after 1 s" in output and "struck earlier" in output

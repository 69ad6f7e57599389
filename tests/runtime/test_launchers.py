"""Under any launcher a script is one job or is refused, and a rank's children are not ranks."""

import sys

import pytest

from replicasim._runtime.launch import launcher
from tests.processes import CLI, execute, mpirun, write_script

# Prints the sum of a 1 from each replica, and whether this process is a rank.
COUNTING = """
    import sys
    import replicasim as rs

    ir = rs.Ir(rs.available_replicas(3))
    with ir.main_graph:
        w = rs.variable(1)
        rs.ops.collectives.replicated_all_reduce_(w)
    with rs.Session(ir) as session:
        session.run()
    sys.stdout.write(f"{session.get_tensor_data(w)} {'mpi4py.MPI' in sys.modules}\\n")
"""

PARENT = """
    import subprocess, sys
    import replicasim as rs

    if rs._runtime.launch.environment.speaks():
        subprocess.run(sys.argv[1:], check=True, close_fds=False)
    import model
"""

each_program = pytest.mark.parametrize(
    "program", [[*CLI, "run"], [sys.executable]], ids=["run", "python"]
)


def failing_on_rank_1(before):
    return COUNTING.replace(before, f"assert rs._runtime.launch.environment.speaks()\n    {before}")


def pmi_port(ranks):
    mpiexec, *options = mpirun(ranks)
    return [mpiexec, "-pmi-port", *options]


@pytest.mark.mpich
@each_program
def test_pmi_port_is_one_job(tmp_path, program):
    result = execute(*pmi_port(2), *program, write_script(tmp_path, COUNTING))
    copies = 1 if "run" in program else 2
    assert (result.returncode, result.stdout) == (0, "2 True\n" * copies), result.stderr


@pytest.mark.mpich
def test_an_early_exception_ends_a_pmi_port_job(tmp_path):
    script = failing_on_rank_1(before="ir = ")
    result = execute(*pmi_port(2), sys.executable, write_script(tmp_path, script), timeout=60)
    assert result.returncode != 0
    assert result.stderr.count("AssertionError") == 1


@pytest.mark.parametrize(
    "variables",
    [
        "PMIX_RANK=0 PMIX_NAMESPACE=prterun-node-1@1 PRTE_LAUNCHED=1",
        "PMIX_RANK=0 PMIX_NAMESPACE=prterun-node-1@1 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1",
        "PALS_RANKID=0 PALS_LOCAL_RANKID=0 PALS_LOCAL_SIZE=2",
        "PALS_RANKID=1 PALS_LOCAL_RANKID=0 PALS_LOCAL_SIZE=1",
    ],
)
@pytest.mark.mpich  # Open MPI would look for the launcher that is only imitated here.
def test_a_launcher_that_mpich_cannot_join_gives_the_right_one(tmp_path, variables):
    result = execute("env", *variables.split(), *CLI, "run", write_script(tmp_path, COUNTING))
    assert (result.returncode, result.stdout) == (1, "")
    assert f"Start it with:\n  {launcher.library().mpiexec} -n " in result.stderr
    assert "Traceback" not in result.stderr


def test_a_ranks_child_starts_replicas_of_its_own(tmp_path):
    model, parent = write_script(tmp_path, COUNTING), write_script(tmp_path, PARENT, "parent.py")
    result = execute(*mpirun(2), sys.executable, parent, sys.executable, model)
    assert result.stdout == "3 False\n" + "2 True\n" * 2, result.stderr


@pytest.mark.mpich  # Open MPI's launcher refuses to run inside its own job.
def test_a_job_started_by_a_rank_has_ranks_again(tmp_path):
    model, parent = write_script(tmp_path, COUNTING), write_script(tmp_path, PARENT, "parent.py")
    result = execute(*mpirun(2), sys.executable, parent, *mpirun(2), *CLI, "run", model)
    assert result.stdout == "2 True\n" * 3, result.stderr


def test_a_rank_may_start_through_a_wrapper(tmp_path):
    wrapper = ["sh", "-c", '"$@"; exit $?', "sh"]
    result = execute(*mpirun(2), *wrapper, *CLI, "run", write_script(tmp_path, COUNTING))
    assert result.stdout == "2 True\n", result.stderr


def test_windows_is_pointed_to_wsl():
    result = execute(sys.executable, "-c", "import sys; sys.platform = 'win32'; import replicasim")
    assert result.stderr.splitlines()[-1].startswith("ImportError: ")
    assert "inside WSL" in result.stderr

"""Real `srun`, `salloc` and `sbatch`, on the cluster that `.ci/slurm` starts."""

import shlex
import sys
import time
from pathlib import Path

import pytest

from tests.processes import CLI, execute, write_script
from tests.runtime.test_launchers import COUNTING, PARENT, each_program, failing_on_rank_1

pytestmark = pytest.mark.slurm


@pytest.fixture
def model(tmp_path):
    return write_script(tmp_path, COUNTING)


def using(library):
    if library == "MPICH":
        return {}
    return {"MPI4PY_LIBMPI": str(next(Path("/usr/lib").glob("*/libmpi.so.40")))}


each_pairing = pytest.mark.parametrize("library, plugin", [("MPICH", "pmi2"), ("Open MPI", "pmix")])


@each_program
@each_pairing
def test_the_tasks_are_one_job(model, program, library, plugin):
    result = execute("srun", f"--mpi={plugin}", "-n2", *program, model, env=using(library))
    copies = 1 if "run" in program else 2
    assert (result.returncode, result.stdout) == (0, "2 True\n" * copies), result.stderr


@pytest.mark.parametrize(
    "library, plugin, right, program",
    [
        ("MPICH", "none", "pmi2", [sys.executable]),
        ("MPICH", "none", "pmi2", [*CLI, "run"]),
        ("MPICH", "pmix", "pmi2", [sys.executable]),
        ("MPICH", "cray_shasta", "pmi2", [*CLI, "run"]),
        ("Open MPI", "none", "pmix", [*CLI, "run"]),
    ],
)
def test_the_wrong_plugin_gives_the_right_one(model, program, library, plugin, right):
    result = execute("srun", f"--mpi={plugin}", "-n2", *program, model, env=using(library))
    assert result.returncode != 0
    assert result.stdout == ""
    assert result.stderr.count(f"srun --mpi={right} -n 2 ") == 1, result.stderr


@each_pairing
@pytest.mark.parametrize("before", ["ir = ", "sys.stdout"], ids=["early", "late"])
def test_an_exception_on_one_task_ends_the_step(tmp_path, library, plugin, before):
    script = failing_on_rank_1(before)
    command = ["srun", f"--mpi={plugin}", "-n2", sys.executable, write_script(tmp_path, script)]
    result = execute(*command, env=using(library), timeout=40)
    assert result.returncode != 0
    assert result.stderr.count("AssertionError") == 1


@pytest.mark.parametrize(
    "library, start",
    [
        ("MPICH", "salloc -n2"),
        ("MPICH", "srun -n1"),
        ("MPICH", "srun -n1 --mpi=pmi2"),
        ("Open MPI", "salloc -n2"),
        ("Open MPI", "srun -n1 --mpi=pmix"),
    ],
)
def test_a_lone_script_starts_its_own_ranks(model, library, start):
    result = execute(*start.split(), sys.executable, model, env=using(library))
    assert (result.returncode, result.stdout) == (0, "3 False\n"), result.stderr


def test_a_batch_script_starts_its_own_ranks_or_calls_mpirun(tmp_path, model):
    output, done = tmp_path / "output", tmp_path / "done"
    mpiexec = Path(sys.executable).with_name("mpiexec")
    lines = [[sys.executable, model], [mpiexec, "-n", 2, *CLI, "run", model], ["touch", done]]
    script = "; ".join(shlex.join(map(str, line)) for line in lines)
    # Submitted from a step of several tasks, whose variables the batch script may inherit.
    first_only = ["srun", "-n2", "sh", "-c", '[ $SLURM_PROCID != 0 ] || "$@"', "sh"]
    submit = ["sbatch", "--export=ALL,REPLICASIM_TEST_JOB=", "-n2", "-o", output, "--wrap", script]
    assert execute(*first_only, *submit).returncode == 0
    while not done.exists():
        time.sleep(0.1)
    assert output.read_text() == "3 False\n2 True\n"


def test_an_interactive_shell_of_several_tasks_starts_its_own_ranks(model):
    shell = ["sh", "-c", '[ ! -t 0 ] || "$@"', "sh", sys.executable, model]
    in_terminal = [sys.executable, "-c", "import pty, sys; pty.spawn(sys.argv[1:])"]
    assert "3 False" in execute(*in_terminal, "srun", "-n2", "--pty", *shell).stdout


def test_tasks_can_be_independent_copies(model):
    result = execute("srun", "-n2", "env", "-u", "SLURM_STEP_NUM_TASKS", sys.executable, model)
    assert result.stdout == "3 False\n" * 2, result.stderr


def test_a_tasks_child_starts_replicas_of_its_own(tmp_path, model):
    parent = [sys.executable, write_script(tmp_path, PARENT, "parent.py")]
    result = execute("srun", "--mpi=pmi2", "-n2", *parent, sys.executable, model)
    assert result.stdout == "3 False\n" + "2 True\n" * 2, result.stderr

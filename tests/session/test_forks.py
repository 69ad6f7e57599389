"""Whatever a forked child does with its copy of a session, the parent's replicas go on."""

import pytest

from tests.processes import execute, write_script
from tests.runtime.ways import WAYS, command

SCRIPT = """
    import os, sys
    import replicasim as rs

    ir = rs.Ir(4)
    with ir.main_graph:
        w = rs.variable(0)
        rs.ops.add_(w, rs.ops.collectives.replicated_all_reduce(rs.constant(1)))

    def say(text):
        print(f"{text}\\n", end="", flush=True)

    def in_child(act):
        if not rs._runtime.launch.environment.speaks():
            return
        if pid := os.fork():
            os.waitpid(pid, 0)
            return
        try:
            say(act())
        except RuntimeError as error:
            say("refused" if "forked" in str(error) else error)
        # This leaves the session's block and runs the exit handlers.
        sys.exit()

    with rs.Session(ir) as session:
        session.run()
        in_child(lambda: session.get_tensor_data(w))
        in_child(session.run)
        in_child(lambda: session.write_variable_data(w, 100))
        in_child(lambda: 1 / 0)
        session.weights_to_host()
        in_child(lambda: session.get_tensor_data(w))
        session.run()
    if rs._runtime.launch.environment.speaks():
        say(session.get_tensor_data(w))
"""


@pytest.mark.parametrize("way", [*WAYS, "bare mpirun"])
def test_a_child_reads_fetched_values_and_is_refused_the_replicas(tmp_path, way):
    result = execute(*command(way, write_script(tmp_path, SCRIPT)), timeout=30)
    assert result.stdout.split() == ["refused"] * 3 + ["4", "8"], result.stderr
    assert (result.returncode, result.stderr.count("Traceback")) == (0, 1)


def test_mpi_outlasts_an_exit_handler_that_came_before_it(tmp_path):
    script = """
        import atexit
        import replicasim as rs

        ir = rs.Ir(4)
        with ir.main_graph:
            w = rs.variable(1)
            rs.ops.collectives.replicated_all_reduce_(w)
        session = rs.Session(ir)
        atexit.register(lambda: print(session.get_tensor_data(w), end=""))
        session.__enter__().run()
    """
    result = execute(*command("bare mpirun", write_script(tmp_path, script)), timeout=30)
    assert (result.stdout, result.returncode) == ("4444", 0), result.stderr

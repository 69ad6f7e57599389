"""The sizes that other tests only stand in for. Run them with `pytest -m huge`."""

import sys

import pytest

from tests.processes import cli, execute, write_script

pytestmark = [pytest.mark.huge, pytest.mark.timeout(1800)]


def test_two_then_sixteen_then_256_replicas_from_one_process(tmp_path):
    script = """
        import numpy as np
        import replicasim as rs
        from replicasim import ops

        for replicas in (2, 16, 256):
            ir = rs.Ir(replicas)
            with ir.main_graph:
                x, y = rs.h2d_stream((), rs.int32), rs.d2h_stream((), rs.int32)
                ops.host_store(y, ops.collectives.replicated_all_reduce(ops.host_load(x)))
            with rs.Session(ir, "ipu_model") as session:
                print(set(session.run({x: np.arange(replicas)})[y].tolist()))
    """
    result = execute(sys.executable, write_script(tmp_path, script), timeout=1700)
    assert result.stdout.split() == ["{1}", "{120}", "{32640}"], result.stderr


@pytest.mark.parametrize("ranks", [None, 2])
@pytest.mark.parametrize("through", ["variable", "stream"])
def test_transfers_over_two_gibibytes(tmp_path, ranks, through):
    script = """
        import sys
        import numpy as np
        import replicasim as rs
        from replicasim import ops

        # More bytes than a C int counts, in a pattern whose period divides no message size.
        data = np.resize(np.arange(1009, dtype=np.float32), 2**29 + 1000)
        ir = rs.Ir(2)
        with ir.main_graph:
            if sys.argv[1] == "variable":
                w = rs.variable(data)
                ops.collectives.replicated_all_reduce_(w)
                inputs = {}
            else:
                stream = rs.h2d_stream(data.shape, rs.float32)
                tail = rs.d2h_stream((5000,), rs.float32)
                total = ops.collectives.replicated_all_reduce_(ops.host_load(stream))
                ops.host_store(tail, total[-5000:])
                inputs = {stream: np.broadcast_to(data, (2, data.size))}
        with rs.Session(ir) as session:
            outputs = session.run(inputs)
        if inputs:
            print((outputs[tail] == 2 * data[-5000:]).all())
        else:
            print(np.array_equal(session.get_tensor_data(w), 2 * data))
    """
    result = cli("run", write_script(tmp_path, script), through, ranks=ranks, timeout=1700)
    assert result.stdout == "True\n", result.stderr

import json
import re

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from tests.processes import EXAMPLES, ROOT, cli

DIGITS = EXAMPLES / "digits.py"


@pytest.mark.parametrize(("flags", "ranks"), [([], 4), (["-n", 3], None)])
def test_it_learns_the_digits_at_any_replica_count(flags, ranks):
    result = cli("run", *flags, DIGITS, ranks=ranks)
    assert (result.returncode, result.stderr) == (0, "")
    (accuracy,) = re.findall(r"held-out images: ([\d.]+)%", result.stdout)
    assert float(accuracy) >= 95
    assert len(re.findall(r" (\d+)/\1 loss", result.stdout)) == 1


def test_its_gradients_cross_in_one_call():
    found = json.loads(cli("schedule", "--json", "-n", 4, DIGITS).stdout)
    assert (found["before_merging"]["mpi_calls"], found["mpi_calls"]) == (6, 1)


@pytest.mark.any_launch
def test_four_replicas_on_quarter_batches_match_one_on_the_whole(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    import digits

    def trained(replicas):
        rng = np.random.default_rng(0)
        ir = rs.Ir(replicas)
        with ir.main_graph:
            weights = [rs.variable(data) for data in digits.initial_weights(rng).values()]
            streams = [
                rs.h2d_stream((32 // replicas, 64), rs.float32),
                rs.h2d_stream((32 // replicas,), rs.int32),
            ]
            _, gradients = digits.loss_and_gradients(*map(ops.host_load, streams), weights)
            for weight, gradient in zip(weights, gradients, strict=True):
                ops.scaled_add_(
                    weight, ops.collectives.replicated_all_reduce(gradient, "mean"), b=-0.1
                )
        with rs.Session(ir) as session:
            for _ in range(10):
                batch = rng.random((32, 64)), rng.integers(10, size=32)
                shapes = [session._full_input_shape(stream.shape) for stream in streams]
                session.run(dict(zip(streams, map(np.reshape, batch, shapes), strict=True)))
        return list(session.get_tensors_data(weights).values())

    for together, alone in zip(trained(4), trained(1), strict=True):
        assert np.abs(alone).max() > 0.01
        np.testing.assert_allclose(together, alone, atol=1e-5)


def test_the_readme_shows_the_small_example_and_it_runs():
    assert (EXAMPLES / "hello.py").read_text() in (ROOT / "README.md").read_text()
    assert cli("run", EXAMPLES / "hello.py").stdout == "[1. 2. 3.]\n"

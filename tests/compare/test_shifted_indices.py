"""Words that the script shifts by the offset of each replica's shard of a vocabulary."""

from functools import partial

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from tests.compare import programs as p


def lookup(mistake):
    n, ir, rng = p.start()
    with ir.main_graph:
        table = p.cut_variable(p.shared_out(rng.normal(size=(8, 3))), "table")
        stream = rs.h2d_stream((6,), rs.int32, "words")
        rows = ops.gather(table, ops.host_load(stream), zero_OOR=True)
        total = ops.collectives.replicated_all_reduce(rows, "mean" if mistake == "mean" else "add")
        p.send(ops.tanh(total), "y")
    words = np.array([0, 7, 2, 5, 5, 3])
    shifted = np.stack([words - first for first in range(0, 8, 8 // n)])
    if mistake == "other words":
        shifted[1:, 1] -= 1
    with rs.Session(ir) as session:
        session.run({stream: shifted.reshape(session._full_input_shape((6,)))})


@pytest.mark.parametrize(
    ("mistake", "verdict"), [(None, "agree"), ("mean", "differ"), ("other words", "not compared")]
)
def test_shifted_words_are_the_same_data(mistake, verdict):
    found = rs.compare(partial(lookup, mistake), replicas=2, steps=1)
    assert found.verdict == verdict and "although" not in str(found), found

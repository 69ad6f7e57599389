import numpy as np
from numpy.testing import assert_array_equal

import replicasim as rs
from replicasim import ops
from tests.harness import evaluate


def test_a_sum_becomes_a_chain_with_the_same_value():
    def program(*ts):
        graph = rs.gir().create_graph(lambda *ts: ops.add_n(ts), *ts)
        results = ops.call(graph, ts)
        assert rs.transforms.decompose_sum(graph) is graph
        assert [node.op.name for node in graph._nodes] == ["add"] * 3
        return results

    (total,) = evaluate(program, 1, [10, 20], [[100], [200]], 1000)
    assert_array_equal(total, np.array([[1111, 1121], [1211, 1221]]))

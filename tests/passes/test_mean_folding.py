import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim._passes.pipeline import compile_ir
from tests.harness import evaluate, store

mean = ops.collectives.replicated_all_reduce


def updates(x, y):
    """A mean that only an update reads, beside one that is also a result."""
    kept = mean(y, "mean")
    return [ops.scaled_add(y, mean(x, "mean"), b=-0.3), ops.scaled_add(x, kept, b=-0.3), kept]


@pytest.mark.parametrize(
    ("replicas", "dtype", "divides"),
    [(4, rs.float32, [True, False]), (3, rs.float32, [True, True]), (4, rs.float16, [True, True])],
)
def test_only_exact_and_unseen_divisions_are_folded(replicas, dtype, divides):
    ir = rs.Ir(replicas)
    with ir.main_graph:
        for result in updates(*(rs.variable([1, 2], dtype) for _ in "xy")):
            store(result)
    (call,) = [step for step in compile_ir(ir, rs.Options()).program.run if step.grouping]
    assert [member.divides for member in call.op.members] == divides


@pytest.mark.any_launch
@pytest.mark.parametrize("merge", [True, False])
def test_folding_changes_no_bit(merge):
    x, y = np.random.default_rng(0).normal(size=(2, 2, 100)).astype(np.float32)
    found = evaluate(updates, x, y, replicas=2, options={"merge": merge})
    b = np.float32(-0.3)
    expected = [y + b * x.mean(axis=0), x + b * y.mean(axis=0), np.stack([y.mean(axis=0)] * 2)]
    np.testing.assert_array_equal(found, expected)

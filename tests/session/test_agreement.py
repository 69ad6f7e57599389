"""What is checked while a program runs: `verify`, and streams that were promised equal."""

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim.errors import RunError
from replicasim.ops import collectives, var_updates
from tests.analysis.findings.programs import alternate, built, load, pairs, weight
from tests.harness import store

VERIFY = rs.Options(verify=True)


def feed(session, *values, length=4):
    """Run with one number for each replica in the only input."""
    (stream,) = session.expected_inputs()
    return session.run({stream: np.float32(values)[..., None].repeat(length, -1)})


def test_verify_names_the_first_variable_the_run_and_the_replicas():
    def build():
        x = load()
        ops.add_(weight("fine"), collectives.replicated_all_reduce(x))
        ops.add_(weight("first"), x)
        ops.add_(weight("second"), x)

    with rs.Session(built(build), options=VERIFY) as session:
        feed(session, 1, 1, 1, 1)
        feed(session, 2, 2, 2, 2)
        message = r"variable 'first' .* after run 3 it has 2 values: replicas 0-1, 3 \| replica 2"
        with pytest.raises(RunError, match=message):
            feed(session, 1, 1, 5, 1)


def test_without_verify_a_difference_passes():
    ir = built(lambda: ops.add_(weight(), load()))
    with rs.Session(ir) as session:
        feed(session, 1, 2, 3, 4)
    assert session.get_tensor_data(ir.main_graph.variables[0]).tolist() == [2] * 4


def test_verify_compares_only_within_groups():
    ir = built(lambda: ops.add_(weight(shape=(2, 4), replica_grouping=alternate()), load()))
    with rs.Session(ir, options=VERIFY) as session:
        feed(session, 1, 2, 1, 2)
        with pytest.raises(RunError, match=r"replica 1 \| replica 3"):
            feed(session, 1, 2, 1, 3)


def test_verify_compares_only_copies_of_one_shard():
    def build():
        _, shard = rs.replica_sharded_variable(np.arange(5.0), name="w", shard_over=2)
        ops.add_(
            shard, collectives.replicated_reduce_scatter(load(shape=(5,)), "add", pairs(), True)
        )

    with rs.Session(built(build), options=VERIFY) as session:
        feed(session, 1, 2, 2, 1, length=5)
        with pytest.raises(RunError, match=r"variable 'w' .* replica 0 \| replica 2"):
            feed(session, 1, 2, 3, 4, length=5)


def test_verify_passes_what_check_passes():
    def build():
        x, total = load(), var_updates.accumulator_zero_(weight("total"))
        ops.add_(weight("own", retrieval_mode="all_replicas"), x)
        ops.add_(weight(), collectives.replicated_all_reduce(ops.add_(total, x)))

    ir = built(build)
    assert rs.check(ir) == []
    with rs.Session(ir, options=VERIFY) as session:
        feed(session, 1, 2, 3, 4)
        assert session.get_tensor_data(ir.main_graph.variables[2]).tolist() == [11] * 4
        feed(session, np.nan, -np.nan, 3, 4)


def test_a_broken_promise_is_refused_before_anything_runs():
    def build():
        group = rs.gir().replica_grouping_from_assignments([0, 1, 1, 0])
        w = weight(retrieval_mode="all_replicas")
        ops.add_(w, load("rate", within=group))

    ir = built(build)
    with rs.Session(ir) as session:
        with pytest.raises(ValueError, match=r"'rate' .* replica 2 differs from replica 1's"):
            feed(session, 1, 2, 3, 1)
        feed(session, 1, 2, 2, 1)
    assert session.get_tensor_data(ir.main_graph.variables[0])[:, 0].tolist() == [2, 3, 3, 2]


def test_a_promise_covers_every_transfer_and_is_about_bits():
    ir = built(lambda: store(load(within=pairs())))
    ir.num_host_transfers = 2
    with rs.Session(ir) as session:
        feed(session, [np.nan, np.nan, 2, 2], [3, 3, 4, 4])
        with pytest.raises(ValueError, match="replica 3 differs from replica 2's"):
            feed(session, [1, 1, 2, 2], [3, 3, 0.0, -0.0])

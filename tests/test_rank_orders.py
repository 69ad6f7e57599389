"""Sharding over a data-parallel axis, wherever that lies among the other axes."""

import itertools
import sys

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim._passes.pipeline import compile_ir
from replicasim._reports.check import findings_of
from replicasim.errors import ProgramError, RunError
from replicasim.ops import collectives
from tests.harness import store

OPTIONS = rs.Options(target=rs.Target(tiles=6), verify=True)
SHAPE = (7, 23)


def along(ir, sizes, axes):
    """The groups in which only these axes vary. `sizes` lists the axes, outermost first."""
    places = itertools.product(*(range(1 if axis in axes else n) for axis, n in sizes.items()))
    numbers = {place: number for number, place in enumerate(places)}
    return ir.replica_grouping_from_assignments(
        [
            numbers[tuple(0 if axis in axes else i for axis, i in zip(sizes, place, strict=True))]
            for place in itertools.product(*map(range, sizes.values()))
        ]
    )


def scatter(t, group):
    return collectives.replicated_reduce_scatter(t, "mean", group, True)


def faults(ir):
    return [(f.code, f.tensor) for f in findings_of(compile_ir(ir, OPTIONS)) if f.is_fault]


class Momentum:
    """A weight and its velocity, which meets no collective. The gradient is `weight * x`."""

    def __init__(self, x, equal, dp, remote, reduce=True):
        self.equal = equal
        shape = (equal.num_groups,) * (equal.num_groups > 1) + SHAPE
        self.data = np.random.default_rng(0).normal(size=(2, *shape)).astype(np.float32)
        how = {"replica_grouping": equal, "shard_over": dp.group_size}
        if remote:
            buffers = [rs.replica_sharded_buffer(shape, rs.float32, **how) for _ in self.data]
            self.variables = [
                rs.remote_replica_sharded_variable(data, buffer, replica_grouping=equal)
                for data, buffer in zip(self.data, buffers, strict=True)
            ]
            w, v = (ops.remote_load(buffer, 0) for buffer in buffers)
        else:
            made = (rs.replica_sharded_variable(data, **how) for data in self.data)
            self.variables, (w, v) = zip(*made, strict=True)
        whole = collectives.replicated_all_gather(w, group=dp)
        self.gathered, gradient = store(whole), whole * x
        if reduce:
            gradient = collectives.replicated_all_reduce(gradient, "mean", equal)
        ops.scaled_add_(v, scatter(gradient, dp), a=0.5)
        ops.scaled_add_(w, v, b=-0.25)
        if remote:
            for buffer, shard in zip(buffers, (w, v), strict=True):
                ops.remote_store(buffer, 0, shard)

    def check(self, session, outputs, x):
        """Compare one run with NumPy, and go on from its result."""
        assignment = np.array(self.equal.assignment)
        w, v = self.data.reshape(2, -1, *SHAPE)
        np.testing.assert_allclose(outputs[self.gathered], w[assignment], atol=1e-5)
        v[:] = 0.5 * v + w * [x[assignment == group].mean(0) for group in range(len(w))]
        w -= 0.25 * v
        for variable, expected in zip(self.variables, self.data, strict=True):
            np.testing.assert_allclose(session.get_tensor_data(variable), expected, atol=1e-5)


def train(ir, placements):
    with ir.main_graph, rs.in_sequence():
        stream = rs.h2d_stream(SHAPE, rs.float32)
        x = ops.host_load(stream)
        models = [Momentum(x, *pair, remote) for pair in placements for remote in (False, True)]
    assert faults(ir) == []
    data = np.random.default_rng(1).normal(size=(ir.replication_factor, *SHAPE))
    with rs.Session(ir, options=OPTIONS) as session:
        for _ in range(2):
            outputs = session.run({stream: data})
            for model in models:
                model.check(session, outputs, data)
                model.data[0] = model.data[0][..., ::-1].copy()
                session.write_variable_data(model.variables[0], model.data[0])


def subsets(axes):
    return [c for n in range(1, len(axes) + 1) for c in itertools.combinations(axes, n)]


@pytest.mark.parametrize("sizes", [{"a": 2, "b": 2, "c": 2}, {"a": 3, "b": 2}])
def test_any_axes_shard_a_weight_that_is_equal_over_any_others(sizes):
    ir = rs.Ir(int(np.prod(list(sizes.values()))))
    pairs = [(equal, dp) for equal in subsets(sizes) for dp in subsets(equal)]
    train(ir, [(along(ir, sizes, equal), along(ir, sizes, dp)) for equal, dp in pairs])


def test_groups_in_no_regular_pattern():
    ir = rs.Ir(8)
    equal = ir.replica_grouping_from_assignments([0, 1, 1, 0, 0, 0, 1, 1])
    dp = ir.replica_grouping_from_assignments([0, 1, 2, 3, 3, 0, 1, 2])
    train(ir, [(equal, dp), (equal, equal), (ir.replica_grouping(), dp)])


def test_check_finds_a_missing_reduction_in_every_order_of_four_axes():
    for order in itertools.permutations({"tp": 2, "cp": 3, "dp": 4, "pp": 2}.items()):
        ir, sizes = rs.Ir(48), dict(order)
        equal, dp = along(ir, sizes, ("tp", "cp", "dp")), along(ir, sizes, ("dp",))
        with ir.main_graph, rs.in_sequence():
            x = ops.host_load(rs.h2d_stream(SHAPE, rs.float32))
            Momentum(x, equal, dp, remote=False)
            assert faults(ir) == []
            wrong = Momentum(x, equal, dp, remote=False, reduce=False)
        found = faults(ir)
        assert found and set(found) <= {("diverging-variable", v.name) for v in wrong.variables}


def test_verify_compares_the_copies_of_a_strided_shard():
    ir = rs.Ir(4)
    with ir.main_graph, rs.in_sequence():
        stream = rs.h2d_stream((), rs.float32)
        x = ops.host_load(stream)
        Momentum(x, ir.replica_grouping(), ir.replica_grouping(2), remote=False, reduce=False)
    with rs.Session(ir, options=OPTIONS) as session:
        session.run({stream: np.float32([1, 2, 2, 1])})
        with pytest.raises(RunError, match=r"replica 0 \| replica 1"):
            session.run({stream: np.float32([1, 2, 1, 2])})


def test_each_replicas_row_comes_from_its_strided_group():
    ir, data = rs.Ir(4), np.arange(70, dtype=np.float32).reshape(7, 10)
    with ir.main_graph:
        dp = ir.replica_grouping(2)
        w, shard = rs.replica_sharded_variable(data, shard_over=2, retrieval_mode="all_replicas")
        offsets = rs.variable(np.stack([data, 2 * data]), replica_grouping=dp)
        shard += collectives.replica_sharded_slice(offsets, dp)
    with rs.Session(ir) as session:
        session.run()
    np.testing.assert_array_equal(session.get_tensor_data(w), [2 * data, 3 * data] * 2)


@pytest.mark.parametrize("lengths", [(6, 10), (2, 6), (2, 2)])
def test_the_plain_gather_of_a_bucket_decides(lengths):
    ir, data = rs.Ir(4), [np.arange(n, dtype=np.float32) + 10 * i for i, n in enumerate(lengths)]
    with ir.main_graph:
        shards = [rs.replica_sharded_variable(d, shard_over=2)[1] for d in data]
        bucket = ops.concat(shards)
        gathered = store(collectives.replicated_all_gather(bucket, group=ir.replica_grouping(2)))
    with rs.Session(ir) as session:
        found = session.run()[gathered].reshape(4, 2, -1)
    np.testing.assert_array_equal(found, [np.hstack([d.reshape(2, -1) for d in data])] * 4)


def test_state_that_meets_its_weight_only_across_a_second_sharding():
    ir, data = rs.Ir(4), np.arange(8, dtype=np.float32)
    tp, dp = ir.replica_grouping(group_size=2), ir.replica_grouping(2)
    with ir.main_graph, rs.in_sequence():
        (_, w), (_, step) = (rs.replica_sharded_variable(d, shard_over=2) for d in (data, 9 * data))
        half = collectives.replicated_reduce_scatter(step, "mean", tp)
        w += collectives.replicated_all_gather(half, group=tp).reshape(w.shape)
        gathered = store(collectives.replicated_all_gather(w, group=dp))
    with rs.Session(ir) as session:
        np.testing.assert_array_equal(session.run()[gathered], [10 * data] * 4)


def test_the_default_order_stays_where_nothing_asks_for_another():
    ir = rs.Ir(4)
    with ir.main_graph:
        (_, alone), (_, moved) = (
            rs.replica_sharded_variable(np.arange(4), shard_over=2) for _ in "ab"
        )
        collectives.replicated_all_gather(moved, group=ir.replica_grouping(2))
        streams = store(alone), store(moved)
    with rs.Session(ir) as session:
        outputs = session.run()
    assert [outputs[s][:, 0].tolist() for s in streams] == [[0, 2, 0, 2], [0, 0, 2, 2]]


def here():
    return f"test_rank_orders.py:{sys._getframe(1).f_lineno}"


def test_collectives_that_disagree_are_refused_with_both_lines():
    ir = rs.Ir(4)
    with ir.main_graph:
        _, shard = rs.replica_sharded_variable(np.ones(8), shard_over=2)
        whole, one = collectives.replicated_all_gather(shard, group=ir.replica_grouping(2)), here()
        pairs = ir.replica_grouping(group_size=2)
        cut, two = collectives.replica_sharded_slice(whole, pairs), here()
        shard += cut
    words = rf"{two}: .* has shard 1 on replica 1, but .*\({one}\) has shard 0 of the same data"
    with pytest.raises(ProgramError, match=words):
        compile_ir(ir, OPTIONS)


def test_a_gather_across_the_variables_groups_is_refused_with_both_lines():
    ir = rs.Ir(4)
    pairs, data = ir.replica_grouping(group_size=2), np.ones((2, 8))
    with ir.main_graph:
        (_, shard), one = rs.replica_sharded_variable(data, replica_grouping=pairs), here()
        _, two = collectives.replicated_all_gather(shard, group=pairs.transpose()), here()
    words = rf"{two}: .* on replicas 0 and 2, but variable 't' \({one}\) has different values"
    with pytest.raises(ProgramError, match=words):
        compile_ir(ir, OPTIONS)

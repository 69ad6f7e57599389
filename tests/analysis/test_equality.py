import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim._analysis.equality import Equality
from replicasim._analysis.partitions import Partition, Partitions
from replicasim._passes.pipeline import compile_ir
from replicasim.ops import collectives, var_updates

ALL, NONE = [[0, 1, 2, 3]], [[0], [1], [2], [3]]
PAIRS, ALTERNATE = [[0, 1], [2, 3]], [[0, 2], [1, 3]]


def snapshot(t):
    return ops.reshape(t, t.shape)


def partitions_of(ir, snapshots):
    written = compile_ir(ir, rs.Options()).written
    equality = Equality(written.program)
    last = {version.view.buffer: version for version in equality.ssa.all if version.step}
    return [equality[last[written.tensors[t].buffer]] for t in snapshots]


def sets(build):
    """Among four replicas, the sets within which what `build` returns is proved equal."""
    ir = rs.Ir(4)
    with ir.main_graph:
        result = snapshot(build())
    return partitions_of(ir, [result])[0].sets


def grouping(assignment):
    return rs.gir().replica_grouping_from_assignments(map(int, assignment))


def load(within=None, shape=(4,), dtype=rs.float32):
    return ops.host_load(rs.h2d_stream(shape, dtype, equal_within=within and grouping(within)))


def ones():
    return rs.constant(np.ones(4, np.float32))


def graph_of(function, *inputs):
    return rs.gir().create_graph(function, *inputs)


def test_sources():
    assert sets(ones) == ALL
    assert sets(load) == NONE
    assert sets(lambda: load("0101")) == ALTERNATE
    assert sets(lambda: rs.variable(np.ones((2, 4)), replica_grouping=grouping("0011"))) == PAIRS


def test_an_op_keeps_what_all_its_inputs_share():
    assert sets(lambda: load("0011") * ones()) == PAIRS
    assert sets(lambda: load("0011") * load("0101")) == NONE


@pytest.mark.parametrize(
    "collective", [collectives.replicated_all_reduce, collectives.replicated_all_gather]
)
def test_a_collective_makes_groups_equal_and_joins_those_that_match(collective):
    assert sets(lambda: collective(load(), group=grouping("0110"))) == [[0, 3], [1, 2]]
    assert sets(lambda: collective(load("0101"), group=grouping("0011"))) == ALL
    # The same members in another order gather, and round, differently.
    assert sets(lambda: collective(load("0110"), group=grouping("0011"))) == PAIRS


@pytest.mark.parametrize(
    "cut",
    [
        collectives.replicated_reduce_scatter,
        collectives.replicated_slice,
        collectives.replica_sharded_slice,
    ],
)
def test_a_cut_leaves_only_members_at_one_position_equal(cut):
    assert sets(lambda: cut(ones(), group=grouping("0011"))) == ALTERNATE
    assert sets(lambda: cut(load("0011"), group=grouping("0011"))) == NONE


def test_a_write_reaches_every_alias_but_no_earlier_copy():
    def build(pick):
        t = ones() + 1
        alias, copy = ops.transpose_(ops.reshape_(t, (2, 2))), snapshot(t)
        ops.add_(t, load("0011"))
        return pick(alias, copy)

    assert sets(lambda: build(lambda alias, copy: alias)) == PAIRS
    assert sets(lambda: build(lambda alias, copy: copy)) == ALL


def test_a_whole_write_replaces_what_is_known_and_a_partial_one_does_not():
    def reduce_through(view):
        collectives.replicated_all_reduce_(view(t := load()))
        return t

    assert sets(lambda: reduce_through(lambda t: ops.transpose_(ops.reshape_(t, (2, 2))))) == ALL
    assert sets(lambda: reduce_through(lambda t: ops.slice_(t, 0, 2))) == NONE


def test_remote_entries_are_kept_apart():
    def build(offset, overwrite=None):
        buffer = rs.remote_buffer((4,), rs.float32, entries=2)
        ops.remote_store(buffer, 0, ones())
        ops.remote_store(buffer, 1, load("0011"))
        if overwrite:
            ops.remote_store(buffer, load(overwrite, (), rs.int32), ones())
        return ops.remote_load(buffer, offset())

    assert sets(lambda: build(lambda: 0)) == ALL
    assert sets(lambda: build(lambda: 1)) == PAIRS
    assert sets(lambda: build(lambda: load("0000", (), rs.int32))) == PAIRS
    assert sets(lambda: build(lambda: load("0101", (), rs.int32))) == NONE
    assert sets(lambda: build(lambda: 0, overwrite="0101")) == ALTERNATE


def test_entries_are_lumped_when_following_them_would_be_quadratic(monkeypatch):
    monkeypatch.setattr("replicasim._analysis.ssa._MOST_ENTRY_TOUCHES", 0)

    def build():
        buffer = rs.remote_buffer((4,), rs.float32, entries=2)
        ops.remote_store(buffer, 1, load("0011"))
        ops.remote_store(buffer, 0, ones())
        return ops.remote_load(buffer, load("0000", (), rs.int32))

    assert sets(build) == PAIRS


def test_what_a_branch_returns_depends_on_its_condition():
    def build(within):
        then, otherwise = graph_of(ones), graph_of(lambda: ones() + 1)
        return ops.conditional(load(within, (), rs.bool), then, otherwise)[0]

    assert sets(lambda: build("0000")) == ALL
    assert sets(lambda: build("0011")) == PAIRS


def test_a_load_that_only_some_replicas_make_puts_a_stream_out_of_step():
    def build():
        rs.gir().num_host_transfers = 2
        stream = rs.h2d_stream((4,), rs.float32, equal_within=grouping("0000"))
        skip = graph_of(lambda: ops.host_load(stream))
        ops.conditional(load("0011", (), rs.bool), skip, graph_of(ones))
        return ops.host_load(stream)

    assert sets(build) == PAIRS


@pytest.mark.parametrize(("count", "expected"), [(1, ALL), (3, PAIRS)])
def test_a_difference_travels_round_a_loop(count, expected):
    def build():
        inputs = ones(), ones(), load("0011")
        return ops.repeat(graph_of(lambda a, b, c: (b, c, a), *inputs), count, *inputs)[0]

    assert sets(build) == expected


def test_a_difference_travels_from_one_run_to_the_next():
    def build():
        a, b = rs.variable(np.ones(4)), rs.variable(np.ones(4))
        before = snapshot(a)
        var_updates.copy_var_update_(a, b)
        var_updates.copy_var_update_(b, load("0101"))
        return before

    assert sets(build) == ALTERNATE


@pytest.mark.parametrize(("deterministic", "expected"), [(False, NONE), (True, ALL)])
def test_a_users_op_is_equal_only_if_it_says_so(deterministic, expected):
    assert sets(lambda: ops.custom_op(np.negative, deterministic=deterministic)(ones())) == expected


def nested_program(replicas, depth):
    """Loops in loops, each of which hands a difference on by one place an iteration."""
    ir = rs.Ir(replicas)

    def body(level, a, b, c):
        if level:
            a, b, c = ops.repeat(graph_of(lambda *ts: body(level - 1, *ts), a, b, c), 2, a, b, c)
        pairs = ir.replica_grouping(group_size=2)
        return b, c, a + collectives.replicated_all_reduce(c, group=pairs)

    with ir.main_graph:
        body(depth, ones(), ones(), load())
    return compile_ir(ir, rs.Options()).written.program


def test_work_grows_with_neither_the_nesting_nor_the_replicas(monkeypatch):
    calls = {"meets": 0, "tables": 0}

    def count(name, owner, method):
        original = getattr(owner, method)

        def counting(*arguments):
            calls[name] += 1
            return original(*arguments)

        monkeypatch.setattr(owner, method, counting)

    count("meets", Partition, "__and__")
    count("tables", Partitions, "by")

    def work(replicas, depth):
        program = nested_program(replicas, depth)
        calls.update(meets=0, tables=0)
        Equality(program)
        return dict(calls)

    shallow, deep, wide = work(4, 10), work(4, 30), work(4096, 30)
    assert deep["meets"] < 4 * shallow["meets"]
    assert wide == deep
    assert deep["tables"] == shallow["tables"]

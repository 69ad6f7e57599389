"""Branches that are decided at compile time, on real ranks."""

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim._program.program import walk
from replicasim.errors import KernelError
from replicasim.ops.collectives import replicated_all_reduce, replicated_permute
from tests.passes.programs import compiled, exchanges, labels, load, weight
from tests.pipelines import WIDTH, Pipeline, on, repeated, trained, where

pytestmark = pytest.mark.timeout(120)


def bump(w):
    w += 1


def members(program):
    return [list(part.members) for part in program.by_role()]


def held(program):
    return [[slot.name for slot in part.variables] for part in program.by_role()]


def test_replica_index_is_the_position_in_the_group():
    ir = rs.Ir(4)
    with ir.main_graph:
        out = rs.d2h_stream((3,), rs.int32)
        groups = (
            None,
            ir.replica_grouping(stride=2),
            ir.replica_grouping_from_assignments([0, 1, 1, 0]),
        )
        ops.host_store(out, ops.concat([ops.replica_index(g).reshape((1,)) for g in groups]))
    with rs.Session(ir) as session:
        assert session.run()[out].T.tolist() == [[0, 1, 2, 3], [0, 0, 1, 1], [0, 0, 1, 1]]
    assert rs.compile(ir).schedule()["mpi_calls"] == 0


def through_a_loop(i):
    graph = rs.gir().create_graph(lambda i: i * 1, i)
    return ops.repeat(graph, 10**9, i)[0]


def through_a_branch(i):
    then, otherwise = (rs.gir().create_graph(f, i) for f in (lambda i: i * 0, lambda i: i * 0 + 1))
    return ops.conditional(ops.equal(i, 1), then, otherwise, [i], [i])[0]


def through_a_part(i):
    pair = ops.init((2,), rs.int32)
    ops.add_(ops.slice_(pair, 1, 2), i)
    return ops.sum(pair)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (lambda i: i % 2, [[0, 2], [1, 3]]),
        (lambda i: ops.cast(ops.cast(i, rs.float16) * 0.4, rs.int32), [[0, 1, 2], [3]]),
        (lambda i: ops.gather(rs.constant([5, 1, 1, 7], rs.int32), i), [[0, 3], [1, 2]]),
        (lambda i: ops.call(rs.gir().create_graph(lambda i: i - 1, i), i)[0], [[0, 1, 3], [2]]),
        (through_a_loop, [[0, 2, 3], [1]]),
        (through_a_branch, [[0, 2, 3], [1]]),
        (through_a_part, [[0, 2, 3], [1]]),
    ],
)
def test_arithmetic_on_the_index_is_decided(value, expected):
    program = compiled(lambda: where(ops.equal(value(ops.replica_index()), 1), bump, weight()))
    assert members(program) == expected
    assert "conditional" not in labels(program)


@pytest.mark.parametrize(
    "value",
    [
        lambda i: i + rs.variable(0, rs.int32),
        lambda i: i + load(shape=(), dtype=rs.int32),
        lambda i: replicated_all_reduce(i),
        lambda i: ops.repeat(rs.gir().create_graph(lambda i: i + 1, i), 2, i)[0],
    ],
)
def test_what_a_run_can_change_is_left_to_the_run(value):
    program = compiled(lambda: where(ops.equal(value(ops.replica_index()), 1), bump, weight()))
    assert not program.roles
    assert "conditional" in labels(program)


def test_a_branch_that_all_take_leaves_one_role():
    program = compiled(lambda: where(ops.equal(ops.replica_index() * 0, 0), bump, weight()))
    assert not program.roles
    assert labels(program) == ["add_"]


def test_a_role_has_memory_only_for_its_own_variables():
    def build():
        on(0, bump, weight("small", (16,)))
        on(1, bump, weight("large", (1024,)))
        weight("unused")

    program = compiled(build, 3)
    assert held(program) == [["small"], ["large"], []]
    assert [role.memory.persistent_bytes for role in program.roles] == [64, 4096, 0]


def test_a_variable_that_an_else_branch_hands_back_is_not_held():
    def build():
        ir, w = rs.gir(), weight()
        then, otherwise = ir.create_graph(lambda w: w + 1, w), ir.create_graph(lambda w: w, w)
        (new,) = ops.conditional(ops.equal(ops.replica_index(), 1), then, otherwise, [w], [w])
        ops.var_updates.copy_var_update_(w, new)

    assert held(compiled(build, 2)) == [[], ["w"]]


def test_variables_and_streams_of_one_role():
    ir = rs.Ir(4)
    with ir.main_graph:
        stages, pairs = ir.replica_grouping(stride=2), ir.replica_grouping(group_size=2)
        x = rs.h2d_stream((), rs.float32, equal_within=ir.replica_grouping())
        y = rs.d2h_stream((), rs.float32)
        plain, unused = rs.variable(1.0), rs.variable(7.0)
        grouped = rs.variable([10.0, 20.0], replica_grouping=pairs)
        every = rs.variable(5.0, retrieval_mode="all_replicas")
        buffer = rs.remote_buffer((), rs.float32, 2)
        remote = [rs.remote_variable(np.float32(3), buffer, entry) for entry in range(2)]

        def last(*variables):
            step = ops.host_load(x)
            for v in variables:
                v += step
            ops.remote_store(buffer, 1, ops.remote_load(buffer, 1) + step)
            ops.host_store(y, variables[0])

        on(0, lambda: ops.remote_store(buffer, 0, ops.remote_load(buffer, 0) * 2), group=stages)
        on(1, last, plain, grouped, every, group=stages)
    assert rs.check(ir) == []
    with rs.Session(ir, options={"verify": True}) as session:
        data = {x: np.float32([8, 9, 2, 2])}
        assert session.run(data)[y].tolist() == [0, 0, 3, 3]
        session.write_variable_data(plain, np.float32(100))
        assert session.run(data)[y].tolist() == [0, 0, 102, 102]
    found = [session.get_tensor_data(v).tolist() for v in (plain, unused, grouped, every, *remote)]
    assert found == [102, 7, [10, 24], [9, 9, 9, 9], 12, 7]


@pytest.mark.parametrize(
    ("stages", "micro_batches", "dp", "tp"),
    [(2, 3, 2, 1), (2, 1, 1, 2), (4, 6, 1, 1), (4, 2, 1, 1)],
)
def test_a_pipeline_trains_as_numpy_does(stages, micro_batches, dp, tp):
    model = Pipeline(stages, micro_batches, dp, tp)
    batches = np.random.default_rng(0).normal(size=(micro_batches, dp, 2, WIDTH)).astype(np.float32)
    data = np.tile(batches.repeat(tp, 1), (1, stages, 1, 1))
    with rs.Session(model.ir, options={"verify": True}) as session:
        session.run({model.x: data if micro_batches > 1 else data[0]})
    expected = [w for pair in trained(stages, batches) for w in pair]
    for index, (w, whole) in enumerate(zip(model.weights, expected, strict=True)):
        found = session.get_tensor_data(w)
        found = np.concatenate(found, 1 - index % 2) if tp > 1 else found
        np.testing.assert_allclose(found, whole, atol=1e-5)


def test_calls_merge_inside_a_role_but_not_between_roles():
    def build():
        stages, inside = (
            rs.gir().replica_grouping(stride=2),
            rs.gir().replica_grouping(group_size=2),
        )

        def stage(chained):
            a, b, c, d = (load(name) for name in "abcd")
            first = replicated_all_reduce(a, "mean", stages)
            replicated_all_reduce(ops.add_(b, first) if chained else b, "mean", stages)
            replicated_all_reduce(c, group=inside)
            replicated_all_reduce(d * 2, group=inside)

        on(0, lambda: stage(False), group=stages)
        on(1, lambda: stage(True), group=stages)

    for part in compiled(build).by_role():
        assert list(map(len, exchanges(part))) == [1, 1, 2]
        assert [step.shared for step in walk(part.run) if step.grouping] == [True, True, False]


@pytest.mark.parametrize("chained", [False, True])
def test_roles_that_make_the_same_calls_merge_them_if_all_can(chained):
    ir = rs.Ir(2)
    with ir.main_graph:
        y = rs.d2h_stream((), rs.float32)

        def role(chained):
            a = replicated_all_reduce(rs.constant(1.0)) * 2
            ops.host_store(y, a + replicated_all_reduce(a if chained else rs.constant(4.0)))

        on(0, lambda: role(False))
        on(1, lambda: role(chained))
    assert [role["mpi_calls"] for role in rs.compile(ir).schedule()["roles"]] == [1 + chained] * 2
    with rs.Session(ir) as session:
        assert session.run()[y].tolist() == [12, 12]


def test_a_failure_in_one_stage_ends_the_run_in_step():
    @ops.custom_op
    def positive(x):
        if x.min() < 0:
            raise ValueError("below zero")
        return x

    ir = rs.Ir(3)
    with ir.main_graph:
        x, y = rs.h2d_stream((2,), rs.float32), rs.d2h_stream((2,), rs.float32)

        def passed(t, source):
            return replicated_permute(t, [(source, source + 1)])

        def first():
            repeated(3, lambda t: passed(t, 0), ops.host_load(x))

        def received(source):
            return passed(ops.init((2,), rs.float32), source)

        def last():
            repeated(2, lambda: received(1))
            ops.host_store(y, received(1))

        on(0, first)
        on(1, lambda: repeated(3, lambda: passed(positive(received(0)), 1)))
        on(2, last)
    with rs.Session(ir, options={"timeout": 30}) as session:
        with pytest.raises(KernelError, match="failed on replica 1: ValueError: below zero"):
            session.run({x: -np.ones((3, 2), np.float32)})
        assert session.run({x: np.ones((3, 2), np.float32)})[y].tolist() == [[0, 0], [0, 0], [1, 1]]


def test_gradients_pass_through_stages_and_the_transfer_between_them():
    ir = rs.Ir(2)

    def in_stage(stage, f, x, w):
        then, otherwise = ir.create_graph(f, x, w), ir.create_graph(lambda x: x * 0, x)
        return ops.conditional(ops.equal(ops.replica_index(), stage), then, otherwise, [x, w], [x])[
            0
        ]

    def model(x, a, b):
        sent = replicated_permute(in_stage(0, lambda x, a: x * a, x, a), [(0, 1)])
        return in_stage(1, lambda x, b: x * x * b, sent, b)

    with ir.main_graph:
        x, a, b = rs.constant(2.0), rs.variable(3.0, name="a"), rs.variable(5.0, name="b")
        graph = ir.create_graph(model, x, a, b)
        info = rs.transforms.autodiff(graph, grads_required=graph.inputs[1:])
        site = ops.call_with_info(graph, x, a, b)
        gradients = ops.call(info.graph, rs.constant(1.0), inputs_dict=info.inputs_dict(site))
        for stage, (w, g) in enumerate(zip((a, b), gradients, strict=True)):
            on(stage, lambda w, g: ops.add_(w, g), w, g)
    assert held(rs.compile(ir)._program) == [["a"], ["b"]]
    with rs.Session(ir) as session:
        session.run()
    assert [session.get_tensor_data(w) for w in (a, b)] == [3 + 2 * 6 * 5 * 2, 5 + 36]


def test_a_branch_of_the_run_may_hold_a_call_between_roles():
    ir = rs.Ir(2)
    with ir.main_graph:
        go, y = rs.h2d_stream((), rs.bool), rs.d2h_stream((), rs.float32)

        def stage(value):
            then = ir.create_graph(lambda: replicated_all_reduce(rs.constant(value)))
            otherwise = ir.create_graph(lambda: rs.constant(value))
            ops.host_store(y, ops.conditional(ops.host_load(go), then, otherwise)[0])

        on(0, lambda: stage(1.0))
        on(1, lambda: stage(2.0))
    assert [finding.code for finding in rs.check(ir)] == ["divergent-branch"]
    assert rs.check(ir, equal_streams=[go]) == []
    with rs.Session(ir) as session:
        assert session.run({go: np.array([True, True])})[y].tolist() == [3, 3]
        assert session.run({go: np.array([False, False])})[y].tolist() == [1, 2]


@pytest.mark.parametrize("across_stages", [False, True])
def test_a_stage_keeps_its_sharded_variable(across_stages):
    ir = rs.Ir(4)
    with ir.main_graph:
        inside = ir.replica_grouping(group_size=2)
        group = ir.replica_grouping() if across_stages else inside
        w, shard = rs.replica_sharded_variable(
            np.arange(10.0), name="w", shard_over=group.group_size
        )

        def double(shard):
            if not across_stages:
                shard = ops.add_(
                    shard,
                    ops.collectives.replica_sharded_slice(
                        ops.collectives.replicated_all_gather(shard, group=group), group
                    ),
                )
            ops.add_(shard, rs.constant(0.0))

        on(1, double, shard, group=inside.transpose())
    assert held(rs.compile(ir)._program) == [["w"] * across_stages, ["w"]]
    assert rs.check(ir) == []
    with rs.Session(ir, options={"verify": True}) as session:
        session.run()
    assert session.get_tensor_data(w).tolist() == list(np.arange(10.0) * (2 - across_stages))


def test_a_chain_of_else_branches_gives_each_stage_its_own_variable():
    def chain(stage, first, *rest):
        on(stage, bump, first)
        if rest:
            later = ops.greater(ops.replica_index(), rs.constant(stage, rs.int32))
            where(later, lambda *rest: chain(stage + 1, *rest), *rest)

    program = compiled(lambda: chain(0, *(weight(f"w{s}") for s in range(16))), 32)
    assert held(program) == [[f"w{s}"] for s in range(16)] + [[]]

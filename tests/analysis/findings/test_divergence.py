import dataclasses

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim.ops import var_updates
from replicasim.ops.collectives import (
    replica_sharded_slice,
    replicated_all_gather,
    replicated_all_reduce,
    replicated_all_reduce_,
    replicated_reduce_scatter,
    replicated_slice,
)
from tests.analysis.findings.programs import (
    alternate,
    built,
    findings,
    graph_of,
    line_of,
    load,
    pairs,
    summary,
    weight,
)

DIVERGES = [("diverging-variable", "w")]


def unreduced():
    w = weight()
    ops.add_(w, load() * w)
    var_updates.accumulator_scale_(w, 0.9)


def test_a_missing_all_reduce_is_reported_at_the_update_with_its_origin():
    (finding,) = findings(unreduced)
    assert (finding.code, finding.tensor, finding.file) == ("diverging-variable", "w", __file__)
    assert line_of(finding) == "ops.add_(w, load() * w)"
    assert finding.is_fault
    first, start, remedy, _ = finding.message.splitlines()
    assert first.startswith("variable 'w' should be equal on replicas 0-3")
    assert start.startswith("The difference starts at stream 'images' (programs.py:")
    assert remedy.startswith("Reduce the gradient over all 4 replicas")
    assert '"mean"' not in remedy and '"add"' not in remedy
    assert str(finding).startswith(f"test_divergence.py:{finding.line}: variable 'w'")
    with pytest.raises(dataclasses.FrozenInstanceError):
        finding.line = 1


def test_one_replica_cannot_diverge():
    assert summary(unreduced, replicas=1) == []


def test_checking_leaves_the_ir_open_to_changes():
    ir = built(lambda: ops.add_(weight(), replicated_all_reduce(load())))
    assert rs.check(ir) == []
    with ir.main_graph:
        ops.add_(weight("v"), load("labels"))
    assert [finding.tensor for finding in rs.check(ir)] == ["v"]


def test_a_reduction_over_the_wrong_grouping_is_named():
    (finding,) = findings(lambda: ops.add_(weight(), replicated_all_reduce(load(), group=pairs())))
    assert "over stride 1, size 2 does not remove it" in finding.message
    assert "Give the reduction at test_divergence.py" in finding.message


def test_reductions_over_two_axes_make_one_over_all():
    def build():
        partial = replicated_all_reduce(load(), group=pairs())
        ops.add_(weight(), replicated_all_reduce(partial, group=alternate()))

    assert summary(build) == []


def test_a_long_list_of_replicas_is_cut_short():
    def build():
        ops.add_(weight(shape=(2, 4), replica_grouping=alternate()), load())

    (finding,) = findings(build, replicas=4096)
    assert "replicas 0, 2, 4, 6, 8, 10, 12, 14 and 2,040 more" in finding.message
    assert "ir.replica_grouping(stride=2, group_size=2048)" in finding.message


def tensor_parallel(join=True, data_parallel=alternate):
    x = load(shape=(2, 4), within=pairs())
    split, bias = weight("split", (2, 4, 4), replica_grouping=alternate()), weight("bias")
    y = replicated_all_reduce(x @ split, group=pairs()) if join else x @ split
    ops.add_(split, replicated_all_reduce(x.T @ y, group=data_parallel()))
    ops.add_(bias, replicated_all_reduce(ops.sum(y, 0), group=alternate()))


def test_tensor_parallelism():
    assert summary(tensor_parallel) == []
    (finding,) = findings(lambda: tensor_parallel(join=False))
    assert finding.tensor == "bias"
    assert "starts at variable 'split'" in finding.message
    assert "All-reduce the partial results" in finding.message
    assert findings(lambda: tensor_parallel(data_parallel=pairs))[0].tensor == "split"


def test_a_stream_that_is_equal_by_intent():
    def build(within=lambda: None):
        rate = load("rate", (), within=within())
        ops.add_(weight(), rate * replicated_all_reduce(load()))

    (finding,) = findings(build)
    assert "check --equal-stream rate" in finding.message
    assert "Reduce the gradient" not in finding.message
    assert summary(build, equal_streams=["rate"]) == summary(build, equal_streams="rate") == []
    assert summary(lambda: build(rs.gir().replica_grouping)) == []
    assert summary(lambda: build(pairs)) == DIVERGES


def test_an_equal_stream_must_be_an_input_of_the_ir():
    ir, other = built(unreduced), built(unreduced)
    assert rs.check(ir, equal_streams=[ir._streams["images"]]) == []
    for stream in ("image", other._streams["images"]):
        with pytest.raises(ValueError, match=r"no input stream .* It has 'images'"):
            rs.check(ir, equal_streams=[stream])


def test_the_root_comes_first_and_its_consequences_point_to_it():
    def build():
        weights = [weight(name, (4, 4)) for name in ("a", "b", "c")]
        x = load(shape=(2, 4))
        gradients = [(x @ w).T @ x for w in weights]
        gradients[::2] = map(replicated_all_reduce, gradients[::2])
        norm = ops.sqrt(ops.add_n(ops.sum(g * g) for g in gradients))
        for w, g in zip(weights, gradients, strict=True):
            ops.add_(w, g / norm)

    root, *others = findings(build)
    assert [root.tensor, *(finding.tensor for finding in others)] == ["b", "a", "c"]
    assert "Reduce the gradient" in root.message
    for finding in others:
        assert "follows from the difference that reaches 'b'" in finding.message
        assert "Reduce" not in finding.message


def test_separate_omissions_each_get_their_own_advice():
    def build():
        x = load(shape=(2, 4))
        for w in (weight("a", (4, 4)), weight("b", (4, 4))):
            ops.add_(w, (x @ w).T @ x)

    assert ["Reduce the gradient" in finding.message for finding in findings(build)] == [True, True]


@pytest.mark.parametrize("zeroed", ["before", "after", "never"])
def test_gradient_accumulation(zeroed):
    def accumulate(total: rs.TensorByRef):
        var_updates.accumulate_(total, load())

    def build():
        total, steps = weight("total"), rs.variable(0, name="steps")
        if zeroed == "before":
            var_updates.accumulator_zero_(total)
        ops.repeat(graph_of(accumulate, total), 4, total)
        ops.add_(weight(), replicated_all_reduce(total))
        ops.increment_mod_(steps, 1, 100)
        if zeroed == "after":
            var_updates.accumulator_scale_(total, 0)

    assert summary(build) == ([("diverging-variable", "total")] if zeroed == "never" else [])


def test_a_total_that_only_the_host_reads_must_agree():
    def build(**how):
        var_updates.accumulate_(var_updates.accumulator_zero_(weight(**how)), load())

    assert summary(build) == DIVERGES
    assert summary(lambda: build(retrieval_mode="all_replicas")) == []


def test_a_variable_read_from_all_replicas_can_be_the_way_to_another():
    def build():
        own = ops.add_(weight("own", retrieval_mode="all_replicas"), load())
        ops.add_(weight(), own)

    assert summary(build) == DIVERGES


def test_remote_variables_are_judged_entry_by_entry():
    def build():
        buffer = rs.remote_buffer((4,), rs.float32, entries=2)
        for entry, change in enumerate([replicated_all_reduce(load()), load("labels")]):
            rs.remote_variable(np.ones(4), buffer, entry, name=f"w{entry}")
            ops.remote_store(buffer, entry, ops.remote_load(buffer, entry) + change)

    (finding,) = findings(build)
    assert finding.tensor == "w1"
    assert line_of(finding).startswith("ops.remote_store")


@pytest.mark.parametrize("across_copies", [True, False])
def test_copies_of_one_shard_must_agree(across_copies):
    def build():
        _, shard = rs.replica_sharded_variable(np.ones(4), name="w", shard_over=2)
        change = replicated_reduce_scatter(load(), "add", pairs(), True)
        ops.add_(
            shard, replicated_all_reduce(change, group=alternate()) if across_copies else change
        )

    assert summary(build) == ([] if across_copies else DIVERGES)


def test_a_forgotten_all_gather_is_blamed_on_the_slice():
    (finding,) = findings(
        lambda: ops.add_(weight(shape=()), ops.sum(replicated_slice(weight("v"))))
    )
    assert "starts at replicated_slice" in finding.message


def test_an_op_that_is_not_deterministic_is_named():
    (finding,) = findings(lambda: ops.add_(weight(), ops.custom_op(np.negative)(weight("v"))))
    assert "starts at negative" in finding.message
    assert "declare it deterministic" in finding.message


@pytest.mark.parametrize("cut", [replica_sharded_slice, replicated_slice])
def test_unreduced_slice(cut):
    (finding,) = findings(lambda: cut(load()))
    assert (finding.code, finding.tensor) == ("unreduced-slice", "images_in")
    assert "replicated_reduce_scatter" in finding.message
    assert summary(lambda: cut(replicated_all_reduce(load()))) == []
    assert summary(lambda: cut(load(within=pairs()), group=pairs())) == []
    assert summary(lambda: cut(load(within=pairs()), group=alternate())) != []


def branch(condition, group=None):
    x = load()
    inner = graph_of(lambda t: replicated_all_gather(t, group=group)[:4], x)
    looped = graph_of(lambda t: ops.repeat(inner, 2, t)[0], x)
    ops.conditional(condition, graph_of(lambda t: t + 1, x), looped, [x], [x])


def test_divergent_branch():
    def flag(within=None):
        return load("flag", (), rs.bool, within)

    (finding,) = findings(lambda: branch(flag()))
    assert (finding.code, finding.tensor) == ("divergent-branch", "flag_in")
    assert line_of(finding).startswith("ops.conditional")
    assert "replicated_all_gather (test_divergence.py" in finding.message
    assert summary(lambda: branch(replicated_all_reduce(flag(), "or"))) == []
    assert summary(lambda: branch(flag(pairs()), pairs())) == []
    assert summary(lambda: branch(flag(pairs()), alternate())) != []


def test_an_update_chosen_by_a_differing_condition_blames_the_branch():
    def build():
        w = weight()
        sides = graph_of(lambda t: t + 1, w), graph_of(lambda t: t - 1, w)
        (new,) = ops.conditional(load("flag", (), rs.bool), *sides, [w], [w])
        var_updates.copy_var_update_(w, new)

    (finding,) = findings(build)
    assert "It decides the branch at test_divergence.py" in finding.message
    assert "Reduce the gradient" not in finding.message


def test_a_redundant_all_reduce_is_a_note_after_the_faults():
    def build():
        replicated_all_reduce_(replicated_all_reduce(load("labels")), "mean", pairs())
        unreduced()

    fault, note = findings(build)
    assert (fault.is_fault, note.is_fault, note.code) == (True, False, "redundant-collective")
    assert line_of(note).startswith("replicated_all_reduce_(")


def test_a_shared_graph_is_reported_once_and_is_redundant_only_for_all_its_callers():
    def call_twice(function, make):
        graph = graph_of(lambda t: function(t), first := make())
        ops.call(graph, first)
        ops.call(graph, make())

    assert len(findings(lambda: call_twice(replicated_slice, load))) == 1
    assert len(findings(lambda: call_twice(replicated_all_reduce, weight))) == 1
    makers = iter([weight, load])
    assert findings(lambda: call_twice(replicated_all_reduce, lambda: next(makers)())) == []

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim.ops import var_updates
from replicasim.ops.collectives import (
    replica_sharded_slice,
    replicated_all_gather,
    replicated_all_reduce,
    replicated_reduce_scatter,
    replicated_slice,
)
from tests.analysis.findings.programs import findings, graph_of, line_of, load, summary, weight


def gradient(length=10, shard=True):
    return replicated_reduce_scatter(load(shape=(length,)), "mean", None, shard)


def state(name, length=10):
    return rs.replica_sharded_variable(np.zeros(length), name=name)[1]


@pytest.mark.parametrize(
    "meet",
    [
        lambda shard, plain: shard + plain * 2,
        lambda shard, plain: plain - shard,
        lambda shard, plain: ops.scaled_add_(shard, plain, b=-0.1),
        lambda shard, plain: var_updates.copy_var_update_(shard, plain),
        lambda shard, plain: shard @ plain,
    ],
)
def test_mixed_shard_order(meet):
    (finding,) = findings(lambda: meet(state("w", 12), gradient(12, shard=False)))
    assert finding.code == "mixed-shard-order"
    assert line_of(finding).startswith("lambda shard, plain:")
    assert "configure_output_for_replicated_tensor_sharding=True" in finding.message
    assert summary(lambda: meet(state("w", 12), gradient(12))) == []


def test_a_plain_slice_is_followed_through_calls_and_reported_where_it_first_meets_a_shard():
    def build():
        plain = replicated_slice(weight(shape=(12,)))
        (scaled,) = ops.call(graph_of(lambda t: t * 2, plain), plain)
        mixed = state("m", 12) + scaled
        ops.add_(state("v", 12), mixed)

    (finding,) = findings(build)
    assert line_of(finding).startswith("mixed =")
    assert "replica_sharded_slice" in finding.message


def test_plain_slices_may_meet_each_other_and_scale_shards():
    def build():
        plain = gradient(12, shard=False) + replicated_slice(weight(shape=(12,)))
        ops.concat([shard := gradient(12), plain])
        shard * ops.sum(plain)

    assert summary(build) == []


def adam_term(g, epsilon=1e-8):
    m, v, steps = state("m"), state("v"), rs.variable(0.0, name="steps")
    ops.add_(steps, rs.constant(1.0))
    var_updates.copy_var_update_(m, 0.9 * m + 0.1 * g)
    var_updates.accumulate_moving_average_square_(v, g, 0.999)
    correction = 1 - ops.pow(rs.constant(0.9), steps)
    return m / correction / (ops.sqrt(v) + epsilon)


def fused_adam_term(g):
    m = var_updates.accumulate_moving_average_(state("m"), g, 0.9)
    v = var_updates.accumulate_moving_average_square_(state("v"), g, 0.999)
    return var_updates.adam_updater(m, v, state("w"), rs.variable(0.0), 0.01, 0.9, 0.999)


def through_remote_buffer(g):
    buffer = rs.replica_sharded_buffer((10,), rs.float32, entries=2)
    ops.remote_store(buffer, rs.constant(1), g)
    return ops.remote_load(buffer, 1)


def counting_state(g):
    total = ops.sum(count := state("count"))
    ops.add_(count, rs.constant(1.0))
    return total


HARMLESS = {
    "sum of squares": lambda g: ops.sum(g * g),
    "lamb_square": ops.lamb_square,
    "scaled by a norm": lambda g: ops.sum(g / ops.sqrt(replicated_all_reduce(ops.sum(g * g)))),
    "Adam": lambda g: ops.lamb_square(adam_term(g)),
    "fused Adam": lambda g: ops.lamb_square(fused_adam_term(g)),
    "largest magnitude": lambda g: ops.max(ops.abs(g)),
    "added and taken away": lambda g: ops.sum(g + 1 - 1),
    "masked": lambda g: ops.sum((g + 1) * replica_sharded_slice(weight(shape=(10,)))),
    "gathered first": lambda g: ops.mean(replicated_all_gather(g + 1)),
    "half precision": lambda g: ops.sum(ops.cast(g, rs.float16) * 3),
    "remote": lambda g: ops.sum(through_remote_buffer(g)),
    "a user's op": lambda g: ops.sum(
        ops.custom_op(np.sin, deterministic=True, elementwise=True)(g)
    ),
}
HARMFUL = {
    "mean": (ops.mean, "mean counts them"),
    "maximum": (ops.max, "max counts them"),
    "minimum": (lambda g: ops.min(ops.abs(g)), "min counts them"),
    "plus one": (lambda g: ops.sum(g + 1), "holds 1.0"),
    "exponential": (lambda g: ops.sum(ops.reshape(ops.exp(g), (3,))), "holds 1.0"),
    "plus a setting": (lambda g: ops.lamb_square(g + rs.variable(0.5)), "holds other values"),
    "Adam without epsilon": (lambda g: ops.sum(adam_term(g, 0.0)), "holds NaN"),
    "remote": (lambda g: ops.sum(through_remote_buffer(g + 1)), "holds"),
    "from the last run": (counting_state, "holds other values"),
    "a user's op": (
        lambda g: ops.sum(ops.custom_op(np.cos, deterministic=True, elementwise=True)(g)),
        "holds 1.0",
    ),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_padding_that_changes_no_result(name):
    assert summary(lambda: HARMLESS[name](gradient())) == []


@pytest.mark.parametrize("name", HARMFUL)
def test_padding_in_reduction(name):
    reduce, words = HARMFUL[name]
    (finding,) = findings(lambda: reduce(gradient()))
    assert (finding.code, finding.file) == ("padding-in-reduction", __file__)
    assert words in finding.message


def test_shards_without_padding_may_be_reduced_freely():
    assert summary(lambda: ops.mean(gradient(12) + state("w", 12) + 1)) == []


def test_a_sharded_variable_has_padding_of_its_own():
    assert summary(lambda: ops.mean(state("w"))) == [("padding-in-reduction", "w_rts")]

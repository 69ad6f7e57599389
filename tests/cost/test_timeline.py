"""The timeline, on cases whose answers are known."""

import pickle
import random

import numpy as np
import pytest
from pytest import approx

import replicasim as rs
from replicasim import ops
from replicasim._cost.machine import load
from replicasim._cost.simulation import OVERLAPS, Simulation
from replicasim._cost.timeline.devices import Doing
from replicasim.ops import collectives, var_updates
from replicasim.ops.collectives import replicated_all_reduce as all_reduce
from tests.cost.programs import (
    FREE_NETWORK,
    MATRIX_BYTES,
    PRODUCT,
    SIDE,
    building,
    compiled,
    ideal,
    loaded,
    matrix,
    reducing_in,
    repeat,
    store,
    transformer,
)


def in_products(ir, machine, **settings):
    """The step, the compute and the exposed communication, in units of one product."""
    found = compiled(ir).estimate(machine, **settings)
    return tuple(found[f"{key}_seconds"] / PRODUCT for key in ("step", "compute", "communication"))


@pytest.mark.parametrize("reduces_first", [True, False])
@pytest.mark.parametrize("length, step", [(1, 2), (2, 2), (5, 5)])
def test_independent_work_overlaps_wherever_it_was_written(reduces_first, length, step):
    with building() as ir:
        x, w = loaded(), matrix()
        parts = [lambda: store(all_reduce(x) + 1, "sum"), lambda: store(x @ w @ w, "product")]
        for part in parts if reduces_first else parts[::-1]:
            part()
    machine = reducing_in(length)
    assert in_products(ir, machine) == approx((step, 2, step - 2), abs=1e-9)
    assert in_products(ir, machine, overlap=False) == approx((2 + length, 2, length))


def test_dependent_work_does_not_overlap():
    with building() as ir:
        w = matrix()
        store(all_reduce(loaded() @ w) @ w, "y")
    assert in_products(ir, reducing_in(3)) == approx((5, 2, 3))


def test_a_collective_is_not_overtaken_by_a_write_to_its_input():
    with building() as ir:
        x, w = matrix("x"), matrix()
        total = all_reduce(x)
        var_updates.copy_var_update_(x, loaded())
        store(x @ w, "y")
        store(total, "total")
    assert in_products(ir, reducing_in(3)) == approx((4, 1, 3))


def test_compute_is_slower_beside_a_collective():
    with building() as ir:
        x, w = loaded(), matrix()
        store(all_reduce(x), "sum")
        store(x @ w @ w @ w, "product")
    machine = ideal(intra_node_bytes_per_s=MATRIX_BYTES / (2 * PRODUCT), overlap_slowdown=0.25)
    assert in_products(ir, machine) == approx((3.5, 3.5, 0), abs=1e-9)


def test_one_grouping_s_calls_queue_and_different_groupings_do_not():
    def seconds(*strides):
        with building(4) as ir:
            for number, stride in enumerate(strides):
                group = ir.replica_grouping(stride, 2)
                store(all_reduce(loaded(f"x{number}"), group=group), f"y{number}")
        return in_products(ir, reducing_in(1))[0]

    assert (seconds(1, 1), seconds(1, 2)) == approx((2, 1))


def sharded_layers(count, in_loop):
    """Each layer gathers its weight, which takes half as long as an all-reduce."""

    def layer(x, shard):
        weight = collectives.replicated_all_gather(shard, 0, output_shape="concat")
        var_updates.copy_var_update_(x, x @ weight)

    with building() as ir:
        x, half = loaded(), np.zeros((SIDE // 2, SIDE), np.float32)
        if in_loop:
            repeat(count, layer, x, rs.variable(half))
        else:
            for _ in range(count):
                layer(x, rs.variable(half))
        store(x, "y")
    return ir


@pytest.mark.parametrize("count, in_loop", [(6, False), (2, True), (6, True), (10**6, True)])
def test_the_next_layer_s_weights_are_gathered_while_this_one_computes(count, in_loop):
    ir = sharded_layers(count, in_loop)
    # Only the first gather shows, until the network is the slower and only the last product does.
    assert in_products(ir, reducing_in(1))[0] == approx(count + 0.5, rel=1e-8)
    assert in_products(ir, reducing_in(6))[0] == approx(3 * count + 1, rel=1e-8)
    assert in_products(ir, reducing_in(1), overlap="model")[0] == approx(1.5 * count, rel=1e-8)


def test_prefetching_holds_one_more_layer_and_is_given_up_to_fit():
    compilation = compiled(sharded_layers(6, in_loop=False))
    # The six shards, then a product's input, weight and result.
    least = (3 + 3) * MATRIX_BYTES
    roomy, tight, small = (
        compilation.estimate(ideal(memory_bytes=size))
        for size in (least + MATRIX_BYTES, least, least - 1)
    )
    assert (roomy["peak_memory_bytes"], tight["peak_memory_bytes"]) == (least + MATRIX_BYTES, least)
    assert [(e["fits"], e["prefetches"]) for e in (roomy, tight, small)] == [
        (True, True),
        (True, False),
        (False, True),
    ]
    assert tight["step_seconds"] > roomy["step_seconds"]


@pytest.mark.parametrize("trips", [1, 3, 100])
def test_gradients_summed_after_a_loop_travel_during_its_last_trip(trips):
    def accumulate(x, *sums):
        for total in sums:
            var_updates.accumulate_(total, x @ x)

    with building() as ir:
        sums = [ops.init((SIDE, SIDE), rs.float32, f"sum{n}") for n in range(4)]
        repeat(trips, accumulate, loaded(), *sums)
        for number, total in enumerate(sums):
            weight = matrix(f"w{number}")
            ops.scaled_add_(weight, collectives.replicated_all_reduce_(total), b=-0.1)
    assert in_products(ir, reducing_in(0.5)) == approx((4 * trips + 0.5, 4 * trips, 0.5))
    assert in_products(ir, reducing_in(0.5), overlap="model")[0] == approx(4 * trips + 2)


@pytest.mark.parametrize("count, depth", [(1000, 4), (2, 36), (5, 16)])
def test_nested_loops_take_no_longer_to_price_than_short_ones(count, depth):
    def nest(depth, x, w):
        if depth:
            repeat(count, lambda x, w: nest(depth - 1, x, w), x, w)
        else:
            var_updates.copy_var_update_(x, all_reduce(x @ w))

    with building() as ir:
        nest(depth, x := loaded(), matrix())
        store(x, "y")
    trips = count**depth
    assert in_products(ir, reducing_in(2)) == approx((3 * trips, trips, 2 * trips), rel=1e-6)


def test_a_long_collective_hides_behind_many_short_trips():
    with building() as ir:
        x, total = loaded(), all_reduce(loaded("big"))
        repeat(10**6, lambda x, w: var_updates.copy_var_update_(x, x @ w), x, matrix())
        store(x + total, "y")
    machine = ideal(intra_node_bytes_per_s=MATRIX_BYTES / (5e5 * PRODUCT), overlap_slowdown=0.25)
    # For 500,000 products' time, each takes a quarter longer.
    assert in_products(ir, machine)[0] == approx(1.1e6, rel=1e-5)


def test_a_branch_takes_its_costlier_side_on_each_machine():
    with building() as ir:
        x, w = loaded(), matrix()
        computes = ir.create_graph(lambda x, w: x @ w @ w, x, w)
        reduces = ir.create_graph(lambda x, w: all_reduce(x), x, w)
        flag = ops.host_load(rs.h2d_stream((), rs.bool, "flag"))
        (y,) = ops.conditional(flag, computes, reduces, then_inputs=[x, w], else_inputs=[x, w])
        store(y, "y")
    assert in_products(ir, reducing_in(1)) == approx((2, 2, 0), abs=1e-9)
    assert in_products(ir, reducing_in(3)) == approx((3, 0, 3), abs=1e-9)


def test_a_branch_in_a_loop_in_a_branch_counts_for_each_trip():
    with building() as ir:
        x, w = loaded(), matrix()
        flag = ops.host_load(rs.h2d_stream((), rs.bool, "flag"))

        def if_flag(fn):
            def branch(*inputs):
                sides = (ir.create_graph(side, *inputs) for side in (fn, lambda x, w, flag: x))
                return ops.conditional(inputs[2], *sides, inputs, inputs)

            return branch

        def loop(*inputs):
            body = ir.create_graph(if_flag(lambda x, w, flag: all_reduce(x @ w)), *inputs)
            return ops.repeat(body, 5, *inputs)

        store(*if_flag(loop)(x, w, flag), "y")
    assert in_products(ir, reducing_in(2)) == approx((15, 5, 10), abs=1e-9)


@pytest.mark.parametrize("stages, batches, chunks", [(2, 1, 1), (4, 24, 1), (2, 4, 2), (3, 18, 2)])
def test_the_bubble_of_1f1b(stages, batches, chunks):
    plan = {"pp": stages, "global_batch": batches, "virtual_stages": chunks}
    compilation = transformer(layers=stages * chunks, hidden=1024, **plan)
    for overlap in ("all", "none"):
        outcome = Simulation(compilation._program, overlap=overlap).run(FREE_NETWORK)
        # The last stage also has the head, which is 0.3% of a layer.
        for role in outcome.roles:
            expected = (stages - 1) / (batches * chunks)
            assert role.bubble / role.compute == approx(expected, abs=0.006)


PLANS = [
    {"tp": 2, "pp": 3, "dp": 2, "zero": 1, "global_batch": 60, "sequence_parallel": True},
    {"pp": 2, "virtual_stages": 2, "dp": 2, "zero": 2, "global_batch": 48},
    {"tp": 2, "dp": 2, "zero": 3, "global_batch": 40, "recompute": "full", "dtype": "bf16"},
]


@pytest.mark.parametrize("plan", PLANS, ids=["1f1b", "interleaved", "fsdp"])
def test_every_second_is_counted_once_whether_repeats_are_skipped_or_played(plan):
    program, rng = transformer(**plan)._program, random.Random(0)
    simulations = {overlap: Simulation(program, overlap=overlap) for overlap in OVERLAPS}
    machines = [load("h100"), ideal(intra_node_bytes_per_s=10 ** rng.uniform(8, 10))]
    for machine in machines:
        outcomes = {overlap: each.run(machine) for overlap, each in simulations.items()}
        for overlap, outcome in outcomes.items():
            played = simulations[overlap].run(machine, spans=10**9)
            assert outcome.step_seconds == approx(played.step_seconds, rel=1e-8)
            for role, whole, serial in zip(
                outcome.roles, played.roles, outcomes["none"].roles, strict=True
            ):
                parts = role.compute + sum(role.exposed.values()) + role.bubble
                assert parts == approx(outcome.step_seconds)
                assert role.exposed == approx(whole.exposed, abs=1e-9)
                assert role.communication == approx(serial.exposed)
                assert role.at_peak == approx(serial.at_peak)
                spans = [span for span in whole.spans if span.doing is not Doing.CALL]
                assert [span.start for span in spans[1:]] == [span.end for span in spans[:-1]]
        assert outcomes["all"].step_seconds < outcomes["none"].step_seconds
    copy = pickle.loads(pickle.dumps(simulations["all"]))
    assert copy.run(machine).step_seconds == outcomes["all"].step_seconds


def test_roles_that_never_meet_keep_their_own_pace_and_the_idle_one_has_the_bubble():
    def products(count, x, w):
        repeat(count, lambda x, w: var_updates.copy_var_update_(x, x @ w), x, w)
        return x

    with building() as ir:
        x, w = loaded(), matrix()
        sides = [ir.create_graph(lambda x, w, n=n: products(n, x, w), x, w) for n in (10**6, 10**5)]
        is_first = ops.equal(ops.replica_index(), rs.constant(0, rs.int32))
        (y,) = ops.conditional(is_first, *sides, then_inputs=[x, w], else_inputs=[x, w])
        store(all_reduce(y), "y")
    found = compiled(ir).estimate(reducing_in(7))
    assert found["step_seconds"] / PRODUCT == approx(10**6 + 7)
    assert [role["bubble_seconds"] / PRODUCT for role in found["roles"]] == approx([0, 9e5])
    assert [role["communication_seconds"] / PRODUCT for role in found["roles"]] == approx([7, 7])
    assert found["busiest_role"] == 0 and found["utilization"] == approx(0.55, rel=1e-4)


def test_the_transformer_knows_its_tokens_flops_and_groupings():
    plan = {"tp": 2, "dp": 2, "global_batch": 4, "attention": "plain", "vocab": 128}
    found = transformer(**plan).estimate(FREE_NETWORK)
    assert found["tokens_per_second"] == approx(4 * 64 / found["step_seconds"])
    # Nothing is recomputed or masked away, so the program's flops are the model's.
    assert found["model_utilization"] == approx(found["utilization"]) == approx(1)
    names = {each["name"] for each in found["exposed_communication"]}
    assert names == {"tensor (stride 1, size 2)", "data (stride 2, size 2)"}
    again = transformer(**plan, recompute="full").estimate(FREE_NETWORK)
    # No gradient reads a layer's last product, a quarter of its flops, so that is not run again.
    assert again["model_utilization"] == approx(3 / 3.75, abs=0.01)


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"overlap": "yes"}, "overlap must"),
        ({"kernels": "jit"}, "kernels must"),
        ({"tokens": 0}, "tokens must"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        compiled(sharded_layers(1, in_loop=False)).estimate("h100", **settings)

"""However collectives are moved, each task sees the values that it saw as written."""

import random

import pytest
from pytest import approx

from replicasim._cost.fusion import STYLES, charges
from replicasim._cost.simulation import Simulation
from replicasim._cost.timeline.calls import Calls, Freedom
from replicasim._cost.timeline.ordering import ordered
from replicasim._cost.timeline.tasks import Kind, write_out
from replicasim._cost.timeline.waiting import Wait
from replicasim.ops import collectives, var_updates
from tests.cost.programs import (
    building,
    compiled,
    loaded,
    matrix,
    reducing_in,
    repeat,
    store,
    transformer,
)


def random_program(seed):
    rng = random.Random(seed)

    def fill(depth, *state):
        pool = list(state)
        for _ in range(rng.randint(4, 10)):
            a, b, target = rng.choice(pool[-3:]), rng.choice(pool), rng.choice(state)
            group = ir.replica_grouping(rng.choice([1, 2]), 2)
            match rng.randrange(7 if depth else 6):
                case 0:
                    pool.append(a @ b)
                case 1:
                    pool.append(a + b)
                case 2:
                    pool.append(collectives.replicated_all_reduce(b, group=group))
                case 3:
                    shard = collectives.replicated_reduce_scatter(a, "add", group, axis=0)
                    pool.append(collectives.replicated_all_gather(shard, 0, group, "concat"))
                case 4:
                    collectives.replicated_all_reduce_(target, group=group)
                case 5:
                    var_updates.accumulate_(target, a)
                case 6:
                    repeat(rng.choice([2, 5, 40]), lambda *state: fill(depth - 1, *state), *state)
        var_updates.accumulate_(rng.choice(state), pool[-1])

    with building(4) as ir:
        fill(2, x := loaded(), matrix("a"), matrix("b"))
        store(x, "y")
    return compiled(ir)._program


def writers_seen(order):
    """For each task, the last writers of what it uses. Nothing may disturb a running call."""
    seen, writers, running = {}, {}, set()
    for item in order:
        if isinstance(item, Wait):
            running -= set(item.calls)
            continue
        for call in running:
            assert not {*call.writes} & {*item.uses} and not {*call.reads} & {*item.writes}
        seen[item] = [writers.get(value) for value in item.uses]
        writers |= dict.fromkeys(item.writes, item)
        running |= {item} if item.kind is Kind.CALL else set()
    assert not running
    return seen


def assert_same_values(program):
    tasks, values = write_out(program, charges(program, STYLES["eager"]), peels=True)
    free, serial = (
        ordered(tasks, Calls(tasks, values, Freedom(on, on, on), set())) for on in (True, False)
    )
    assert [item for item in serial if not isinstance(item, Wait)] == tasks
    assert writers_seen(free) == writers_seen(serial)


@pytest.mark.parametrize("seed", range(30))
def test_random_programs(seed):
    assert_same_values(program := random_program(seed))
    machine, simulation = reducing_in(0.7), Simulation(program)
    free, serial = simulation.run(machine), Simulation(program, overlap="none").run(machine)
    (role,), (blocking,) = free.roles, serial.roles
    assert role.compute == approx(blocking.compute) and role.communication == approx(
        blocking.exposed
    )
    assert max(role.compute, *role.communication.values(), 0) <= free.step_seconds * (1 + 1e-9)
    assert free.step_seconds <= serial.step_seconds * (1 + 1e-9)
    assert free.step_seconds == approx(simulation.run(machine, spans=10**9).step_seconds, rel=1e-8)


def test_gradients_are_summed_layer_by_layer_beside_tensor_parallel_traffic():
    plan = {"tp": 2, "dp": 2, "zero": 2, "sequence_parallel": True, "kernels": "fused"}
    program = transformer(layers=8, global_batch=4, **plan)._program
    assert_same_values(program)
    (role,) = Simulation(program, "fused").run(reducing_in(0.3)).roles
    (data,) = (grouping for grouping in role.exposed if grouping.stride == 2)
    assert role.exposed[data] < role.communication[data] / 4

"""Peak memory and its split, on cases whose answers are known."""

import numpy as np
import pytest
from pytest import approx

import replicasim as rs
from replicasim import models, ops
from replicasim._cost.simulation import Simulation
from replicasim._passes.pipeline import compile_steps
from replicasim.ops import var_updates
from tests.cost.programs import (
    MATRIX_BYTES,
    SIDE,
    building,
    compiled,
    loaded,
    matrix,
    repeat,
    store,
    transformer,
)


def in_matrices(ir, kernels="eager"):
    """Weights, gradients, optimiser state and activations."""
    split = Simulation(compiled(ir)._program, kernels).memory
    return tuple(round(nbytes / MATRIX_BYTES, 2) for nbytes in split[:4])


def gradient_of(w):
    """It needs three matrices of activations and then, beside the gradient, two."""
    x = loaded()
    return x.T_ @ (x @ w)


def sgd(w, g):
    ops.scaled_add_(w, g, b=-0.1)


def momentum_in_place(w, g):
    var_updates.accumulate_moving_average_(m := matrix("a"), g, 0.9)
    ops.scaled_add_(w, m, b=-0.1)


def momentum_by_assignment(w, g):
    m = matrix("a")
    new = ops.scaled_add(m, g, 0.9, 0.1)
    var_updates.copy_var_update_(m, new)
    ops.scaled_add_(w, new, b=-0.1)


def adam(w, g):
    m, v = matrix("a"), matrix("b")
    var_updates.accumulate_moving_average_(m, g, 0.9)
    var_updates.accumulate_moving_average_square_(v, g, 0.99)
    ops.scaled_add_(w, var_updates.adam_updater(m, v, epsilon=1e-8), b=-0.1)


def accumulating(w, g):
    var_updates.accumulate_(total := matrix("a"), g)
    ops.scaled_add_(w, total, b=-0.1)
    var_updates.accumulator_zero_(total)


@pytest.mark.parametrize(
    "update, expected",
    [
        (sgd, (1, 1, 0, 2)),
        (momentum_in_place, (1, 1, 1, 2)),
        (momentum_by_assignment, (1, 1, 1, 2)),
        (adam, (1, 1, 2, 2)),
        (accumulating, (1, 2, 0, 2)),
    ],
)
def test_a_script_s_variables_are_told_apart_by_their_use(update, expected):
    with building(1) as ir:
        update(w := matrix("c"), gradient_of(w))
    assert in_matrices(ir) == expected


def test_a_cache_is_no_optimiser_state():
    with building(1) as ir:
        x = loaded()
        for layer in range(2):
            cache = matrix(f"cache{layer}")
            var_updates.copy_var_update_(cache, x @ matrix(f"w{layer}"))
            x = x @ cache
        store(x, "y")
    assert in_matrices(ir) == (2, 0, 0, 4)


def test_half_precision_is_not_widened_and_a_collective_needs_no_staging():
    with building() as ir:
        w = rs.variable(np.zeros((SIDE, SIDE), np.float16))
        x = ops.host_load(rs.h2d_stream((SIDE, SIDE), rs.float16))
        store(ops.collectives.replicated_all_reduce_(x @ w), "y")
    assert in_matrices(ir) == (0.5, 0, 0, 1)


def test_a_fused_chain_keeps_nothing_in_between():
    with building(1) as ir:
        x = loaded()
        store(ops.exp(x) * ops.tanh(x) + x, "y")
    assert (in_matrices(ir)[3], in_matrices(ir, "compiled")[3]) == (4, 2)


@pytest.mark.parametrize("trips", [2, 1000])
def test_what_enters_a_loop_is_held_through_it(trips):
    def body(x, total):
        var_updates.accumulate_(total, ops.exp(ops.exp(ops.exp(x))))

    with building(1) as ir:
        repeat(trips, body, loaded(), total := ops.init((SIDE, SIDE), rs.float32))
        store(total, "y")
    assert in_matrices(ir) == (0, 0, 0, 4)


def test_a_remote_variable_takes_room_only_while_it_is_loaded():
    with building(1) as ir:
        x, buffer = loaded(), rs.remote_buffer((SIDE, SIDE), rs.float32, 3)
        for layer in range(3):
            rs.remote_variable(np.zeros((SIDE, SIDE), np.float32), buffer, layer)
            x = x @ ops.remote_load(buffer, layer)
        store(x, "y")
    assert in_matrices(ir) == (1, 0, 0, 2)


@pytest.mark.parametrize("zero, gradients, optimizer", [(0, 4, 12), (1, 4, 3), (2, 1, 3)])
def test_the_bytes_for_each_parameter_under_zero(zero, gradients, optimizer):
    # With long sequences the peak falls where the backward pass begins.
    plan = {"dp": 4, "zero": zero, "global_batch": 8, "dtype": "bf16"}
    split = Simulation(transformer(layers=2, seq=2048, **plan)._program, overlap="none").memory
    parameters = 2 * 16 * 256**2
    assert split.weights / parameters == approx(2, rel=0.01)
    assert split.optimizer / parameters == approx(optimizer, rel=0.01)
    assert split.gradients / parameters == approx(gradients, abs=0.3)


def test_each_stage_of_1f1b_holds_one_micro_batch_fewer():
    simulation = Simulation(transformer(layers=4, pp=4, global_batch=8)._program)
    first, second, third, _ = (split.activations for split in simulation.role_memory)
    assert first > second > third and simulation.memory == simulation.role_memory[0]
    assert first - second == approx(second - third, rel=0.15)


@pytest.mark.parametrize(
    ("kernels", "overlap", "strands"),
    [("eager", "all", True), ("eager", "none", False), ("fused", "all", False)],
)
def test_only_collectives_that_allocate_beside_compute_strand_memory(kernels, overlap, strands):
    config = models.Config(family="llama", layers=3, hidden=64, heads=2, vocab=64)
    plan = models.Plan(global_batch=2, dp=2, zero=3, kernels=kernels)
    training = models.Training(models.Model.random(config), plan, 256)
    program = compile_steps(training.ir, training.options)
    memory = Simulation(program, kernels, overlap).memory
    assert memory.total == sum(memory[:4])
    assert (memory.claimed > memory.total) == strands

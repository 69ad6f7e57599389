import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim._passes.pipeline import compile_ir

# The third does not fill its cache line, so a gap follows it.
SHAPES = [(4, 4), (32,), (3,), (16,), (2, 8)]

UPDATES = {
    "a number": (lambda w, g, rate, i: ops.scaled_add_(w, g, b=0.5), lambda w, g, i: w + g / 2, 2),
    "a tensor": (lambda w, g, rate, i: ops.scaled_add_(w, g, b=rate), lambda w, g, i: w + 3 * g, 2),
    "no factor": (lambda w, g, rate, i: ops.add_(w, g), lambda w, g, i: w + g, 2),
    "own factors": (lambda w, g, rate, i: ops.scaled_add_(w, g, b=i), lambda w, g, i: w + i * g, 5),
    "a view": (
        lambda w, g, rate, i: ops.add_(ops.slice_(w, step=-1), g),
        lambda w, g, i: w + g[::-1],
        5,
    ),
}


@pytest.mark.any_launch
@pytest.mark.parametrize("case", UPDATES)
def test_like_updates_of_neighbours_are_one_and_give_the_same_values(case):
    update, formula, joined = UPDATES[case]
    rng = np.random.default_rng(0)
    initial = [np.float32(rng.integers(99, size=shape)) for shape in SHAPES]
    gradients = [np.float32(rng.integers(99, size=shape)) for shape in SHAPES]
    ir = rs.Ir(2)
    with ir.main_graph:
        weights, rate = [rs.variable(w) for w in initial], rs.constant(3.0)
        sums = [ops.collectives.replicated_all_reduce(rs.constant(g)) for g in gradients]
        for index, (w, g) in enumerate(zip(weights, sums, strict=True)):
            update(w, g, rate, index)

    program = compile_ir(ir, rs.Options()).program
    assert len(program.run) == 1 + joined
    with rs.Session(ir) as session:
        session.run()
    for index, (w, before, g) in enumerate(zip(weights, initial, gradients, strict=True)):
        np.testing.assert_array_equal(session.get_tensor_data(w), formula(before, 2 * g, index))


def test_updates_that_read_one_another_stay_apart():
    ir = rs.Ir()
    with ir.main_graph:
        a, b, c = (rs.variable(np.ones(16)) for _ in range(3))
        b += a
        c += b
    with rs.Session(ir) as session:
        session.run()
    assert set(session.get_tensor_data(c)) == {3}

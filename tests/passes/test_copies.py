"""Which copies are left, and writes through views that strides cannot express."""

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim.errors import ProgramError
from tests.harness import evaluate, store
from tests.passes.programs import compiled, labels, load, weight

X = np.arange(6, dtype=np.int32).reshape(2, 3)


def copies(build):
    return labels(compiled(build)).count("copy")


def increment(t):
    return ops.add_(t, rs.constant(1, t.dtype))


def flat_transpose(t):
    return ops.flatten_(ops.transpose_(t))


def test_views_and_calls_that_nothing_writes_to_cost_no_copy():
    def build():
        x = ops.transpose(ops.slice(ops.reshape(weight(shape=(8,)), (2, 4)), 1))
        store(ops.call(rs.gir().create_graph(lambda t: t * t, x), x)[0])

    assert labels(compiled(build)) == ["mul", "host_store"]


@pytest.mark.parametrize("written", [0, 1], ids=["original", "copy"])
def test_a_copy_stays_if_a_write_would_show(written):
    def build():
        x = load()
        pair = x, ops.reshape(x, (2, 2))
        increment(pair[written])
        for t in pair:
            store(t)

    assert copies(build) == 1


def test_an_in_place_op_never_reads_another_view_of_what_it_writes():
    def build():
        w = weight(shape=(2, 2))
        ops.add_(w, ops.transpose(w))

    assert copies(build) == 1


def test_a_write_after_the_copys_last_use_does_not_keep_it():
    def build():
        w = weight()
        store(ops.reshape(w, (2, 2)))
        increment(w)

    assert copies(build) == 0


@pytest.mark.parametrize("source, expected", [(load, 0), (weight, 1)])
def test_a_written_copy_takes_over_only_a_dead_temporary(source, expected):
    assert copies(lambda: store(increment(ops.reshape(source(), (2, 2))))) == expected


@pytest.mark.parametrize("carried, expected", [(True, 0), (False, 1)])
def test_a_loop_copies_only_what_each_iteration_needs_afresh(carried, expected):
    def body(t):
        store(increment(t))
        return t if carried else None

    def build():
        x = load()
        ops.repeat(rs.gir().create_graph(body, x), 3, x)

    assert copies(build) == expected


def test_unused_results_are_not_computed():
    def build():
        x = load()
        ops.mul(x, x)
        increment(weight())

    assert labels(compiled(build)) == ["host_load", "add_"]


@pytest.mark.parametrize("flat_first", [False, True])
def test_equal_views_by_different_paths_of_a_copied_transpose(flat_first):
    def program(x):
        copy = ops.transpose(x)
        flat = ops.reshape_(ops.slice_(ops.flatten_(copy), 2, 6), (2, 2))
        return [ops.slice_(copy, 1), flat][:: -1 if flat_first else 1]

    np.testing.assert_array_equal(evaluate(program, X), [X.T[1:]] * 2)


def test_a_write_through_a_concat_of_parts_of_one_indirect_view():
    def program(x):
        flat = flat_transpose(x)
        joined = ops.concat_([ops.slice_(flat, 4, 6), ops.slice_(flat, 0, 1)])
        ops.add_(joined, rs.constant([10, 20, 30]))
        return x

    assert evaluate(program, X).tolist() == [[30, 1, 12], [3, 4, 25]]


def test_a_write_through_a_concat_of_one_tensor_twice_is_refused():
    def build():
        x = load()
        increment(ops.concat_([ops.concat_([x, load()]), x]))

    with pytest.raises(ProgramError, match="holds one tensor twice"):
        compiled(build)


def test_adding_to_an_indirect_view_of_a_constant_gives_the_sum_and_keeps_the_constant():
    def program(x):
        c = rs.constant(X)
        return [increment(flat_transpose(c)), increment(ops.concat_([c, x])), c, x]

    flat, joined, c, x = evaluate(program, X)
    np.testing.assert_array_equal(flat, X.T.reshape(-1) + 1)
    np.testing.assert_array_equal(joined, np.concatenate([X, X]) + 1)
    np.testing.assert_array_equal([c, x], [X, X + 1])

"""Deep or wide nests of views and graphs compile in proportion, or are refused at a limit."""

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim._ir.nesting import DEEPEST
from tests.harness import evaluate
from tests.passes.programs import compiled, labels

WINDOWS = {
    "flat": lambda flat, i: ops.slice_(flat, 3 * i, 3 * i + 3),
    "rows": lambda flat, i: ops.slice_(flat.reshape_((-1, 3)), i, i + 1),
    "columns": lambda flat, i: ops.slice_(flat.reshape_((-1, 3)).transpose_(), i, i + 1, axis=1),
}


@pytest.mark.parametrize("name", WINDOWS)
def test_a_slice_of_a_concatenation_touches_only_its_own_part(name):
    def build():
        flat = ops.concat_([rs.variable(np.ones(3)) for _ in range(40)])
        for i in range(40):
            ops.add_(WINDOWS[name](flat, i), rs.constant(1.0))

    assert labels(compiled(build, 1)) == ["add_"] * 40


@pytest.mark.parametrize("key", [(1, 8, 1), (7, None, -2), (0, None, 5), (8, 1, -1), (4, 4, 1)])
def test_a_slice_across_parts_reads_and_writes_its_elements(key):
    def program(x):
        parts = ops.split(x, [2, 0, 4, 3])
        window = ops.slice_(ops.concat_(parts), *key)
        ops.add_(window, rs.constant(100 * np.arange(1, window.nelms + 1), x.dtype))
        return ops.concat(parts)

    expected = np.arange(9)
    expected[slice(*key)] += 100 * np.arange(1, len(expected[slice(*key)]) + 1)
    np.testing.assert_array_equal(evaluate(program, np.arange(9)), expected)


def chained_views(x, depth):
    view = x
    for _ in range(depth):
        view = ops.slice_(view.transpose_().reshape_((2, 3)), step=-1)
    ops.add_(view, rs.constant(1, x.dtype))
    return x


def nested_concatenations(x, depth):
    view = x
    for _ in range(depth):
        view = ops.concat_([view, x[:1]])
    ops.add_(view, rs.constant(1, x.dtype))
    return x


def nested_graphs(x, depth):
    ir = rs.gir()
    same = ir.create_graph(lambda t: t * 1, x)
    graph = ir.create_graph(lambda t: ops.collectives.replicated_all_reduce(t + 1, "max"), x)
    forms = [
        lambda t: ops.conditional(rs.constant(True), graph, same, [t], [t])[0],
        lambda t: ops.repeat(graph, 1, t)[0],
    ]
    for level in range(depth - 1):
        graph = ir.create_graph(forms[level % 4 == 0], x)
    return ops.call(graph, x)[0]


@pytest.mark.parametrize(
    ("nest", "depth"), [(chained_views, 320), (nested_concatenations, 700), (nested_graphs, 500)]
)
def test_deep_nests_run(nest, depth):
    x = np.arange(12).reshape(2, 2, 3)
    np.testing.assert_array_equal(
        evaluate(lambda t: nest(t, depth), x, replicas=2),
        x + 1 if nest is not nested_graphs else [x[1] + 1] * 2,
    )


@pytest.mark.parametrize("nest", [chained_views, nested_concatenations, nested_graphs])
def test_deeper_nests_are_refused(nest):
    with pytest.raises(rs.errors.ProgramError, match=r"test_nesting.py:\d+: .* 1,000 deep"):
        evaluate(lambda t: nest(t, DEEPEST + 2), np.zeros((2, 3), int))


def test_a_write_through_views_that_keep_doubling_is_refused():
    def program(x):
        view = x
        for _ in range(40):
            view = view.transpose_().reshape_((3, 5))
            view = ops.concat_([ops.slice_(view, 1), ops.slice_(view, 0, 1)])
        return ops.add_(view, rs.constant(1, x.dtype))

    with pytest.raises(rs.errors.ProgramError, match="100,000 parts"):
        evaluate(program, np.zeros((3, 5), int))

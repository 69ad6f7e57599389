"""Collectives on real ranks, against NumPy."""

import ml_dtypes  # noqa: F401  NumPy knows bfloat16 only after this import.
import numpy as np
import pytest

import replicasim as rs
from replicasim import dtypes, ops
from replicasim.errors import ProgramError
from replicasim.ops import collectives
from replicasim.ops.collectives import (
    replicated_all_gather,
    replicated_all_reduce,
    replicated_all_reduce_,
    replicated_reduce_scatter,
    replicated_slice,
)
from replicasim.ops.collectives.collectives import to_collective_op
from tests.counting import largest_result, message_limit
from tests.harness import evaluate
from tests.reference import reduced, scattered

OPS = ["add", "mean", "mul", "min", "max", "and", "or", "square_add"]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["bfloat16", "float16", "float32", "float64"]
DTYPES = ["bool", *INTEGERS, *FLOATS, "complex64", "complex128"]
any_launch = pytest.mark.any_launch
merged_or_not = pytest.mark.parametrize("options", [{}, {"merge": False}], ids=["merged", "alone"])


def samples(dtype, shape, seed=0):
    """Integers of every size, or floats whose sums and products are exact; a fifth are zero."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind in "iu":
        # A mean is promised not to overflow only for integers that can be widened.
        spare = 4 if dtype.itemsize == 8 else 0
        limits = np.iinfo(dtype)
        values = rng.integers(limits.min >> spare, limits.max >> spare, shape, dtype, True)
    else:
        values = rng.integers(-8, 9, shape) / 2
        values = values + 1j * rng.integers(-3, 4, shape) if dtype.kind == "c" else values
    return np.where(rng.random(shape) < 0.2, 0, values).astype(dtype)


def assert_same(found, expected, message=""):
    np.testing.assert_array_equal(found, np.asarray(expected), message, strict=True)


def check_reductions(arrays, options, assignment=None, reductions=OPS, view=lambda t: t):
    """Every reduction of every array, by all-reduce, in place too, and by reduce-scatter."""
    replicas = len(arrays[0])
    assignment = np.array(assignment or [0] * replicas)
    kinds = replicated_all_reduce, replicated_all_reduce_, replicated_reduce_scatter
    cases = [(kind, op, i) for kind in kinds for op in reductions for i in range(len(arrays))]

    def program(*ts):
        group = rs.gir().replica_grouping_from_assignments(assignment)
        # A sum of one is a copy, for the in-place form to overwrite.
        return [kind(view(ops.add_n([ts[i]])), op, group) for kind, op, i in cases]

    results = evaluate(program, *arrays, replicas=replicas, options=options)
    for (kind, op, i), found in zip(cases, results, strict=True):
        for group in set(assignment):
            parts = [view(part) for part in arrays[i][assignment == group]]
            total, scatters = reduced(op, parts), kind is replicated_reduce_scatter
            expected = scattered(total, len(parts)) if scatters else [total] * len(parts)
            assert_same(found[assignment == group], expected, f"{kind.__name__} {op} of {i}")


@any_launch
@merged_or_not
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_reduction_of_every_dtype(dtype, options):
    # 70 elements reach MPI's vector loops, and do not divide by 3.
    check_reductions([samples(dtype, (3, *s)) for s in [(2, 35), (), (0, 2), (6,)]], options)


@any_launch
@merged_or_not
@pytest.mark.parametrize("assignment", [[0, 0, 1, 1], [0, 1, 0, 1], [0, 1, 1, 0], [0, 1, 2, 3]])
def test_each_group_reduces_apart(assignment, options):
    arrays = [samples(d, (4, n), n) for d in ("int8", "float16", "float32") for n in (4, 5)]
    check_reductions(arrays, options, assignment)


@any_launch
@merged_or_not
@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_and_infinity_spread_from_any_member(dtype, options):
    special = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -1.5, 2.0]
    triples = np.array(np.meshgrid(special, special, special), dtype).reshape(3, -1)
    check_reductions([triples, triples[::-1]], options)


@any_launch
@merged_or_not
def test_transposed_operands_keep_their_order(options):
    def transposed(x):
        return ops.transpose_(x) if isinstance(x, rs.Tensor) else x.T

    arrays = [samples("int32", (2, 3, 4)), samples("int32", (2, 2, 2))]
    check_reductions(arrays, options, view=transposed)


@any_launch
@pytest.mark.parametrize(
    "op, dtype, values, expected",
    [
        ("add", "int8", [100, 100], -56),
        ("add", "uint8", [200, 100], 44),
        ("mul", "float32", [3, 5], 15),
        ("mean", "int8", [127, 127], 127),
        ("mean", "int32", [-4, 1], -1),
        ("mean", "float16", [40000, 40000], 40000),
        ("mean", "float16", [2**-24, 2**-24], 2**-24),
        ("add", "float16", [2048, 1, 1, 2], 2052),
        ("max", "uint64", [2**64 - 1, 1], 2**64 - 1),
        ("and", "float32", [0.25, -3], 1),
        ("or", "int32", [256, 0], 1),
        ("add", "bool", [True, True], True),
        ("mul", "bool", [True, False], False),
        ("square_add", "int32", [3, -4], 25),
    ],
)
def test_known_values(op, dtype, values, expected):
    x = np.repeat(np.array(values, dtype)[:, None], 100, axis=1)
    found = evaluate(lambda t: replicated_all_reduce(t, op), x, replicas=len(values))
    assert_same(found, np.full(x.shape, expected, dtype))


def test_one_replica_still_squares():
    found = evaluate(lambda t: replicated_all_reduce(t, "square_add"), np.int32([3, -4]))
    assert_same(found, np.int32([9, 16]))


@any_launch
def test_in_place_all_reduce_reaches_what_its_input_views():
    def program(x):
        alias = replicated_all_reduce_(ops.slice_(x, step=2))
        alias += rs.constant(100)
        return x

    found = evaluate(program, np.int32([[1, 2, 3], [10, 20, 30]]), replicas=2)
    assert_same(found, np.int32([[111, 2, 133], [111, 20, 133]]))


@merged_or_not
@pytest.mark.parametrize("replicas", [pytest.param(3, marks=any_launch), 5, 6])
def test_reproducible_sums_are_numpys_in_replica_order(replicas, options):
    rng = np.random.default_rng(replicas)
    arrays = [
        rng.normal(size=(replicas, length)).astype(dtype)
        for dtype in ("float16", "float32", "float64")
        for length in (1, 1001)
    ]
    # The data can tell one order from another.
    assert (reduced("add", arrays[3]) != reduced("add", arrays[3][::-1])).any()
    rounding = ["add", "mean", "mul", "square_add"]
    check_reductions(arrays, options | {"reproducible": True}, reductions=rounding)


@any_launch
@merged_or_not
@pytest.mark.parametrize("reproducible", [False, True])
@pytest.mark.parametrize("limit", [1, 63, 64, 65])
def test_messages_in_pieces(limit, reproducible, options):
    arrays = [samples("float32", (4, length), length) for length in (15, 16, 17, 50)]
    options = options | {"reproducible": reproducible}
    with message_limit(limit):
        check_reductions(arrays, options, reductions=["add", "max"])
        gathered = evaluate(
            lambda *ts: [*map(replicated_all_gather, ts)], *arrays, replicas=4, options=options
        )
    for found, x in zip(gathered, arrays, strict=True):
        assert_same(found, [x.reshape(-1)] * 4)


@any_launch
def test_reductions_with_large_results():
    dtypes = ("float32", "float16", "int8", "uint32", "bool")
    with largest_result(8):
        check_reductions([samples(dtype, (4, 50), 50) for dtype in dtypes], {})


@any_launch
@merged_or_not
@pytest.mark.parametrize("dtype", [*DTYPES, "float8_143", "float8_152"])
def test_all_gather_forms(dtype, options):
    def bits(array):
        return np.ascontiguousarray(array).view(np.uint8)

    if dtype.startswith("float8"):
        x = samples("uint8", (3, 2, 3, 4)).view(dtypes.dtype.from_name(dtype).as_numpy())
    else:
        x = samples(dtype, (3, 2, 3, 4))
    scalar, empty = x[:, 0, 0, 0], x[:, :0]

    def program(t, scalar, empty):
        return [
            *(replicated_all_gather(t, axis) for axis in (0, 1, -1)),
            replicated_all_gather(ops.transpose_(t), 1, output_shape="concat"),
            replicated_all_gather(t, output_shape="new_axis"),
            replicated_all_gather(scalar),
            replicated_all_gather(scalar, output_shape="new_axis"),
            replicated_all_gather(empty, 1),
        ]

    expected = [np.concatenate(x, axis) for axis in (0, 1, -1)]
    expected += [np.concatenate([part.T for part in x], 1), x, scalar, scalar]
    expected += [np.concatenate(empty, 1)]
    results = evaluate(program, x, scalar, empty, replicas=3, options=options)
    for found, whole in zip(results, expected, strict=True):
        assert (found.shape, found.dtype) == ((3, *whole.shape), x.dtype)
        assert_same(bits(found), bits(np.stack([whole] * 3)))


@any_launch
def test_gathers_and_slices_follow_the_position_in_the_group():
    def program(t):
        group = rs.gir().replica_grouping_from_assignments([0, 1, 1, 0])
        return [
            replicated_all_gather(t, 0, group),
            *(replicated_slice(t, a, group) for a in (0, 1)),
        ]

    x = np.arange(32, dtype=np.int32).reshape(4, 4, 2)
    gathered, rows, column = evaluate(program, x, replicas=4)
    assert_same(gathered, [np.concatenate(x[pair]) for pair in ([0, 3], [1, 2], [1, 2], [0, 3])])
    assert_same(rows, [x[0, :2], x[1, :2], x[2, 2:], x[3, 2:]])
    assert_same(column, [x[0, :, 0], x[1, :, 0], x[2, :, 1], x[3, :, 1]])


@any_launch
def test_float8_can_be_sliced():
    codes = np.arange(8, dtype=np.uint8).reshape(2, 4)
    found = evaluate(replicated_slice, codes.view(dtypes.np_dtype_float8_143), replicas=2)
    assert_same(found.view(np.uint8), np.uint8([[0, 1], [6, 7]]))


@pytest.mark.parametrize("dtype", DTYPES)
def test_all_reduce_within_a_replica(dtype):
    def program(*ts):
        return [t for op in OPS for t in collectives.all_reduce(ts, [0, 0, 0], op)]

    parts = samples(dtype, (3, 2, 5))
    expected = [reduced(op, parts) for op in OPS for _ in parts]
    assert_same(np.array(evaluate(program, *parts)), expected)


def test_results_are_named_and_placed():
    with rs.Ir(2).main_graph:
        assert replicated_all_reduce(rs.variable(1.0, name="w")).name == "w_all_reduce"
        ts = [rs.variable(1.0), rs.variable(2.0)]
        assert [t.ipu for t in collectives.all_reduce(ts, [0, 1])] == [0, 1]


@pytest.mark.parametrize(
    "fault, error, message",
    [
        (lambda t: replicated_all_reduce(t, "sum"), ValueError, "'sum'.*add.*square_add"),
        (lambda t: to_collective_op("local"), ValueError, "'local'"),
        (lambda t: replicated_all_reduce(np.ones(2)), TypeError, "must be a Tensor"),
        (lambda t: replicated_all_reduce(t, group=2), TypeError, "replica_grouping"),
        (lambda t: replicated_all_reduce(t, group=rs.Ir(4).replica_grouping()), ValueError, "of 4"),
        (lambda t: replicated_all_gather(t, output_shape="stack"), ValueError, "new_axis"),
        (lambda t: replicated_all_gather(t, output_shape="meta_shape"), ValueError, "not a shard"),
        (lambda t: replicated_all_gather(t, 0.5), ValueError, "axis must be an int"),
        (lambda t: replicated_all_gather(t, 1), ProgramError, "no axis 1"),
        (lambda t: replicated_slice(t), ValueError, "does not divide among 2"),
        (lambda t: collectives.all_reduce([]), ValueError, "at least one"),
        (lambda t: collectives.all_reduce([t, t]), ValueError, "specify `ipus`"),
        (lambda t: collectives.all_reduce([t, t], [0]), ValueError, "2 tensors, but 1 IPUs"),
        (
            lambda t: collectives.all_reduce([t, rs.variable(1.0)], [0, 1]),
            ProgramError,
            "one shape",
        ),
    ],
)
def test_faults(fault, error, message):
    with rs.Ir(2).main_graph, pytest.raises(error, match=message):
        fault(rs.variable(np.ones(3, np.float32)))


@pytest.mark.parametrize("kind", [replicated_all_reduce, replicated_reduce_scatter])
def test_float8_cannot_be_reduced(kind):
    with rs.Ir(2).main_graph, pytest.raises(TypeError, match="gathered but not reduced"):
        kind(ops.host_load(rs.h2d_stream((2,), rs.float8_143)))

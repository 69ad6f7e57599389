from functools import partial
from typing import get_args

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim.errors import ProgramError
from replicasim.ops._nn import convolution
from replicasim.ops.conv import PadType
from tests.harness import check_gradients, evaluate, gradients
from tests.ops.image_checks import refused_at_the_call, refused_by_the_session, tensor

NEUTRAL = {"stride": (), "padding": (), "dilation": ()}

# The data's shape, the weight's, the arguments, and the padding that they amount to.
CONVS = [
    ((2, 2, 4, 5), (3, 2, 2, 3), {}, (0, 0, 0, 0)),
    ((3, 4, 5, 4), (6, 2, 3, 2), {"groups": 2, "stride": (2, 1), "padding": (1, 0, 2, 3)}, None),
    ((1, 2, 6, 5), (2, 1, 2, 2), {"groups": 2, "dilation": (3, 2), "padding": (4, 0, 0, 1)}, None),
    ((1, 1, 2, 2), (1, 1, 5, 5), {"padding": (2, 2, 2, 2)}, None),
    ((2, 2, 7), (2, 2, 3), {"stride": [3], "padding": [0, 2], "dilation": [2]}, None),
    ((1, 2, 3, 3, 4), (2, 2, 2, 1, 3), NEUTRAL, (0,) * 6),
    ((1, 1, 5, 6), (1, 1, 2, 3), {"pad_type": "same_upper", "stride": (1, 2)}, (0, 0, 1, 1)),
    ((1, 1, 5, 6), (1, 1, 2, 3), {"pad_type": "same_lower", "dilation": (3, 1)}, (2, 1, 1, 1)),
    ((1, 1, 6, 6), (1, 1, 1, 1), {"pad_type": "same_lower", "stride": (3, 4)}, (0, 0, 0, 0)),
    ((1, 1, 5, 6), (1, 1, 2, 3), {"pad_type": "valid", "padding": (1, 1, 1, 1)}, (0, 0, 0, 0)),
]
# The same, with the crop at the beginning of each axis and the result's extents.
SMALL = (1, 1, 3, 3), (1, 2, 3, 3)
TRANSPOSES = [
    ((2, 2, 3, 4), (2, 3, 2, 3), {}, (0, 0), (4, 6)),
    ((3, 4, 3, 2), (4, 3, 2, 2), {"groups": 2, "stride": (3, 2)}, (0, 0), (8, 4)),
    (*SMALL, {"stride": (2, 2), "padding": (1, 0, 0, 2), "output_padding": (1,)}, (1, 0), (7, 5)),
    ((1, 2, 4), (2, 1, 3), {"stride": (2, 5)}, (0,), (9,)),
    ((1, 1, 2, 2, 2), (1, 1, 2, 2, 2), {}, (0, 0, 0), (3, 3, 3)),
    (*SMALL, {"pad_type": "same_upper"}, (0, 0), (5, 5)),
    (*SMALL, {"output_shape": (4, 2), "padding": (2, 2, 2, 2)}, (0, 1), (4, 2)),
    (*SMALL, {"output_shape": (4, 2), "pad_type": "same_lower"}, (0, 1), (4, 2)),
    (*SMALL, {"output_shape": (1, 2, 4, 3), "pad_type": "same_upper"}, (1, 1), (4, 3)),
    (*SMALL, {"output_shape": (10, 8), "stride": (3, 2)}, (0, 0), (10, 8)),
]


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape) for shape in shapes]


def per_axis(arguments, name, rank):
    return np.array(arguments.get(name) or (1,) * rank)[:rank]


@pytest.mark.parametrize(("data", "weight", "arguments", "padding"), CONVS)
def test_conv(data, weight, arguments, padding):
    x, w = normal(data, weight)
    rank, groups = x.ndim - 2, arguments.get("groups", 1)
    stride, dilation = (per_axis(arguments, name, rank) for name in ("stride", "dilation"))
    pads = np.reshape(padding or arguments["padding"], (2, rank)).T
    padded = np.pad(x, [(0, 0), (0, 0), *pads])
    counts = (padded.shape[2:] - dilation * (np.array(weight[2:]) - 1) - 1) // stride + 1
    expected = np.zeros((data[0], weight[0], *counts))
    for o, c, *tap in np.ndindex(weight):
        channel = o // (weight[0] // groups) * weight[1] + c
        for at in np.ndindex(*counts):
            expected[:, o, *at] += (
                w[o, c, *tap] * padded[:, channel, *(at * stride + tap * dilation)]
            )

    conv = partial(ops.conv, **arguments)
    np.testing.assert_allclose(evaluate(conv, x, w), expected, atol=1e-12, strict=True)
    check_gradients(conv, x, w)


@pytest.mark.parametrize(("data", "weight", "arguments", "crop", "extents"), TRANSPOSES)
def test_conv_transpose(data, weight, arguments, crop, extents):
    x, w = normal(data, weight)
    groups, stride = arguments.get("groups", 1), per_axis(arguments, "stride", x.ndim - 2)
    expected = np.zeros((data[0], weight[1] * groups, *extents))
    for c, o, *tap in np.ndindex(weight):
        channel = c // (weight[0] // groups) * weight[1] + o
        for at in np.ndindex(data[2:]):
            target = at * stride + tap - crop
            if np.all((target >= 0) & (target < extents)):
                expected[:, channel, *target] += w[c, o, *tap] * x[:, c, *at]

    transposed = partial(ops.conv_transpose, **arguments)
    np.testing.assert_allclose(evaluate(transposed, x, w), expected, atol=1e-12, strict=True)
    check_gradients(transposed, x, w)


def test_a_batch_may_be_unfolded_in_uneven_runs(monkeypatch):
    x, w, seed = normal((5, 1, 3, 3), (2, 1, 2, 2), (5, 2, 4, 4))
    conv = partial(ops.conv, padding=(1, 1, 1, 1))
    whole = [evaluate(conv, x, w), *gradients(conv, x, w, seed=seed)]
    monkeypatch.setattr(convolution, "_UNFOLDED_ELEMENTS", 128)
    in_runs = [evaluate(conv, x, w), *gradients(conv, x, w, seed=seed)]
    for found, expected in zip(in_runs, whole, strict=True):
        np.testing.assert_allclose(found, expected)


def test_the_weight_gradient_can_be_differentiated():
    def weight_gradient(x, g):
        w = rs.constant(np.ones((2, 1, 2, 2)), rs.float64)
        graph = rs.gir().create_graph(lambda x, w: ops.conv(x, w), x, w)
        info = rs.transforms.autodiff(graph, grads_required=graph.inputs[1:])
        return ops.call(info.graph, g, x)[0]

    check_gradients(weight_gradient, *normal((2, 1, 3, 3), (2, 2, 2, 2)))


def test_float16_is_summed_in_float32():
    x = np.ones((1, 4096, 1, 1), np.float16)
    found = evaluate(ops.conv, x, x)
    np.testing.assert_array_equal(found, np.full((1, 1, 1, 1), 4096, np.float16), strict=True)


def test_pad_type_is_public():
    assert ops.PadType is PadType
    assert get_args(PadType) == ("not_set", "same_upper", "same_lower", "valid")


@pytest.mark.parametrize(
    ("op", "weight", "arguments", "kind", "message"),
    [
        (ops.conv, (2, 4, 3), {}, ProgramError, "same rank"),
        (ops.conv, (2, 4, 3, 3), {"stride": (1,)}, ProgramError, "length of 2"),
        (ops.conv, (2, 4, 3, 3), {"padding": (1, 1)}, ProgramError, "length of 4"),
        (ops.conv, (2, 4, 3, 3), {"stride": (0, 1)}, ProgramError, "at least 1"),
        (ops.conv, (2, 4, 3, 3), {"stride": 2}, TypeError, "stride must be a sequence"),
        (ops.conv, (2, 4, 3, 3), {"groups": 0}, ProgramError, "at least 1"),
        (ops.conv, (2, 2, 3, 3), {}, ProgramError, "4 channels"),
        (ops.conv, (3, 2, 3, 3), {"groups": 2}, ProgramError, "does not divide"),
        (ops.conv, (2, 4, 6, 3), {}, ProgramError, "spans 6"),
        (ops.conv, (2, 4, 3, 3), {"pad_type": "same"}, ValueError, "pad_type"),
        (ops.conv_transpose, (4, 1, 3, 3), {"pad_type": "same"}, ValueError, "pad_type"),
        (ops.conv_transpose, (2, 4, 3, 3), {}, ProgramError, "4 channels"),
        (ops.conv_transpose, (4, 1, 3, 3), {"dilation": (1, 2)}, ProgramError, "dilation"),
        (ops.conv_transpose, (4, 1, 3, 3), {"padding": (4, 0, 3)}, ProgramError, "nothing"),
        (ops.conv_transpose, (4, 1, 3, 3), {"output_shape": (5,)}, ProgramError, "output_shape"),
        (
            ops.conv_transpose,
            (4, 1, 3, 3),
            {"output_shape": (5, 5), "pad_type": "valid"},
            ProgramError,
            "'valid'",
        ),
    ],
)
def test_bad_arguments(op, weight, arguments, kind, message):
    refused_at_the_call(lambda: op(tensor(1, 4, 5, 5), tensor(*weight), **arguments), kind, message)


@pytest.mark.parametrize("op", [ops.conv, ops.conv_transpose])
def test_bad_dtypes(op):
    def of(*dtypes):
        return lambda: op(*(tensor(1, 1, 2, 2, dtype=dtype) for dtype in dtypes))

    refused_at_the_call(of(rs.float32, rs.float8_143), ProgramError, "_pow2scaled")
    refused_by_the_session(of(rs.int32, rs.int32), "needs floats")
    refused_by_the_session(of(rs.float32, rs.float16), "dtypes differ")

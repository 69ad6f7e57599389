from functools import partial

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim.errors import DeviceError, ProgramError
from replicasim.fp8_utils import host_pow2scale_cast_from_fp8 as from_fp8
from replicasim.fp8_utils import host_pow2scale_cast_to_fp8 as to_fp8
from tests.harness import evaluate
from tests.ops.image_checks import refused_at_the_call, refused_by_the_session, tensor

# Each op as a function of its operands and scale, and the operands' dtypes.
OPS = [
    (partial(ops.pow2scale_cast_to_fp8, data_type=rs.float8_143), [rs.float32]),
    (partial(ops.pow2scale_cast_from_fp8, data_type=rs.float16), [rs.float8_152]),
    (ops.matmul_pow2scaled, [rs.float8_143, rs.float8_152]),
    (ops.conv_pow2scaled, [rs.float8_143, rs.float8_143]),
    (ops.conv_transpose_pow2scaled, [rs.float8_152, rs.float8_143]),
]
each_op = pytest.mark.parametrize(("op", "dtypes"), OPS)


def operands(dtypes):
    return [tensor(1, 1, 2, 2, dtype=dtype) for dtype in dtypes]


def scale():
    return tensor(dtype=rs.int32)


@pytest.mark.parametrize("narrow", [rs.float8_143, rs.float8_152], ids=str)
@pytest.mark.parametrize("wide", [rs.float16, rs.float32], ids=str)
@pytest.mark.parametrize("k", [-32, -3, 0, 31])
def test_casts_agree_with_the_host(narrow, wide, k):
    x = np.arange(0, 2**16, 8, dtype=np.uint16).view(np.float16).astype(wide.as_numpy())

    def there_and_back(t, k):
        codes = ops.pow2scale_cast_to_fp8(t, k, narrow)
        assert codes.name == f"{t.name}_{narrow.name}"
        return codes, ops.pow2scale_cast_from_fp8(codes, k, wide)

    codes, back = evaluate(there_and_back, x, np.int32(k))
    np.testing.assert_array_equal(codes, to_fp8(x, narrow, k), strict=True)
    np.testing.assert_array_equal(back, from_fp8(codes, wide, k), strict=True)


@pytest.mark.parametrize(
    ("scaled", "plain", "shapes", "arguments"),
    [
        (ops.matmul_pow2scaled, ops.matmul, [(2, 1, 3, 4), (5, 4, 2)], {}),
        (ops.matmul_pow2scaled, ops.matmul, [(4,), (4,)], {}),
        (ops.conv_pow2scaled, ops.conv, [(2, 4, 5, 5), (2, 2, 3, 2)], {"groups": 2}),
        (
            ops.conv_transpose_pow2scaled,
            ops.conv_transpose,
            [(2, 2, 3, 3), (2, 3, 2, 2)],
            {"stride": (2, 1), "output_padding": (1, 0)},
        ),
    ],
)
def test_products_are_scaled_before_they_are_rounded(scaled, plain, shapes, arguments):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-7, 8, shape) * 2.0**k for shape, k in zip(shapes, (5, 12), strict=True))
    codes = to_fp8(a, rs.float8_143), to_fp8(b, rs.float8_152)
    found = evaluate(partial(scaled, **arguments), *codes, np.int32(-15))
    expected = evaluate(partial(plain, **arguments), a, b) * 2.0**-15
    np.testing.assert_array_equal(found, expected.astype(np.float16), strict=True)


@each_op
@pytest.mark.parametrize("k", [-33, 32, 2**31 - 1])
def test_a_scale_out_of_range_fails_the_run_unless_the_check_is_off(op, dtypes, k):
    ir = rs.Ir()
    with ir.main_graph:
        zeros = [rs.variable(np.zeros((1, 1, 2, 2), dtype.as_numpy()), dtype) for dtype in dtypes]
        op(*zeros, rs.constant(k, rs.int32))
    with rs.Session(ir) as session, pytest.raises(DeviceError, match=rf"\[-32, 32\).* is {k}"):
        session.run()
    ir._settings.check_float8_scale = False
    with rs.Session(ir) as session:
        assert session.run() == {}


@each_op
def test_bad_scales(op, dtypes):
    def with_scale(*shape):
        return lambda: op(*operands(dtypes), tensor(*shape))

    refused_at_the_call(with_scale(1), ValueError, "must be a scalar tensor")
    refused_at_the_call(with_scale(), TypeError, "must be of type popxl.int32")
    refused_at_the_call(lambda: op(*operands(dtypes), 0), TypeError, "must be a Tensor")


@pytest.mark.parametrize(
    "build",
    [
        lambda: ops.pow2scale_cast_to_fp8(tensor(2), tensor(1), rs.float16),
        lambda: ops.pow2scale_cast_from_fp8(tensor(2), tensor(1), rs.float64),
        lambda: ops.matmul_pow2scaled(*operands([rs.float8_143, rs.float16]), tensor(1)),
        lambda: ops.conv_pow2scaled(*operands([rs.float16, rs.float8_143]), tensor(1)),
        lambda: ops.conv_transpose_pow2scaled(*operands([rs.float32] * 2), tensor(1)),
    ],
)
def test_dtypes_are_checked_before_the_scale(build):
    refused_at_the_call(build, TypeError, "data_type must be|tensor of float8")


def test_bad_operands():
    refused_at_the_call(
        lambda: ops.pow2scale_cast_from_fp8(tensor(2), scale(), rs.float32), ProgramError, "float8"
    )
    refused_at_the_call(
        lambda: ops.matmul_pow2scaled(*[tensor(2, 3, dtype=rs.float8_143)] * 2, scale()),
        ProgramError,
        "matmul_pow2scaled.*inner extents",
    )
    refused_by_the_session(
        lambda: ops.pow2scale_cast_to_fp8(scale(), scale(), rs.float8_143), "not int32"
    )


@each_op
def test_autodiff_is_refused(op, dtypes):
    ir = rs.Ir()
    with ir.main_graph:
        graph = ir.create_graph(lambda *ts: op(*ts), *operands(dtypes), scale())
    with pytest.raises(ProgramError, match="cannot be differentiated"):
        rs.transforms.autodiff(graph)

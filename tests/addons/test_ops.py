import importlib

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import replicasim as rs
from replicasim import addons, ops
from replicasim.addons.ops import fp8_utils
from replicasim.addons.ops import group_quantize_decompress as quantize
from replicasim.addons.ops import replicated_all_reduce_TP as tp
from replicasim.addons.ops import replicated_strided_collectives as strided
from replicasim.addons.ops.fp8_mse_scale import fp8_mse_scale
from replicasim.addons.ops.grad_reduce_square_add import grad_reduce_square_add
from replicasim.addons.ops.layer_norm_distributed import layer_norm_distributed
from replicasim.addons.ops.linear_layout import linear_layout
from replicasim.addons.ops.rotary_pos_embed import (
    rotary_pos_embed,
    trig_table_constants,
    trig_tables,
)
from replicasim.addons.ops.static_sparse_ops import dense_const_sparse_matmul, random_sparse
from replicasim.errors import ProgramError
from tests.harness import evaluate, gradients
from tests.passes.programs import compiled, exchanges, load


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def as_graph(op, *tensors, wrt=None, **settings):
    """The op as the function of a graph: its result, and its gradients for a seed like it."""
    graph = rs.gir().create_graph(op, *tensors, **settings)
    info = rs.transforms.autodiff(graph, grads_required=graph.inputs[:wrt])
    site = ops.call_with_info(graph, *tensors)
    return site.outputs[0], lambda g: ops.call(info.graph, g, inputs_dict=info.inputs_dict(site))


def called(op, *tensors, **settings):
    return ops.call(rs.gir().create_graph(op, *tensors, **settings), *tensors)[0]


@pytest.mark.parametrize("name", ["replicated_all_reduce_TP", "rotary_pos_embed", "fp8_amax_scale"])
def test_inner_modules(name):
    rs.compat.install()
    inner = importlib.import_module(f"popxl_addons.ops.{name}.{name}")
    assert inner is importlib.import_module(f"replicasim.addons.ops.{name}")
    assert callable(addons.ops.fp8_amax_scale) and callable(addons.ops.cross_entropy)


def test_the_six_all_reduces():
    kinds = "", "_identical_inputs", "_identical_grad_inputs"
    functions = [getattr(tp, f"replicated_all_reduce{kind}") for kind in kinds]
    functions += [getattr(strided, f"replicated_all_reduce_strided{kind}") for kind in kinds]

    def build(x, g):
        pairs = [as_graph(f, x, group=rs.gir().replica_grouping(2)) for f in functions]
        return [t for y, backward in pairs for t in (y, *backward(g))]

    x, g = normal(2, 4, 3)
    sx, sg = (np.tile(a[:2] + a[2:], (2, 1)) for a in (x, g))
    assert_array_equal(evaluate(build, x, g, replicas=4), [sx, sg, x, sg, sx, g] * 2)


def test_strided_gather_and_scatter():
    def build(x):
        group = rs.gir().replica_grouping(2)
        shard = strided.replicated_reduce_scatter_strided(x, "mean", group, True)
        largest = strided.replicated_all_reduce_strided(shard, "max", group.transpose())
        assert largest.meta_shape == (2, 3)
        whole = strided.replicated_all_gather_strided(largest, group)
        return whole, called(strided.replicated_all_gather_strided, x, group=group)

    x = normal(4, 2, 3)
    whole, flat = evaluate(build, x, replicas=4)
    assert_allclose(whole, [((x[:2] + x[2:]) / 2).max(0)] * 4)
    assert_array_equal(flat, [x[0::2].ravel(), x[1::2].ravel()] * 2)


@pytest.mark.parametrize("tile_set", ["compute", "io"])
def test_a_graph_of_all_reduces(tile_set):
    def build(x):
        tensors, group = addons.NamedTensors(b=x, a=-x), rs.gir().replica_grouping(2)
        make = strided.replicated_all_reduce_strided_graph
        graph, names = make(tensors, "mean", group, tile_set == "io")
        assert names == ["a", "b"] and graph.graph.outputs[0].tile_set == tile_set
        return graph.bind(tensors).call()

    found = evaluate(build, np.float32([1, 2, 3, 6]), replicas=4)
    assert_array_equal(found, [[-2, -4, -2, -4], [2, 4, 2, 4]])
    assert len(strided.__all__) == 6


def test_strided_collectives_merge_with_the_others():
    def build():
        strided.replicated_all_reduce_strided(load("a"))
        tp.replicated_all_reduce_identical_grad_inputs(load("b"))
        ops.collectives.replicated_all_reduce(load("c"))

    assert [len(call) for call in exchanges(compiled(build))] == [3]


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 1e-2)])
def test_layer_norm_distributed(dtype, tolerance):
    # The squares overflow float16.
    x, g = normal(3, 8, dtype=dtype) * 300, normal(3, 8, dtype=dtype, seed=1)
    w, b = normal(2, 8, dtype=dtype, seed=2)

    def build(x, w, b, g):
        y, backward = as_graph(layer_norm_distributed, x, w, b, group=rs.gir().replica_grouping(2))
        return y, *backward(g)

    parts = (addons.repeat_shard(a, 2, 2, -1, "strided") for a in (x, w, b, g))
    found = [addons.unshard(a[::2], -1) for a in evaluate(build, *parts, replicas=4)]
    x, h = x.astype(float), g * w.astype(float)
    deviation = np.sqrt(x.var(1, keepdims=True) + 1e-5)
    z = (x - x.mean(1, keepdims=True)) / deviation
    dx = (h - h.mean(1, keepdims=True) - z * (h * z).mean(1, keepdims=True)) / deviation
    for got, wanted in zip(found, [z * w + b, dx, (g * z).sum(0), g.sum(0)], strict=True):
        assert got.dtype == dtype
        assert_allclose(got, wanted, atol=tolerance * np.abs(wanted).max())


def test_trig_tables():
    angles = np.outer(np.arange(4100), 500.0 ** (-np.arange(4) / 4))
    for dtype, tolerance in ("float16", 1e-3), ("float32", 5e-4), ("float64", 1e-11):
        tables = trig_tables(4100, 8, 500, dtype)
        assert tables[0].dtype == dtype
        assert_allclose(tables, [np.sin(angles), np.cos(angles)], atol=tolerance)
    found = evaluate(lambda: trig_table_constants(5, 4, dtype=rs.float16))
    assert_array_equal(found, trig_tables(5, 4, 10000, "float16"))


@pytest.mark.parametrize(("rotary_dim", "leading"), [(None, ()), (0, (1,)), (4, (2,))])
def test_rotary(rotary_dim, leading):
    width = rotary_dim or 6
    t, g = normal(2, 2, 5, 3, 6)
    sin, cos = normal(2, *leading, 5, width // 2, seed=1)

    def turned(x, sin):
        out, s, c = x.copy(), sin[..., None, :], cos[..., None, :]
        a, b = x[..., 0:width:2], x[..., 1:width:2]
        out[..., 0:width:2], out[..., 1:width:2] = a * c - b * s, b * c + a * s
        return out

    def build(t, sin, cos, g):
        with pytest.raises(ProgramError, match=r"required gradient for .*/sin"):
            as_graph(rotary_pos_embed, t, sin, cos, rotary_dim=rotary_dim)
        y, backward = as_graph(rotary_pos_embed, t, sin, cos, wrt=1, rotary_dim=rotary_dim)
        return y, *backward(g)

    assert_array_equal(evaluate(build, t, sin, cos, g), [turned(t, sin), turned(g, -sin)])


def test_grad_reduce_square_add():
    def build(x, scale):
        shard = ops.collectives.replica_sharded_slice(x)
        parts = (
            called(grad_reduce_square_add, x, loss_scaling=4),
            called(grad_reduce_square_add, shard, scale),
        )
        assert {part.spec for part in parts} == {rs.TensorSpec((), rs.float32)}
        with pytest.raises(ProgramError, match="required gradient"):
            as_graph(grad_reduce_square_add, x, loss_scaling=2)
        return parts

    x = normal(4, 3, dtype=np.float16) * 300
    whole, parts = evaluate(build, [x, x], np.full(2, 512, np.float16), replicas=2)
    total = np.square(x, dtype=float).sum()
    assert_allclose([*whole, parts.sum()], [total / 16, total / 16, total / 512**2], rtol=1e-6)


def test_packing():
    values = np.array(
        [[0, 15, 1.4, 1.6, 3, 3, 3, 3], [2, 4, 32, 6, 1000.2, 1000.2, 1000.2, 1000.7]]
    )
    packed, scale, bias = quantize.group_quantize_compress_numpy(values, 4)
    assert (packed.dtype, scale.dtype, bias.dtype) == (np.uint16, np.float16, np.float16)
    assert packed.tolist() == [[[0x0F12], [0]], [[0x01F2], [0x666F]]]
    assert_array_equal(scale[..., 0], np.float16([[1, 0], [2, 0.5 / 15]]))
    assert bias.tolist() == [[[0], [3]], [[2], [1000]]]
    back = quantize.group_quantize_decompress_numpy(packed, scale, bias)
    assert back.tolist() == [[0, 15, 1, 2, 3, 3, 3, 3], [2, 4, 32, 6, 1000, 1000, 1000, 1000.5]]


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_decompression(dim):
    values = normal(16, 24)
    packed, scale, bias = quantize.group_quantize_compress_numpy(values, 8, dim)
    wanted = quantize.group_quantize_decompress_numpy(packed, scale, bias, dim)
    assert_allclose(wanted, values, atol=0.51 * scale.max())

    def build(t, scale, bias):
        wide = (ops.cast(x[..., 0], rs.float32) for x in (scale, bias))
        op = quantize.group_quantize_decompress
        return called(op, t, scale, bias, dim=dim), op(t, *wide, dim)

    half, wide = evaluate(build, packed, scale, bias)
    assert_array_equal(half, wanted, strict=True)
    assert wide.dtype == np.float32
    assert_allclose(wide, wanted, atol=4e-3)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_float8_scales(dtype):
    rows = np.array([[1, -3], [240, 0], [241, 0], [0, 0], [1e-7, 0], [6e4, 1]], dtype)

    def build(x):
        formats = rs.float8_143, rs.float8_152
        scales = (addons.fp8_amax_scale, fp8_mse_scale)
        return [called(f, x[i], dtype=d) for f in scales for d in formats for i in range(6)]

    found = np.reshape(evaluate(build, rows), (4, 6))
    assert found.dtype == np.int32
    assert found[:2].tolist() == [
        [6, 0, -1, 31, 30 + (dtype is np.float32), -8],
        [14, 7, 7, 31, 31, -1],
    ]
    host = rs.fp8_utils.host_fp8_mse_scale
    assert found[2:].tolist() == [
        [host(x, d)[1] for x in rows] for d in (rs.float8_143, rs.float8_152)
    ]


def test_the_kernels_reach_other_processes():
    x = normal(4, 8, 8)
    packed = [quantize.group_quantize_compress_numpy(part, 4) for part in x]

    def build(x, *packed):
        product = dense_const_sparse_matmul(x, scipy.sparse.csr_matrix(2 * np.eye(8)), 8)
        return decompress(*packed), product, addons.fp8_amax_scale(x), fp8_mse_scale(x)

    values, product, amax, mse = evaluate(build, x, *zip(*packed, strict=True), replicas=4)
    assert_array_equal(values, [quantize.group_quantize_decompress_numpy(*p) for p in packed])
    assert_array_equal(product, 2 * x)
    assert_array_equal(amax, np.floor(np.log2(240 / np.abs(x).max((1, 2)))))
    assert mse.tolist() == [rs.fp8_utils.host_fp8_mse_scale(part)[1] for part in x]


def test_formats():
    assert fp8_utils.float8_143_def == (4, 3, 8, True, False, 240, 7, -10)
    assert fp8_utils.float8_152_def == (5, 2, 16, True, False, 57344, 15, -17)
    assert fp8_utils.ieee_fp16_denorms == (5, 10, 15, True, True, 65504, 15, -14)
    assert fp8_utils.ieee_fp32_no_denorms == (8, 23, 127, False, True, 3.4028235e38, 127, -126)


def test_linear_layout():
    x = normal(30, 50)
    assert_array_equal(evaluate(lambda t: called(linear_layout, t, bs=3), x), x)
    assert_array_equal(gradients(linear_layout, x, seed=2 * x), [2 * x])
    with rs.Ir().main_graph:
        w = rs.variable(x)
        w @ w.T
        copy = linear_layout(w, 25)
    assert rs.tile_mapping(copy, rs.Target(tiles=8)).elements_per_tile().tolist() == [200] * 7 + [
        100
    ]


@pytest.mark.parametrize(("shape", "dtype"), [((3, 40), np.float32), ((1, 3, 40), np.float16)])
def test_sparse_product(shape, dtype):
    np.random.seed(0)
    dense = normal(40, 25)
    assert random_sparse(dense, 0.2) is dense and 160 < np.count_nonzero(dense) < 240
    assert np.count_nonzero(random_sparse(np.ones(9), 0)) == 1
    x, g = normal(*shape, dtype=dtype), normal(*shape[:-1], 25, dtype=dtype)

    def build(x, g):
        rhs = scipy.sparse.csr_matrix(dense)
        y, backward = as_graph(dense_const_sparse_matmul, x, rhs=rhs, output_cols=25)
        return y, *backward(g)

    for got, wanted in zip(evaluate(build, x, g), [x @ dense, g @ dense.T], strict=True):
        assert got.dtype == dtype
        assert_allclose(got, wanted, rtol=1e-3, atol=1e-6)


def zeros(*shape, dtype=rs.float32):
    return ops.init(shape, dtype)


CSR = scipy.sparse.csr_matrix(np.eye(2))
decompress = quantize.group_quantize_decompress


@pytest.mark.parametrize(
    ("error", "fault"),
    [
        (AssertionError, lambda: layer_norm_distributed(zeros(1, 2, 3), zeros(3), zeros(3))),
        (AssertionError, lambda: layer_norm_distributed(zeros(2, 3), zeros(1, 3), zeros(3))),
        (AssertionError, lambda: rotary_pos_embed(zeros(5, 1, 4), zeros(5, 2), zeros(5, 2))),
        (AssertionError, lambda: rotary_pos_embed(zeros(1, 5, 1, 4), zeros(2), zeros(2))),
        (ProgramError, lambda: rotary_pos_embed(zeros(1, 5, 1, 4), zeros(5, 1), zeros(5, 1), 3)),
        (
            ValueError,
            lambda: quantize.group_quantize_compress_numpy(np.array([0, 1, 2, np.nan]), 4),
        ),
        (
            ValueError,
            lambda: quantize.group_quantize_compress_numpy(np.array([0, 1, 2, np.inf]), 4),
        ),
        (ValueError, lambda: quantize.group_quantize_compress_numpy(np.zeros(6), 4)),
        (NotImplementedError, lambda: decompress(zeros(2, 1, dtype=rs.uint16), zeros(2), zeros(2))),
        (ValueError, lambda: decompress(zeros(2, 3, 1, dtype=rs.uint16), zeros(2, 3), zeros(3, 2))),
        (RuntimeError, lambda: addons.fp8_amax_scale(zeros(2, dtype=rs.int32))),
        (RuntimeError, lambda: fp8_mse_scale(zeros(2), rs.float16)),
        (ValueError, lambda: linear_layout(zeros(2), 0)),
        (RuntimeError, lambda: dense_const_sparse_matmul(zeros(2, 2, 2), CSR, 2)),
        (RuntimeError, lambda: dense_const_sparse_matmul(zeros(2, 2, dtype=rs.int32), CSR, 2)),
        (RuntimeError, lambda: dense_const_sparse_matmul(zeros(2, 2), CSR, 3)),
    ],
)
def test_faults(error, fault):
    with rs.Ir().main_graph, pytest.raises(error):
        fault()

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import truncnorm

import replicasim as rs
from replicasim import addons, ops
from replicasim.addons.layers import Conv2D, Embedding, GroupNorm, LayerNorm, Linear
from replicasim.addons.layers.layer_norm_distributed import LayerNormDistributed
from replicasim.addons.layers.linear_fp8 import LinearFP8
from replicasim.addons.layers.linear_gq import LinearGQ, group_quantize_compress_numpy
from replicasim.addons.ops.group_quantize_decompress import group_quantize_decompress_numpy
from replicasim.addons.testing_utils import TensorInput, ops_of_type, run_module
from tests.harness import evaluate


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


GQ = "weight_compressed", "weight_decompression_scale", "weight_decompression_bias"
# How to make each layer from a grouping, its input's shape, and its variables' shapes and values.
VARIABLES = [
    (partial(Linear, 3), (2, 5, 4), {"weight": ((4, 3), None), "bias": ((3,), 0)}),
    (partial(Linear, 3, False), (4,), {"weight": ((4, 3), None)}),
    (partial(LinearFP8, 3), (2, 4), {"weight": ((4, 3), None), "bias": ((3,), 0)}),
    (partial(GroupNorm, 2), (2, 4, 3), {"weight": ((4,), 1), "bias": ((4,), 0)}),
    (
        partial(Conv2D, 6, (2, 3), groups=2),
        (1, 4, 5, 5),
        {"weight": ((6, 2, 2, 3), None), "bias": ((1, 6, 1, 1), 0)},
    ),
    (
        partial(LinearGQ, 24, group_size=8),
        (2, 16),
        {
            GQ[0]: ((16, 3, 2), 0),
            GQ[1]: ((16, 3, 1), 0),
            GQ[2]: ((16, 3, 1), 0),
            "bias": ((24,), 0),
        },
    ),
    (
        partial(LinearGQ, 24, False, group_size=8, dim=0),
        (2, 16),
        {GQ[0]: ((24, 2, 2), 0), GQ[1]: ((24, 2, 1), 0), GQ[2]: ((24, 2, 1), 0)},
    ),
]


@pytest.mark.parametrize(("make", "shape", "expected"), VARIABLES)
def test_variables(make, shape, expected):
    ir = rs.Ir(2)
    each = ir.replica_grouping(group_size=1)
    np.random.seed(3)
    with ir.main_graph:
        layer = make(replica_grouping=each)
        factories, graph = layer.create_graph(rs.TensorSpec(shape, rs.float16))
    assert [t.name for t in graph.graph.inputs] == ["x", *expected]
    assert layer.replica_grouping is each and vars(layer).items() >= make.keywords.items()
    if isinstance(layer, GroupNorm | Conv2D):
        assert layer.weight is graph.args.weight
    for name, (extents, value) in expected.items():
        data = factories[name].next_data()
        assert data.dtype == (np.uint16 if name == GQ[0] else np.float16)
        if value is None:
            np.random.seed(3)
            # The first draw is the trial.
            value = [truncnorm.rvs(-2, 2, loc=0, scale=0.02, size=extents) for _ in range(3)][1:]
        assert_array_equal(
            data, np.broadcast_to(value, (2, *extents)).astype(data.dtype), strict=True
        )


@pytest.mark.parametrize(("dtype", "tolerance"), [(rs.float32, 1e-5), (rs.float16, 2e-2)])
@pytest.mark.parametrize(
    ("layer", "reference", "shape"),
    [
        (Linear(3), lambda nn: nn.Linear(4, 3), (2, 5, 4)),
        (Linear(3, bias=False), lambda nn: nn.Linear(4, 3, bias=False), (2, 4)),
        (LayerNorm(), lambda nn: nn.LayerNorm(6), (3, 6)),
        (GroupNorm(2, eps=0.5), lambda nn: nn.GroupNorm(2, 4, 0.5), (2, 4, 3, 3)),
        (
            Conv2D(6, (2, 3), (2, 1), (1, 0, 1, 0), (1, 2), groups=2),
            lambda nn: nn.Conv2d(4, 6, (2, 3), (2, 1), (1, 0), (1, 2), 2),
            (2, 4, 6, 7),
        ),
        (
            Conv2D(2, 3, paddings="same_upper", bias=False),
            lambda nn: nn.Conv2d(3, 2, 3, padding="same", bias=False),
            (1, 3, 4, 4),
        ),
    ],
)
def test_against_pytorch(layer, reference, shape, dtype, tolerance):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    x, theirs = torch.randn(shape), reference(torch.nn)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    weights = partial(layer.torch_mapping, nn_layer=theirs, dtype=dtype)
    (y,) = run_module(layer, TensorInput(x, dtype), weights=weights)
    assert y.dtype == dtype.as_numpy()
    assert_allclose(y, theirs(x).detach(), atol=tolerance)


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_quantised_linear(dim):
    torch = pytest.importorskip("torch")
    theirs, x = torch.nn.Linear(16, 24), normal(3, 16)
    weights = partial(LinearGQ.torch_mapping, nn_layer=theirs, group_size=8, dim=dim)
    (y,) = run_module(LinearGQ(24, group_size=8, dim=dim), TensorInput(x), weights=weights)
    packed = group_quantize_compress_numpy(theirs.weight.T, 8, dim)
    wanted = x @ group_quantize_decompress_numpy(*packed, dim) + theirs.bias.detach().numpy()
    assert_allclose(y, wanted, atol=2e-3)


def test_embedding():
    layer, table = Embedding(rs.float32, 20, 3), normal(32, 3)
    assert (layer.n_shards, layer.vocab_shard_size, layer.offsets.tolist()) == (1, 32, [0])
    (y,) = run_module(layer, TensorInput([[3, 19]]), weights=lambda v: {v.weight: table})
    assert_array_equal(y, table[[[3, 19]]])
    (y,) = run_module(
        Embedding(rs.float32, 20, 3, 1), TensorInput([2]), weights=lambda v: {v.weight: table}
    )
    assert_array_equal(y, table[:, [2]])
    assert [Embedding.get_vocab_shard_size(n, 4) for n in (64, 65, 50257)] == [16, 32, 12576]
    assert Embedding.get_offsets(65, 3).tolist() == [0, 32, 64]


def test_sharded_embedding():
    table, words = normal(32, 3), np.array([0, 15, 16, 19], np.int32)

    def build(indices, part):
        each = rs.gir().replica_grouping(group_size=1)
        layer = Embedding(rs.float32, 20, 3, replica_grouping=each)
        factories, graph = layer.create_graph(indices)
        assert layer.weight is graph.args.weight and layer.offsets.tolist() == [0, 16]
        assert factories.weight.replica_grouping == each
        return ops.collectives.replicated_all_reduce(*graph.call(indices, part))

    found = evaluate(build, [words, words - 16], addons.shard(table, 2, 0), replicas=2)
    assert_array_equal(found, [table[words]] * 2)


@pytest.mark.parametrize("members", [None, 2])
def test_distributed_layer_norm(members):
    def build(x):
        ir = rs.gir()
        group = members and ir.replica_grouping(group_size=members)
        factories, graph = LayerNormDistributed(group).create_graph(x, eps=0.5)
        transposed = ir.replica_grouping(2) if members else ir.replica_grouping(group_size=1)
        assert factories.replica_groupings.to_dict() == {"weight": transposed, "bias": transposed}
        return graph.bind(factories.init()).call(x)[0]

    x = normal(4, 3, 2)
    whole = addons.unshard(x[:members], 1)
    wanted = (whole - whole.mean(1, keepdims=True)) / np.sqrt(whole.var(1, keepdims=True) + 0.5)
    assert_allclose(addons.unshard(evaluate(build, x, replicas=4)[:members], 1), wanted, atol=1e-6)


@pytest.mark.parametrize(
    ("metric", "dtype", "size"),
    [
        ("amax", np.float16, 1),
        ("mse", np.float32, 1),
        ("manual_scale", np.float32, 1),
        ("amax", np.float32, 1e-6),
    ],
)
def test_float8_linear(metric, dtype, size):
    """With the small size, two scales add up to more than a float8 product takes."""
    x, w, b = normal(6, 4, dtype=dtype), normal(4, 3, dtype=dtype, seed=1), normal(3, dtype=dtype)
    dy = normal(6, 3, dtype=dtype, seed=2) * size

    def rounded(a, target, largest, headroom=0):
        scale = {
            "amax": min(31, int(np.floor(np.log2(largest / float(np.abs(a).max()))))),
            "mse": rs.fp8_utils.host_fp8_mse_scale(a, target)[1],
            "manual_scale": 2,
        }[metric] - headroom
        codes = rs.fp8_utils.host_pow2scale_cast_to_fp8(a, target, scale)
        return rs.fp8_utils.host_pow2scale_cast_from_fp8(codes, rs.float64, -scale)

    def build(x, w, b, dy):
        _, graph = LinearFP8(3, scale_metric=metric, scale=2).create_graph(x)
        backward = graph.autodiff()
        site = graph.call_with_info(x, w, b)
        return site.outputs[0], *backward.call(dy, args=backward.grad_graph_info.inputs_dict(site))

    x8, w8 = (rounded(a, rs.float8_143, 240) for a in (x, w))
    dy8 = rounded(dy, rs.float8_152, 57344, 3)
    wanted = x8 @ w8 + b, dy8 @ w8.T, x8.T @ dy8, dy.sum(0, float)
    for got, value in zip(evaluate(build, x, w, b, dy), wanted, strict=True):
        assert got.dtype == dtype
        # A product is a float16, whose smallest step is 2**-24.
        assert_allclose(got, value, atol=2e-3 * np.abs(value).max() + 2**-25)


@pytest.mark.parametrize(
    "fault",
    [
        lambda: LayerNorm().create_graph(rs.TensorSpec((2, 3, 4), rs.float32)),
        lambda: Conv2D(2, 1, groups=2).create_graph(rs.TensorSpec((1, 3, 4, 4), rs.float32)),
        lambda: LinearFP8(2, scale_metric="best"),
        lambda: LinearGQ(8),
        lambda: LinearGQ(8, group_size=4, dim=2),
        lambda: LinearGQ(6, group_size=4).create_graph(rs.TensorSpec((2, 4), rs.float32)),
    ],
)
def test_faults(fault):
    with rs.Ir().main_graph, pytest.raises(ValueError):
        fault()


def test_run_module_takes_tensors_by_keyword():
    class Affine(addons.Module):
        def build(self, x, factor, y, z=None):
            return x * factor - y, z

    given = {"z": TensorInput(3, rs.float16), "y": TensorInput([1.0]), "factor": 4}
    y, z = run_module(Affine(), TensorInput([2.0]), **given, weights={})
    assert (y.tolist(), z.item(), z.dtype) == ([7], 3, np.float16)
    assert ops_of_type([1, "a", True], int) == 2

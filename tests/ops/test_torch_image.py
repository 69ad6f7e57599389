"""Values and gradients of the image ops, against PyTorch's."""

from functools import partial

import numpy as np
import pytest

from replicasim import ops
from tests.harness import evaluate, gradients

torch = pytest.importorskip("torch")
F = torch.nn.functional


def compare(ours, theirs, *shapes, tolerance=1e-5):
    rng = np.random.default_rng(0)
    arrays = [rng.random(shape, np.float32) for shape in shapes]
    leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
    expected = theirs(*leaves)
    found = evaluate(ours, *arrays)
    np.testing.assert_allclose(found, expected.detach().numpy(), tolerance, tolerance, strict=True)

    seed = rng.random(found.shape, np.float32)
    expected.backward(torch.tensor(seed))
    for gradient, leaf in zip(gradients(ours, *arrays, seed=seed), leaves, strict=True):
        np.testing.assert_allclose(gradient, leaf.grad.numpy(), 1e-5, 1e-5, strict=True)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(("stride", "pad", "dilation", "groups"), [(1, 0, 1, 1), (2, 1, 2, 2)])
def test_convolutions(rank, stride, pad, dilation, groups):
    data, kernel = (2, 4, *(7, 6, 8)[:rank]), (3, 2, 3)[:rank]
    ours = {"stride": (stride,) * rank, "padding": (pad,) * 2 * rank, "groups": groups}
    theirs = {"stride": stride, "padding": pad, "groups": groups}
    compare(
        partial(ops.conv, dilation=(dilation,) * rank, **ours),
        partial(getattr(F, f"conv{rank}d"), dilation=dilation, **theirs),
        data,
        (6, 4 // groups, *kernel),
    )
    compare(
        partial(ops.conv_transpose, output_padding=(stride - 1,) * rank, **ours),
        partial(getattr(F, f"conv_transpose{rank}d"), output_padding=stride - 1, **theirs),
        data,
        (4, 3, *kernel),
    )


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(("stride", "pad", "ceil"), [(1, 0, False), (2, 1, False), (2, 1, True)])
def test_pools(rank, stride, pad, ceil):
    data, kernel = (2, 3, *(7, 6, 8)[:rank]), (3, 2, 3)[:rank]
    ours = {"kernel_size": kernel, "stride": (stride,) * rank, "padding": (pad,) * 2 * rank}
    theirs = {"kernel_size": kernel, "stride": stride, "padding": pad, "ceil_mode": ceil}
    average = partial(getattr(F, f"avg_pool{rank}d"), count_include_pad=False, **theirs)
    compare(partial(ops.average_pool, ceil_mode=ceil, **ours), average, data)
    maximum = partial(getattr(F, f"max_pool{rank}d"), **theirs)
    compare(partial(ops.max_pool, ceil_mode=ceil, **ours), maximum, data, tolerance=0)


@pytest.mark.parametrize("factors", [(2.0, 3.0), (0.5, 1.5), (2.5, 0.75)])
@pytest.mark.parametrize(
    ("mode", "coordinates", "theirs", "tolerance"),
    [
        ("nearest", "asymmetric", {"mode": "nearest"}, 0),
        ("linear", "half_pixel", {"mode": "bilinear"}, 5e-7),
        ("linear", "align_corners", {"mode": "bilinear", "align_corners": True}, 5e-7),
        ("cubic", "pytorch_half_pixel", {"mode": "bicubic"}, 2e-6),
        ("cubic", "align_corners", {"mode": "bicubic", "align_corners": True}, 2e-6),
    ],
)
def test_interpolate(factors, mode, coordinates, theirs, tolerance):
    compare(
        lambda t: ops.interpolate(t, (1, 1, *factors), mode, "floor", coordinates),
        partial(F.interpolate, scale_factor=factors, **theirs),
        (2, 3, 6, 8),
        tolerance=tolerance,
    )

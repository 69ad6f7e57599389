import math
from functools import partial

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim.errors import ProgramError, RunError
from tests.harness import check_gradients, evaluate
from tests.ops.image_checks import refused_at_the_call, refused_by_the_session, tensor

COORDINATES = {
    "half_pixel": lambda i, d, f: (i + 0.5) / f - 0.5,
    "pytorch_half_pixel": lambda i, d, f: (i + 0.5) / f - 0.5 if d * f > 1 else 0,
    "asymmetric": lambda i, d, f: i / f,
    "align_corners": lambda i, d, f: i * (d - 1) / (d * f - 1) if d * f != 1 else 0,
}


def keys(d):
    near, far = [1.25, -2.25, 0, 1], [-0.75, 3.75, -6, 3]
    return np.polyval(near if abs(d) <= 1 else far, abs(d)) * (abs(d) < 2)


# The weight of the element that lies `d` after the source coordinate.
FILTERS = {
    ("nearest", "floor"): lambda d: -1 < d <= 0,
    ("nearest", "ceil"): lambda d: 0 <= d < 1,
    ("nearest", "round_prefer_floor"): lambda d: -0.5 <= d < 0.5,
    ("nearest", "round_prefer_ceil"): lambda d: -0.5 < d <= 0.5,
    ("linear", "floor"): lambda d: max(0, 1 - abs(d)),
    ("cubic", "floor"): keys,
}


@pytest.mark.parametrize("modes", FILTERS, ids="-".join)
@pytest.mark.parametrize("coordinates", COORDINATES)
def test_interpolate(modes, coordinates):
    expected = x = np.random.default_rng(0).normal(size=(2, 1, 4, 5))
    factors = (2, 1, 0.25, 1.5)
    for axis, (extent, f) in enumerate(zip(x.shape, factors, strict=True)):
        matrix = np.zeros((math.floor(extent * f), extent))
        for i in range(len(matrix)):
            for j in range(-3, extent + 3):
                distance = j - COORDINATES[coordinates](i, extent, f)
                matrix[i, np.clip(j, 0, extent - 1)] += FILTERS[modes](distance)
        expected = np.moveaxis(np.tensordot(matrix, expected, (1, axis)), 0, axis)

    def resize(t):
        return ops.interpolate(t, factors, *modes, coordinates)

    np.testing.assert_allclose(evaluate(resize, x), expected, atol=1e-5, strict=True)
    check_gradients(resize, x)


def test_extents_are_computed_in_float32():
    with rs.Ir().main_graph:
        assert ops.interpolate(tensor(10, 100), (0.7, 0.29)).shape == (7, 29)


def test_nearest_moves_integers_exactly():
    x = np.array([2**31 - 1, -7], np.int32)
    found = evaluate(lambda t: ops.interpolate(t, [2]), x)
    np.testing.assert_array_equal(found, x.repeat(2), strict=True)


@pytest.mark.parametrize(
    ("arguments", "kind"),
    [
        ({"scale_factor": (2, 2)}, ProgramError),
        ({"scale_factor": (1, 1, 0, 1)}, ProgramError),
        ({"mode": "area"}, ValueError),
        ({"nearest_mode": "even"}, ValueError),
        ({"coordinate_transformation_mode": "corners"}, ValueError),
    ],
)
def test_interpolate_bad_arguments(arguments, kind):
    refused_at_the_call(lambda: ops.interpolate(tensor(1, 1, 2, 2), **arguments), kind, *arguments)


def test_interpolate_late_errors():
    refused_by_the_session(
        lambda: ops.interpolate(tensor(2), [2], "linear", "floor", "tf_crop_and_resize"), "tf_crop"
    )
    refused_by_the_session(
        lambda: ops.interpolate(tensor(2, dtype=rs.int32), [2], "linear"), "needs floats"
    )


# Inside, swapped corners, less than a pixel, past the end, far before the beginning.
ROIS = np.array([[1, 0.5, 7, 6], [6, 5, 2, 1], [3, 3, 3.2, 3.4], [5, 4, 19, 13], [-9, -7, 3, 2]])
BATCH_INDEX = np.array([1, 0, 1, 1, 0], np.int32)


@pytest.mark.parametrize(("size", "scale", "ratio"), [((2, 3), 0.5, 2), ((3, 1), 1.25, 1)])
def test_roi_align(size, scale, ratio):
    x = np.random.default_rng(0).normal(size=(2, 2, 4, 5))

    def tent(start, end, bins, extent):
        samples = start + (np.arange(bins * ratio) + 0.5) * max(end - start, 1) / (bins * ratio)
        distances = abs(samples.clip(0, extent - 1)[:, None] - np.arange(extent))
        weights = np.maximum(1 - distances, 0) * (samples <= extent)[:, None]
        return weights.reshape(bins, ratio, extent).mean(axis=1)

    expected = [
        tent(y1, y2, size[0], 4) @ x[image] @ tent(x1, x2, size[1], 5).T
        for (x1, y1, x2, y2), image in zip(ROIS * scale, BATCH_INDEX, strict=True)
    ]
    align = partial(ops.roi_align, output_size=size, spatial_scale=scale, sampling_ratio=ratio)
    np.testing.assert_allclose(evaluate(align, x, ROIS, BATCH_INDEX), expected, atol=1e-12)
    check_gradients(align, x, ROIS, BATCH_INDEX, wrt=[0])


def test_roi_align_of_bad_data():
    def run(box, image):
        arrays = np.ones((1, 1, 2, 2)), np.array([box], float), np.array([image], np.int32)
        return evaluate(lambda *ts: ops.roi_align(*ts, (1, 1), 1, 1), *arrays)

    assert np.isnan(run([np.nan, 0, np.inf, 1], 0)).all()
    for image in (-1, 1):
        with pytest.raises(RunError, match=f"batch_index holds {image}, but the batch has 1"):
            run([0, 0, 1, 1], image)


def test_roi_align_bad_arguments():
    def align(t=(1, 1, 2, 2), rois=(3, 4), index=(3,), size=(2, 2), scale=1, ratio=1):
        return lambda: ops.roi_align(
            tensor(*t), tensor(*rois), tensor(*index, dtype=rs.int32), size, scale, ratio
        )

    refused_at_the_call(align(t=(1, 2, 2)), ProgramError, "N, C, H, W")
    refused_at_the_call(align(rois=(3, 5)), ProgramError, "R regions")
    refused_at_the_call(align(index=(3, 1)), ProgramError, "R regions")
    refused_at_the_call(align(size=(2,)), ProgramError, "output_size")
    refused_by_the_session(align(scale=0), "spatial_scale")
    refused_by_the_session(align(ratio=0), "sampling_ratio")

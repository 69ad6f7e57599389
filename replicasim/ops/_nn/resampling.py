"""Resizing. Along each axis, an output element is a weighted sum of a few input elements."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from replicasim._ir.node import apply, check_tensors, op_error
from replicasim._ir.op import Op
from replicasim._ir.replica import Replica
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._support.arrays import Array, Call
from replicasim._support.choices import check_choice
from replicasim.errors import ProgramError

Mode = Literal["nearest", "linear", "cubic"]
NearestMode = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
CoordinateMode = Literal[
    "half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners", "tf_crop_and_resize"
]

# The coefficient of Keys's cubic kernel.
_KEYS = -0.75


class Resize(NamedTuple):
    """The map along one axis. It is worked out in float32, as PyTorch's is, to round alike."""

    axis: int
    extent: int
    factor: float
    mode: Mode
    nearest_mode: NearestMode
    coordinate_mode: CoordinateMode

    @property
    def scaled_extent(self) -> np.float32:
        return np.float32(self.extent) * np.float32(self.factor)

    def coordinates(self) -> Array:
        """Where each output element lies in the input."""
        scaled, factor = self.scaled_extent, np.float32(self.factor)
        i = np.arange(int(scaled), dtype=np.float32)
        if self.coordinate_mode == "asymmetric":
            return i / factor
        if self.coordinate_mode != "half_pixel" and scaled <= 1:
            return np.zeros_like(i)
        if self.coordinate_mode == "align_corners":
            return i * (self.extent - 1) / (scaled - 1)
        return (i + 0.5) / factor - 0.5

    def taps(self) -> tuple[Array, Array]:
        """Input indices and their weights, with a row for each tap and a column for each output."""
        x = self.coordinates()
        if self.mode == "nearest":
            indices, weights = [_rounded(x, self.nearest_mode)], [np.ones_like(x)]
        elif self.mode == "linear":
            w = np.maximum(x, 0) % 1
            indices, weights = [np.floor(x), np.ceil(x)], [1 - w, w]
        else:
            w = x - np.floor(x)
            indices = [np.floor(x) + offset for offset in (-1, 0, 1, 2)]
            weights = [_far_weight(w + 1), _near_weight(w), _near_weight(1 - w), _far_weight(2 - w)]
        return np.array(indices, np.intp).clip(0, self.extent - 1), np.array(weights)


def _rounded(x: Array, mode: NearestMode) -> Array:
    below = np.floor(x)
    fraction = x - below
    goes_up = {
        "floor": False,
        "ceil": fraction > 0,
        "round_prefer_floor": fraction > 0.5,
        "round_prefer_ceil": fraction >= 0.5,
    }
    return np.asarray(below + goes_up[mode])


def _near_weight(distance: Array) -> Array:
    return ((_KEYS + 2) * distance - (_KEYS + 3)) * distance * distance + 1


def _far_weight(distance: Array) -> Array:
    return ((_KEYS * distance - 5 * _KEYS) * distance + 8 * _KEYS) * distance - 4 * _KEYS


class Interpolate(Op):
    resizes: tuple[Resize, ...]
    coordinate_mode: CoordinateMode
    float_only = strided = True

    def infer(self, x: TensorSpec) -> TensorSpec:
        extents = {resize.axis: int(resize.scaled_extent) for resize in self.resizes}
        return TensorSpec((dict(enumerate(x.shape)) | extents).values(), x.dtype)

    def check(self, x: TensorSpec) -> None:
        if self.coordinate_mode == "tf_crop_and_resize":
            raise ProgramError("'tf_crop_and_resize' is not supported: it needs a region to crop.")

    def bind(self, replica: Replica, out: Array, x: Array) -> Iterable[Call]:
        maps = [(resize.axis, *resize.taps()) for resize in self.resizes]

        def call() -> None:
            y = x
            for axis, indices, weights in maps:
                y = self.resample(y, axis, indices, weights)
            out[...] = y

        yield call

    def resample(self, x: Array, axis: int, indices: Array, weights: Array) -> Array:
        weights = weights.reshape(weights.shape + (1,) * (x.ndim - 1 - axis))
        total: Array = x.take(indices[0], axis) * weights[0]
        for index, weight in zip(indices[1:], weights[1:], strict=True):
            total += x.take(index, axis) * weight
        return total

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return apply(InterpolateGrad(self), g=g)


class InterpolateNearest(Interpolate):
    name = "interpolate"
    float_only, moves_data = False, True

    def resample(self, x: Array, axis: int, indices: Array, weights: Array) -> Array:
        return np.asarray(x.take(indices[0], axis))


class InterpolateGrad(Op):
    forward: Interpolate
    float_only = strided = True

    def infer(self, g: TensorSpec) -> TensorSpec:
        extents = {resize.axis: resize.extent for resize in self.forward.resizes}
        return TensorSpec((dict(enumerate(g.shape)) | extents).values(), g.dtype)

    def check(self, g: TensorSpec) -> None:
        self.forward.check(g)

    def bind(self, replica: Replica, out: Array, g: Array) -> Iterable[Call]:
        maps = [(resize.axis, _transpose(resize, g.dtype)) for resize in self.forward.resizes]

        def call() -> None:
            y = g
            for axis, matrix in maps:
                rows = np.moveaxis(y, axis, 0)
                spread = matrix @ rows.reshape(len(rows), -1)
                y = np.moveaxis(spread.reshape(len(spread), *rows.shape[1:]), 0, axis)
            out[...] = y

        yield call if g.size else lambda: out.fill(0)

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return apply(self.forward, g=g)


def _transpose(resize: Resize, dtype: np.dtype[Any]) -> Any:
    from scipy.sparse import csr_array

    indices, weights = resize.taps()
    places = indices.ravel(), np.indices(indices.shape)[1].ravel()
    return csr_array((weights.astype(dtype).ravel(), places), (resize.extent, indices.shape[1]))


def interpolate(
    t: Tensor,
    scale_factor: Sequence[float] = (1.0, 1.0, 1.0, 1.0),
    mode: Mode = "nearest",
    nearest_mode: NearestMode = "round_prefer_floor",
    coordinate_transformation_mode: CoordinateMode = "half_pixel",
) -> Tensor:
    """`t` resized as by ONNX's `Resize`, with a factor for every axis, batch and channel included.

    An extent becomes `floor(extent * factor)`. `mode` is "nearest", "linear" or "cubic". Samples
    that fall outside `t` take the value at its edge.
    """
    check_tensors(t=t)
    coordinate_mode = coordinate_transformation_mode
    check_choice("mode", mode, get_args(Mode))
    check_choice("nearest_mode", nearest_mode, get_args(NearestMode))
    check_choice("coordinate_transformation_mode", coordinate_mode, get_args(CoordinateMode))
    factors = np.asarray(scale_factor, np.float32)
    if factors.shape != (t.rank,) or not np.all(np.isfinite(factors) & (factors > 0)):
        cause = f"scale_factor needs a positive factor for every axis, but it is {scale_factor}."
        raise op_error(Interpolate.name, cause, [t])
    resizes = tuple(
        Resize(axis, t.shape[axis], factor, mode, nearest_mode, coordinate_mode)
        for axis, factor in enumerate(factors.tolist())
        if factor != 1
    )
    kind = InterpolateNearest if mode == "nearest" else Interpolate
    return apply(kind(resizes, coordinate_mode), t=t)

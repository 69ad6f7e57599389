"""RoI align, as a sparse matrix from the pixels of all images to the bins of all regions."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from replicasim._ir.node import apply
from replicasim._ir.op import Op
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._support.arrays import Array, Shape
from replicasim.errors import ProgramError, RunError
from replicasim.ops._nn.windows import integers, require_positive


class Sampling(NamedTuple):
    output_size: Shape
    spatial_scale: float
    ratio: int

    def check(self, rois: TensorSpec, batch_index: TensorSpec) -> None:
        if self.ratio < 1:
            raise ProgramError(f"sampling_ratio must be at least 1, not {self.ratio}.")
        if not self.spatial_scale > 0:
            raise ProgramError(f"spatial_scale must be positive, not {self.spatial_scale}.")
        if not (rois.dtype.is_floating_point and batch_index.dtype.is_int):
            raise ProgramError("rois must hold floats, and batch_index integers.")

    def matrix(self, images: Shape, rois: Array, batch_index: Array, dtype: np.dtype[Any]) -> Any:
        from scipy.sparse import csr_array

        batch, _, height, width = images
        if (outside := batch_index[(batch_index < 0) | (batch_index >= batch)]).size:
            raise RunError(f"batch_index holds {outside[0]}, but the batch has {batch} images.")
        x1, y1, x2, y2 = rois.T.astype(dtype) * self.spatial_scale
        rows, row_weights = self._taps(y1, y2, self.output_size[0], height)
        columns, column_weights = self._taps(x1, x2, self.output_size[1], width)
        rows += batch_index.astype(np.intp)[:, None, None] * height

        # Axes: region, bin row, bin column, row tap, column tap.
        down, across = np.s_[:, :, None, :, None], np.s_[:, None, :, None, :]
        pixels = rows[down] * width + columns[across]
        weights = row_weights[down] * column_weights[across] / self.ratio**2
        starts = np.arange(0, pixels.size + 1, (2 * self.ratio) ** 2)
        shape = len(starts) - 1, batch * height * width
        matrix = csr_array((weights.ravel(), pixels.ravel(), starts), shape)
        # A sample that counts as 0 must do so even beside an infinite pixel.
        matrix.eliminate_zeros()
        return matrix

    def _taps(self, start: Array, end: Array, bins: int, extent: int) -> tuple[Array, Array]:
        """Along one axis, the indices and weights of the two neighbours of each bin's samples."""
        start, size = start[:, None, None], np.maximum(end - start, 1)[:, None, None] / bins
        bin_numbers = np.arange(bins, dtype=start.dtype)[:, None]
        centres = np.arange(self.ratio, dtype=start.dtype) + 0.5
        x = start + bin_numbers * size + centres * size / self.ratio
        counts, x = x <= extent, x.clip(0, extent - 1)
        # A box that holds NaN gets NaN weights, but its indices must still be inside the image.
        below, fraction = np.nan_to_num(x).astype(np.intp), x % 1
        indices = np.concatenate([below, np.minimum(below + 1, extent - 1)], axis=-1)
        return indices, np.concatenate([(1 - fraction) * counts, fraction * counts], axis=-1)


def _apply_to_channels(matrix: Any, x: Array, shape: Shape) -> Array:
    """`matrix` times each channel of `x`. Both `x` and the result, of `shape`, are NCHW."""
    batch, channels, *image = shape
    rows = np.moveaxis(x, 1, -1).reshape(matrix.shape[1], channels)
    product: Array = matrix @ rows
    return np.moveaxis(product.reshape(batch, *image, channels), -1, 1)


class RoiAlign(Op):
    sampling: Sampling
    float_only = strided = True

    def infer(self, x: TensorSpec, rois: TensorSpec, batch_index: TensorSpec) -> TensorSpec:
        size = self.sampling.output_size
        if x.rank != 4 or not math.prod(x.shape[2:]):
            raise ProgramError("t must have the shape (N, C, H, W), with at least one pixel.")
        if rois.shape[1:] != (4,) or batch_index.shape != rois.shape[:1]:
            raise ProgramError("for R regions, rois must have shape (R, 4) and batch_index (R,).")
        if len(size) != 2:
            raise ProgramError(f"output_size must be a height and a width, not {size}.")
        require_positive(output_size=size)
        return TensorSpec((rois.shape[0], x.shape[1], *size), x.dtype)

    def check(self, x: TensorSpec, rois: TensorSpec, batch_index: TensorSpec) -> None:
        self.sampling.check(rois, batch_index)

    def compute(self, x: Array, rois: Array, batch_index: Array) -> Array:
        matrix = self.sampling.matrix(x.shape, rois, batch_index, x.dtype)
        return _apply_to_channels(matrix, x, (len(rois), x.shape[1], *self.sampling.output_size))

    def grad(
        self, g: Tensor, y: Tensor, x: Tensor, rois: Tensor, batch_index: Tensor
    ) -> tuple[Tensor, None, None]:
        op = RoiAlignGrad(self.sampling, x.shape)
        return apply(op, g=g, rois=rois, batch_index=batch_index), None, None


class RoiAlignGrad(RoiAlign):
    images: Shape

    def infer(self, g: TensorSpec, rois: TensorSpec, batch_index: TensorSpec) -> TensorSpec:
        return TensorSpec(self.images, g.dtype)

    def compute(self, g: Array, rois: Array, batch_index: Array) -> Array:
        matrix = self.sampling.matrix(self.images, rois, batch_index, g.dtype)
        return _apply_to_channels(matrix.T, g, self.images)

    def grad(
        self, g: Tensor, y: Tensor, x: Tensor, rois: Tensor, batch_index: Tensor
    ) -> tuple[Tensor, None, None]:
        return apply(RoiAlign(self.sampling), g=g, rois=rois, batch_index=batch_index), None, None


def roi_align(
    t: Tensor,
    rois: Tensor,
    batch_index: Tensor,
    output_size: Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
) -> Tensor:
    """Regions of the images `t`, `(N, C, H, W)`, each resampled to `output_size` bins.

    Row `r` of `rois` is the box `x1, y1, x2, y2` in image `batch_index[r]`. It is multiplied by
    `spatial_scale`, with no half-pixel shift, and made at least one pixel wide and high. A bin is
    the mean of `sampling_ratio` squared bilinear samples. Only `t` gets a gradient.
    """
    size, scale = integers("output_size", output_size), float(np.float32(spatial_scale))
    op = RoiAlign(Sampling(size, scale, operator.index(sampling_ratio)))
    return apply(op, t=t, rois=rois, batch_index=batch_index)

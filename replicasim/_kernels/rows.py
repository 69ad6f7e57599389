"""Quick kernels for matrices and their rows, where NumPy's obvious call is slow."""

import math
from collections.abc import Callable, Collection, Iterator
from functools import partial

import numpy as np

from replicasim._ir.formula import Domain, in_rows
from replicasim._ir.lowering import Operand
from replicasim._ir.replica import Replica
from replicasim._support.arrays import Array, Call

# `dot` starts a microsecond sooner than `matmul`, but clears its result first.
_LARGEST_DOT = 4096
# Past this length, BLAS's running sums lose digits that NumPy's pairwise sum keeps.
_LONGEST_BLAS_SUM = 4096


def as_rows(x: Array, axis: int = -1) -> Array:
    """A dense array as a matrix, whose rows run over `axis` and all later axes."""
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def bind_product(out: Array, a: Array, b: Array) -> Call:
    """A call that writes the matrix product `a @ b` to `out`."""
    suits_dot = (
        out.flags.c_contiguous
        # `dot` takes a lone element for a scale factor, and skips the product if that is 0.
        and all(x.ndim <= 2 and x.size > 1 and x.flags.forc for x in (a, b))
        and a.dtype == b.dtype == out.dtype
    )
    # `matmul` does not give BLAS a column times a row.
    if suits_dot and (out.size <= _LARGEST_DOT or a.shape[-1] == 1):
        return partial(a.dot, b, out)
    return partial(np.matmul, a, b, out, casting="unsafe")


def multiplier(replica: Replica, factor: Array) -> Callable[[Array, Array, Array], list[Call]]:
    """What binds a step's products. Its factors have 16 bits only if the CPUs multiply those."""
    return replica.multiplier() if factor.itemsize == 2 else lambda *xs: [bind_product(*xs)]


def bind_row_sums(out: Array, x: Array) -> Call:
    """A call that sums each row of the matrix `x` into the vector `out`."""
    if x.shape[1] > _LONGEST_BLAS_SUM and x.flags.c_contiguous:
        return partial(np.add.reduce, x, 1, None, out)
    return bind_product(out, x, np.ones(x.shape[1], x.dtype))


def bind_sum(out: Array, x: Array, axes: tuple[int, ...]) -> Call:
    """A call that sums `x` over rising `axes` into `out`, which may keep them one long.

    `ops.sum` and the gradient of a broadcast share it, so that they agree bit for bit.
    """
    leading = axes == tuple(range(len(axes))) and 1 < out.size < x.size
    if leading and x.dtype.kind == "f" and x.flags.c_contiguous and out.flags.c_contiguous:
        # A bias's gradient. BLAS sums down the rows about twice as fast.
        return bind_row_sums(out.reshape(-1), x.reshape(-1, out.size).T)
    return partial(np.add.reduce, x, axes, out.dtype, out, out.ndim == x.ndim)


def sum_domain(out: Operand, x: Operand, axes: Collection[int]) -> Domain | None:
    """For a formula that sums over these axes, if they are the first ones or the last."""
    summed = [axis in axes for axis, extent in enumerate(x.spec.shape) if extent > 1]
    if not (x.spec.dtype.is_floating_point and any(summed)):
        return None
    if summed == sorted(summed):
        return in_rows(x.spec.nelms // out.spec.nelms, [out], [x])
    if summed == sorted(summed, reverse=True):
        return in_rows(out.spec.nelms, [out], [x], across=[out])
    return None


def bind_row_maxima(replica: Replica, out: Array, x: Array) -> Iterator[Call]:
    """Calls that put the maximum of each row of a dense matrix, or its NaN, in the vector `out`."""
    # Over short rows, `argmax` is up to three times as fast as `max`.
    positions = replica.scratch(out.shape, np.intp)
    yield partial(x.argmax, 1, positions)
    yield partial(np.add, positions, np.arange(len(x)) * x.shape[1], positions)
    yield partial(x.take, positions, None, out, "clip")

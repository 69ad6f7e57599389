"""Products with a constant sparse matrix."""

from typing import Any

import numpy as np

from replicasim import Tensor, TensorSpec, dtypes, ops
from replicasim._ir.node import check_tensors
from replicasim._support.arrays import Array

__all__ = ["dense_const_sparse_matmul", "random_sparse"]


def _gradient(g: Tensor, y: Tensor, lhs: Tensor, *, rhs: Any) -> Tensor:
    return dense_const_sparse_matmul(g, rhs.T, lhs.shape[-1])


@ops.custom_op(
    shape_rule=lambda x, rhs: TensorSpec((*x.shape[:-1], rhs.shape[1]), x.dtype),
    grad=_gradient,
    cost=lambda x, rhs: {"flops": 2 * x.shape[-2] * int(rhs.nnz)},
    deterministic=True,
    name="dense_const_sparse_matmul",
)
def _product(lhs: Array, *, rhs: Any) -> Array:
    rows = lhs.reshape(lhs.shape[-2:]).astype(np.float32)
    return np.asarray(rows @ rhs, lhs.dtype).reshape(*lhs.shape[:-1], rhs.shape[1])


def dense_const_sparse_matmul(lhs: Tensor, rhs: Any, output_cols: int) -> Tensor:
    """`lhs @ rhs`, for a SciPy CSR matrix `rhs` that has `output_cols` columns."""
    check_tensors(lhs=lhs)
    if lhs.dtype not in (dtypes.float16, dtypes.float32):
        raise RuntimeError(f"lhs must be float16 or float32, not {lhs.dtype.name}.")
    if lhs.rank < 2 or lhs.shape[:-2] not in ((), (1,)):
        raise RuntimeError(f"lhs must have the shape (m, k) or (1, m, k), not {lhs.shape}.")
    if rhs.shape != (expected := (lhs.shape[-1], output_cols)):
        raise RuntimeError(f"rhs must have the shape {expected}, not {rhs.shape}.")
    result: Tensor = _product(lhs, rhs=rhs.astype(np.float32))
    return result


def random_sparse(dense: Array, density: float = 0.5) -> Array:
    """`dense` itself, with each element zeroed with probability `1 - density`. One is kept."""
    dropped = np.random.random(dense.shape) >= density
    if dropped.size and dropped.all():
        dropped.flat[np.random.randint(dropped.size)] = False
    dense[dropped] = 0
    return dense

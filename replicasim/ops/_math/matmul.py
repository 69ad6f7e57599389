"""The matrix product."""

import math
from collections.abc import Iterable, Sequence

from replicasim import dtypes
from replicasim._ir import cost
from replicasim._ir.cost import Cost
from replicasim._ir.logical_work import LogicalWork, Product, matrix_product
from replicasim._ir.node import apply, check_tensors
from replicasim._ir.op import Op, bind_copy
from replicasim._ir.replica import Replica
from replicasim._ir.routes import Route
from replicasim._ir.spec import TensorSpec, as_dtype
from replicasim._ir.tensor import Tensor
from replicasim._ir.terms import PRODUCT, Numbers, Term
from replicasim._kernels.rows import multiplier
from replicasim._support.arrays import Array, Call, Shape
from replicasim._tiles import Target, TileMapping, blocks
from replicasim.errors import ProgramError
from replicasim.ops._indexing.shape import reshaped, transpose
from replicasim.ops._math.elementwise import broadcast_shape, require_one_dtype, sum_to


def matmul_shape(lhs: Shape, rhs: Shape) -> Shape:
    """The shape of a product, by the rules of `np.matmul`."""
    if not lhs or not rhs:
        raise ProgramError("a scalar has no matrix product. Use mul.")
    inner, columns = (rhs[-2], rhs[-1:]) if len(rhs) > 1 else (rhs[0], ())
    if lhs[-1] != inner:
        raise ProgramError(f"the inner extents differ: {lhs[-1]} and {inner}.")
    return (*broadcast_shape(lhs[:-2], rhs[:-2]), *lhs[-2:-1], *columns)


class Matmul(Op):
    dtype: dtypes.dtype
    strided = float_only = multiplies = True

    def infer(self, lhs: TensorSpec, rhs: TensorSpec) -> TensorSpec:
        if lhs.dtype._is_float8 or rhs.dtype._is_float8:
            raise ProgramError("it does not take float8. Use matmul_pow2scaled.")
        return TensorSpec(matmul_shape(lhs.shape, rhs.shape), self.dtype)

    def check(self, lhs: TensorSpec, rhs: TensorSpec) -> None:
        require_one_dtype(lhs, rhs)
        if self.dtype._is_float8 or not self.dtype.is_floating_point:
            raise ProgramError(f"it cannot give a result in {self.dtype.name}.")

    def layout(self, index: int, spec: TensorSpec, target: Target, tile: int) -> TileMapping:
        return blocks(spec.shape, spec.dtype.as_numpy().itemsize, target, tile)

    def bind(self, replica: Replica, out: Array, lhs: Array, rhs: Array) -> Iterable[Call]:
        if math.prod(rhs.shape[:-2]) == 1:
            # NumPy would call BLAS once for each matrix of the batch.
            folded = (math.prod(lhs.shape[:-1]), lhs.shape[-1])
            try:
                lhs = lhs.reshape(folded, copy=False)
            except ValueError:
                dense = replica.scratch(lhs.shape, lhs.dtype)
                yield bind_copy(dense, lhs)
                lhs = dense.reshape(folded)
            rhs = rhs.reshape(rhs.shape[-2:], copy=False)
            out = out.reshape(folded[:1] + rhs.shape[1:], copy=False)
        yield from multiplier(replica, lhs)(out, lhs, rhs)

    def _product(self, out: TensorSpec, lhs: TensorSpec, rhs: TensorSpec) -> Product:
        inner, columns = lhs.shape[-1], rhs.shape[-1] if rhs.rank > 1 else 1
        is_folded = math.prod(rhs.shape[:-2]) == 1
        count = 1 if is_folded else math.prod(broadcast_shape(lhs.shape[:-2], rhs.shape[:-2]))
        return Product(count, out.nelms // max(1, count * columns), inner, columns)

    def cost(self, out: TensorSpec, lhs: TensorSpec, rhs: TensorSpec) -> Cost:
        return cost.products(*self._product(out, lhs, rhs), lhs.dtype.as_numpy().itemsize)

    def work(self, outputs: Sequence[TensorSpec], inputs: Sequence[TensorSpec]) -> LogicalWork:
        return matrix_product(self._product(*outputs, *inputs), inputs[0].dtype)

    def grad(self, g: Tensor, y: Tensor, lhs: Tensor, rhs: Tensor) -> Sequence[Tensor]:
        left = lhs.shape if lhs.rank > 1 else (1, *lhs.shape)
        right = rhs.shape if rhs.rank > 1 else (*rhs.shape, 1)
        if math.prod(right[:-2]) == 1:
            # With the batch folded into the rows, the product itself sums over it.
            left, right = (math.prod(left[:-1]), left[-1]), right[-2:]
        a, b, g = reshaped(lhs, left), reshaped(rhs, right), reshaped(g, matmul_shape(left, right))
        of_lhs = apply(MatmulGrad(lhs.dtype), lhs=g, rhs=_swapped(b))
        of_rhs = apply(MatmulGrad(rhs.dtype), lhs=_swapped(a), rhs=g)
        return reshaped(sum_to(of_lhs, left), lhs.shape), reshaped(sum_to(of_rhs, right), rhs.shape)

    def routes(
        self, out: TensorSpec, inputs: Sequence[TensorSpec], constants: Sequence[Array | None]
    ) -> Sequence[Route]:
        lhs, rhs = inputs
        batch = out.rank - (lhs.rank > 1) - (rhs.rank > 1)
        left = (*range(batch + 2 - lhs.rank, batch), batch) if lhs.rank > 1 else ()
        right = (*range(batch + 2 - rhs.rank, batch), None, out.rank - 1)
        return [Route((*left, None)), Route(right if rhs.rank > 1 else (None,))]

    def terms(self, inputs: Sequence[TensorSpec], numbers: Numbers) -> Sequence[Term]:
        return PRODUCT


class MatmulGrad(Matmul):
    """A product of mixed dtypes: after an `output_type`, the gradient's is not the operands'."""

    name = "matmul"

    def check(self, lhs: TensorSpec, rhs: TensorSpec) -> None:
        pass


def _swapped(t: Tensor) -> Tensor:
    return transpose(t, (*range(t.rank - 2), t.rank - 1, t.rank - 2))


def matmul(
    lhs: Tensor,
    rhs: Tensor,
    available_memory_proportion: float | None = None,
    output_type: dtypes.dtype | None = None,
    partials_type: dtypes.dtype | None = None,
) -> Tensor:
    """The matrix product by the rules of `np.matmul`, in `output_type` or else the operands' dtype.

    Products of 16-bit floats are summed in float32, whatever `partials_type` says.
    """
    check_tensors(lhs=lhs, rhs=rhs)
    if partials_type not in (None, dtypes.bfloat16, dtypes.float16, dtypes.float32):
        raise ValueError(f"partials_type must be a 16- or 32-bit float, not {partials_type!r}.")
    default = lhs.ir._settings.matmul_partials
    if partials_type is None and default.lower() not in ("", "float", "half"):
        raise ValueError(f"partialsTypeMatMuls must be 'float' or 'half', not {default!r}.")
    dtype = lhs.dtype if output_type is None else as_dtype(output_type)
    return apply(Matmul(dtype), lhs=lhs, rhs=rhs)
